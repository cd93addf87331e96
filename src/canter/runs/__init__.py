"""What is behind `canter.train`, `resume`, `load` and `evaluate`."""
