"""The envs and the datasets of one agent."""
