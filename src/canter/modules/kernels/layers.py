"""Reading a torch module as a list of dense layers, or saying why it is not one."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_hooks

from canter.core.errors import UsageError
from canter.modules.hooks import has_hooks
from canter.modules.kernels.activations import IDENTITY, RELU, TANH
from canter.modules.mlp import MLP

_ACTIVATIONS = {nn.Tanh.forward: TANH, nn.ReLU.forward: RELU}
_CONTAINERS = (nn.Sequential.forward, MLP.forward)


class DenseLayer(NamedTuple):
    linear: nn.Linear
    activation: int


class NotFusableError(UsageError):
    """The module does something that the fused kernels do not."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This network cannot be fused: {reason}.")
        self.reason = reason


def why_not_fusable(module: nn.Module) -> str | None:
    """None for plain float32 CPU Linear layers with Tanh or ReLU after any; otherwise a short reason."""
    try:
        dense_layers(module)
    except NotFusableError as error:
        return error.reason
    return None


def dense_layers(module: nn.Module) -> list[DenseLayer]:
    """The layers of `module`, in order. Raises `NotFusableError`."""
    layers: list[DenseLayer] = []
    width = None
    for leaf in _leaves(module):
        forward = type(leaf).forward
        if isinstance(leaf, nn.Linear) and forward is nn.Linear.forward:
            _require_plain_weights(leaf)
            out_features, in_features = leaf.weight.shape
            if width not in (None, in_features):
                raise NotFusableError("the sizes of its layers do not fit each other")
            width = out_features
            layers.append(DenseLayer(leaf, IDENTITY))
        elif forward in _ACTIVATIONS:
            if not layers or layers[-1].activation != IDENTITY:
                raise NotFusableError(f"its {type(leaf).__name__} does not follow a Linear layer")
            layers[-1] = DenseLayer(layers[-1].linear, _ACTIVATIONS[forward])
        elif forward is not nn.Identity.forward:
            raise NotFusableError(f"{type(leaf).__name__} is not a plain Linear, Tanh or ReLU layer")
    if not layers:
        raise NotFusableError("it has no Linear layer")
    return layers


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` runs anything but its class's `forward`."""
    return bool(
        has_hooks(module)
        or torch_hooks._global_forward_hooks
        or torch_hooks._global_forward_pre_hooks
        or type(module).__call__ is not nn.Module.__call__
    )


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, nn.Module):
        raise NotFusableError(f"{type(module).__name__} is not a torch module")
    if any(isinstance(value, nn.UninitializedParameter) for value in module._parameters.values()):
        raise NotFusableError("it has lazy weights, which get their size from the first input")
    if is_intercepted(module):
        raise NotFusableError(f"its {type(module).__name__} has hooks or a replaced forward")
    if isinstance(module, MLP) and isinstance(module.out_features, tuple):
        raise NotFusableError("its output has a shape of its own")
    if isinstance(module, nn.Sequential) and type(module).forward in _CONTAINERS:
        for child in module:
            yield from _leaves(child)
    else:
        yield module


def _require_plain_weights(linear: nn.Linear) -> None:
    if linear._parameters.keys() != {"weight", "bias"}:
        raise NotFusableError("it has parametrised weights")
    for parameter in linear.parameters():
        if type(parameter) not in (nn.Parameter, torch.Tensor) or parameter.layout != torch.strided:
            raise NotFusableError("its weights are not plain tensors")
        if not parameter.is_cpu:
            raise NotFusableError(f"it is on {parameter.device}, not on the CPU")
        if parameter.dtype != torch.float32:
            raise NotFusableError(f"its weights are {parameter.dtype}, not float32")
        if not parameter.is_contiguous() or not parameter.numel():
            raise NotFusableError("its weights are empty or not contiguous")
