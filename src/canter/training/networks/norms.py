"""Keeps the weights of normalised networks at one size."""

import itertools

import torch
from torch import Tensor, nn

from canter.objectives.ensemble import StackedEnsemble

_NORMS = (nn.RMSNorm, nn.LayerNorm)


class UnitNorms:
    """A call scales each unit's incoming weights to length 1, in every linear layer that a norm follows.

    The norm hides the size of such weights, but as they grow each step turns them less, and learning slows
    (Lyle et al., 2024). It is called once when it is made. Give it to a `Learner` as its `constraint`.
    """

    def __init__(self, *networks: nn.Module) -> None:
        found: dict[Tensor, int] = {}  # With the dimension of their inputs.
        for module in (module for network in networks for module in network.modules()):
            if isinstance(module, StackedEnsemble):
                pairs = zip(module.weights, module.elementwise, strict=True)
                found |= {weight: -2 for weight, after in pairs if after and isinstance(after[0], _NORMS)}
            elif isinstance(module, nn.Sequential):
                for layer, following in itertools.pairwise(module):
                    if isinstance(layer, nn.Linear) and isinstance(following, _NORMS):
                        found[layer.weight] = -1
        self._weights = list(found.items())
        self()

    @torch.no_grad()
    def __call__(self) -> None:
        for weight, dim in self._weights:
            weight.mul_((weight.square().sum(dim, keepdim=True) + 1e-12).rsqrt())
