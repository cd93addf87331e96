"""`canter tune`: searches for an algorithm's settings with Optuna."""
