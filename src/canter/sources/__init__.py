"""What ENV names: envs, datasets, games, teams and prompts. Each opens, gives experience, and evaluates."""
