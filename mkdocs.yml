site_name: canter
use_directory_urls: false # Pages place images by relative paths, which GitHub must find too.
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            heading_level: 1
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - Commands:
      - auto.md
      - runs.md
      - own-env.md
      - tracking.md
      - steering.md
      - notebooks.md
      - tuning.md
      - goals.md
      - starting.md
      - from-sb3.md
      - compiled-envs.md
      - own-algorithm.md
      - Algorithms:
          - learning.md
          - algorithms/stride.md
          - algorithms/ppo.md
          - algorithms/a2c.md
          - algorithms/reinforce.md
          - algorithms/dqn.md
          - algorithms/ddpg.md
          - algorithms/td3.md
          - algorithms/sac.md
          - algorithms/redq.md
          - algorithms/bc.md
          - algorithms/cql.md
          - algorithms/iql.md
      - offline.md
      - search.md
      - multi-agent.md
      - bandits.md
      - language-models.md
      - devices.md
      - scaling.md
      - export.md
  - Parts:
      - steps.md
      - own-loop.md
      - capture.md
      - envs.md
      - transforms.md
      - collectors.md
      - replay.md
      - modules.md
      - estimators.md
      - losses.md
      - from-torchrl.md
      - torchrl-differences.md
  - Project:
      - performance.md
      - measurements.md
      - architecture.md
      - contributing.md
  - API reference:
      - canter: reference/canter.md
      - training: reference/training.md
      - algorithms: reference/algorithms.md
      - envs: reference/envs.md
      - data: reference/data.md
      - collectors: reference/collectors.md
      - modules: reference/modules.md
      - objectives: reference/objectives.md
      - objectives.value: reference/value.md
      - search: reference/search.md
