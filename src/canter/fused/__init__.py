"""The CPU learner for small MLPs: BLAS products, numba for the rest, no autograd. Import from its modules."""
