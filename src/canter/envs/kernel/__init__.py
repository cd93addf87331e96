"""`KernelEnv`: an env that is written for one copy in plain Python, and compiled for many."""
