"""Batched tree search, and the games that it plays."""
