"""Where batches come from: envs, a team, a dataset, self-play or prompts."""
