"""`canter import`: a Stable-Baselines3 model becomes a run."""
