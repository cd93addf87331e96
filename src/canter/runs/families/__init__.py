"""Runs on what is no env of one agent: board games, teams and prompts."""
