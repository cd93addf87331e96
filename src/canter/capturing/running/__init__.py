"""Compiles kernels, gives them memory and threads, and runs them."""
