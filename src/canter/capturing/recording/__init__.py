"""Runs a function once, and notes what it did to tensors and what that depended on in Python."""
