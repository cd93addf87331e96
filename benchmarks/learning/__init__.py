"""Long runs that show what each algorithm learns. Run `python -m benchmarks.learning [TEXT...]`."""
