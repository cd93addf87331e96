"""Networks, distributions, actors, exploration and recurrent modules."""

from canter.modules.mlp import MLP

__all__ = ["MLP"]
