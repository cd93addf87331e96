"""Calls a module on tensors, with some or all of its weights detached."""

from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from canter.modules import MLP
from canter.modules.hooks import has_hooks

# The ids of the weights that get no gradient, or a boolean for all of them.
Frozen: TypeAlias = set[int] | bool

# On a linear layer's output, which nothing else holds, these save an allocation.
IN_PLACE = {nn.Tanh: torch.tanh_, nn.ReLU: torch.relu_}


def is_plain_sequence(module: Any) -> bool:
    return (type(module) is MLP or type(module) is nn.Sequential) and not has_hooks(module)


def call_layers(sequence: Any, x: Any, frozen: Frozen) -> Any:
    """`sequence(x)`, without the cost of a module call for each of the commonest layers."""
    after_linear = False
    for layer in sequence:
        kind = None if has_hooks(layer) else type(layer)
        if kind is nn.Linear:
            x = nn.functional.linear(x, _weight(layer.weight, frozen), _weight(layer.bias, frozen))
        elif after_linear and kind in IN_PLACE:
            x = IN_PLACE[kind](x)
        elif is_plain_sequence(layer):
            x = call_layers(layer, x, frozen)
        else:
            x = call(layer, x, frozen)
        after_linear = kind is nn.Linear
    if type(sequence) is MLP and isinstance(sequence.out_features, tuple):
        return x.unflatten(-1, sequence.out_features)
    return x


def call(module: nn.Module, x: Any, frozen: Frozen) -> Any:
    if frozen is False:
        return module(x)
    weights = {name: _weight(weight, frozen) for name, weight in module.named_parameters()}
    return torch.func.functional_call(module, weights, (x,)) if weights else module(x)


def _weight(weight: Tensor, frozen: Frozen) -> Tensor:
    if frozen is False or weight is None:
        return weight
    return weight.detach() if frozen is True or id(weight) in frozen else weight
