# This runs a pull request's code, so it can write nothing. benchmarks-comment.yml posts its report.
name: benchmarks

on:
  pull_request:
    paths: [src/**, benchmarks/**, pyproject.toml]

permissions:
  contents: read

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      # The checkout is the pull request merged into its base, which is the first parent.
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11" # dm-control needs labmaze, which has no wheel for 3.13.
      - run: make bench-compare BASE=HEAD^1 REPORT="$RUNNER_TEMP/report.md"
      - if: ${{ !cancelled() }}
        run: cat "$RUNNER_TEMP/report.md" >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: ${{ runner.temp }}/report.md
