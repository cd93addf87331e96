"""A batch collected and learned from, as in `training`. These let a comparison watch the captured updates."""

from collections.abc import Callable, Iterator

from benchmarks.harness import Group, Workload
from benchmarks.trainers import WORK, canter_settings


def learning(algorithm: str, backend: str) -> Workload:
    def setup(library: str) -> Iterator[Callable[[], object]]:
        from canter.runs.launch import _built
        from canter.runs.planning import plan_run
        from canter.sources.envs.naming import env_source

        given = canter_settings(algorithm, backend) | {"frames": 100_000, "threads": 1, "seed": 0}
        source = env_source(WORK[algorithm].env, {})
        with _built(plan_run(algorithm, source, given)[0], source, None, fresh=True) as learner:
            while not learner.updates:
                learner.advance()
            yield learner.advance

    return Workload(f"{algorithm.upper()}, {backend}, a batch", setup, quick=backend == "fused")


GROUPS = [
    Group(
        "updates",
        target=None,
        workloads=[
            learning(algorithm, backend)
            for algorithm in ("ppo", "dqn", "sac")
            for backend in ("fused", "torch")
        ],
        peer=None,
    )
]
