"""Adapters from the conventions of other packages to that of `EnvBase`."""
