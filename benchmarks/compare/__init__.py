"""The working tree timed against a git revision. Run `python -m benchmarks.compare REVISION [GROUP...]`."""
