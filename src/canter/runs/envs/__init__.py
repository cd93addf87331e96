"""Runs in the envs or on the datasets of one agent."""
