"""The networks that fit an env: a torso where an MLP is not enough, and MLPs."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.modules import MLP, ConvNet
from canter.training.spaces.interface import Interface

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_SMALLEST_FOR_ATARI_NET = 36


class Torso(nn.Module):
    """From the tensors under `in_keys` to `[..., out_features]`, by convolutions or by the user's module."""

    dtype = torch.float32  # Of the weights.

    def __init__(self, interface: Interface, network: Any) -> None:
        super().__init__()
        features = interface.features
        self.in_keys = features.keys
        self._shapes = [features.shapes[key] for key in self.in_keys]
        self._scales = [features.image_scales.get(key) for key in self.in_keys]
        self.own = None if network is None else _users_module(network, interface, self._shapes)
        encoders = [
            _encoder(shape) if len(shape) == 3 else nn.Identity() for shape in self._shapes if network is None
        ]
        self.encoders = nn.ModuleList(encoders)
        self.out_features = self._measure([torch.zeros(2, *shape) for shape in self._shapes])

    def forward(self, *inputs: Tensor) -> Tensor:
        leading = inputs[0].shape[: -len(self._shapes[0])]
        rows = [value.reshape(-1, *shape) for value, shape in zip(inputs, self._shapes, strict=True)]
        rows = [
            value if scale is None else value.to(self.dtype) * scale
            for value, scale in zip(rows, self._scales, strict=True)
        ]
        if self.own is not None:
            encoded = self.own(*rows).flatten(1)
        else:
            encoded = torch.cat(
                [encode(value) for encode, value in zip(self.encoders, rows, strict=True)], -1
            )
        return encoded.reshape(*leading, encoded.shape[-1])

    def _measure(self, examples: list[Tensor]) -> int:
        try:
            with torch.no_grad():
                return self.eval()(*examples).shape[-1]
        except (RuntimeError, TypeError, AttributeError, IndexError, ValueError) as error:
            shapes = " and ".join(str(["rows", *shape]).replace("'", "") for shape in self._shapes)
            raise UsageError(
                f"--network must map float tensors {shapes} to [rows, features]: {error}"
            ) from error
        finally:
            self.train()


def make_mlp(
    inputs: int, outputs: int, settings: Any, last_gain: float = 0.0, layer_norm: bool = False
) -> MLP:
    """With a `last_gain`, it gets the orthogonal start that policy gradients like (Andrychowicz et al., 2021)."""
    hidden = list(settings.hidden)
    norms: Any = {"norm_class": nn.LayerNorm, "norm_kwargs": [{"normalized_shape": n} for n in hidden]}
    mlp = MLP(inputs, outputs, None, hidden, _ACTIVATIONS[settings.activation], **norms if layer_norm else {})
    for layer in mlp if last_gain else ():
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, last_gain if layer is mlp[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return mlp


def _encoder(shape: tuple[int, ...]) -> nn.Module:
    """The network of Mnih et al. (2015), or a lighter one for an image too small for it."""
    if min(shape[1:]) >= _SMALLEST_FOR_ATARI_NET:
        channels, kernels, strides, width = [32, 64, 64], [8, 4, 3], [4, 2, 1], 512
    else:
        channels, kernels, strides, width = [16, 32], [3, 3], [1, 2], 128
    convolutions = ConvNet(shape[0], None, channels, kernels, strides, activation_class=nn.ReLU)
    with torch.no_grad():
        encoder = nn.Sequential(
            convolutions, nn.Linear(convolutions(torch.zeros(shape)).numel(), width), nn.ReLU()
        )
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return encoder


def _users_module(
    network: Callable[..., Any], interface: Interface, shapes: list[tuple[int, ...]]
) -> nn.Module:
    """A copy of a module. A maker is called with nothing, with the env's space, or with its input's size."""
    if isinstance(network, nn.Module):
        return copy.deepcopy(network).cpu().float()
    try:
        parameters = list(inspect.signature(network).parameters.values())
    except ValueError:  # A built-in.
        parameters = []
    required = [
        each for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    sizes = [shape[0] if len(shape) == 1 else shape for shape in shapes]
    arguments = [interface.observation_space] if required and "space" in required[0].name else sizes
    if len(required) > len(arguments):
        raise UsageError(
            f"--network is called with no argument or with {arguments}, but it needs {len(required)}."
        )
    try:
        module = network(*arguments[: len(required)])
    except Exception as error:
        given = arguments[: len(required)] or "no argument"
        raise UsageError(f"--network, called with {given}, raised {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise UsageError(f"--network must make a torch.nn.Module, but it returned a {type(module).__name__}.")
    return module
