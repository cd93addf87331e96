name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
        torch: ["torch==2.11.*", torch]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # The Makefile assumes a POSIX venv, and uv can ask for torch without CUDA's gigabytes.
      - run: python -m pip install uv
      - run: uv pip install --system --torch-backend cpu --editable ".[dev]" "${{ matrix.torch }}"
      - run: python -m pytest -n 2 -m "not slow"

  make:
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs]
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
