"""Trained agents, one kind for each kind of source."""
