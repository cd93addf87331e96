"""Plain MLP policies as kernels on NumPy arrays, for acting a few rows at a time."""
