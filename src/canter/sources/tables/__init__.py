"""Logged steps in a CSV, Parquet or NPZ file, as the ENV of an offline algorithm."""
