"""The networks that fit an env: a torso where an MLP is not enough, and MLPs."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.process_streams import private_streams
from canter.modules import MLP, ConvNet
from canter.training.networks.entities import SetEncoder
from canter.training.networks.own_torso import AsObserved, users_module
from canter.training.spaces.interface import Interface

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
_SMALLEST_FOR_ATARI_NET = 36


class Torso(nn.Module):
    """From the tensors under `in_keys` to `[..., out_features]`, by convolutions and sets or by the user's module."""

    dtype = torch.float32  # Of the weights.

    def __init__(self, interface: Interface, network: Any, is_light: bool = False) -> None:
        super().__init__()
        features = interface.features
        self.in_keys = features.keys
        self._shapes = [features.shapes[key] for key in self.in_keys]
        self._scales = [features.image_scales.get(key) for key in self.in_keys]
        if interface.by_key and network is None:
            raise UsageError("The saved networks start with a torso of your own: give that --network again.")
        self.own = None if network is None else users_module(network, interface)
        self._as_observed = AsObserved(interface) if interface.by_key else None
        self.encoders = nn.ModuleList(
            _encoder(shape, features.vector_size, is_light) for shape in self._shapes if network is None
        )
        dtypes = [features.dtypes[key] for key in self.in_keys]
        examples = [
            torch.zeros(2, *shape, dtype=dtype) for shape, dtype in zip(self._shapes, dtypes, strict=True)
        ]
        self.out_features = self._measure(examples)

    def forward(self, *inputs: Tensor) -> Tensor:
        leading = inputs[0].shape[: inputs[0].ndim - len(self._shapes[0])]
        rows = [value.reshape(math.prod(leading), *value.shape[len(leading) :]) for value in inputs]
        rows = [
            value if scale is None else value.to(self.dtype) * scale
            for value, scale in zip(rows, self._scales, strict=True)
        ]
        if self.own is not None:
            encoded = (self.own(self._as_observed(*rows)) if self._as_observed else self.own(*rows)).flatten(
                1
            )
        else:
            vector = rows[0] if self.in_keys[0] == "observation" else None
            parts = [
                encode(value, vector) if isinstance(encode, SetEncoder) else encode(value)
                for encode, value in zip(self.encoders, rows, strict=True)
            ]
            encoded = torch.cat(parts, -1)
        return encoded.reshape(*leading, encoded.shape[-1])

    def _measure(self, examples: list[Tensor]) -> int:
        try:
            with torch.no_grad():
                return self.eval()(*examples).shape[-1]
        except (RuntimeError, TypeError, AttributeError, LookupError, ValueError, AssertionError) as error:
            shapes = " and ".join(str(["rows", *shape]).replace("'", "") for shape in self._shapes)
            given = "the observation's own entries" if self._as_observed else f"float tensors {shapes}"
            raise UsageError(f"--network must map {given} to [rows, features]: {error}") from error
        finally:
            self.train()


def takes_entries(network: Any, interface: Interface) -> bool:
    """Whether the user's network works on a Dict or Tuple observation as it is, and not on the usual features."""
    if (
        network is None
        or interface.by_key
        or not isinstance(interface.padding.space, spaces.Dict | spaces.Tuple)
    ):
        return False
    failures = []
    for by_key in (False, True):
        try:
            with (
                private_streams(),
                warnings.catch_warnings(action="ignore"),
            ):  # torch warns of a string as an index.
                Torso(replace(interface, by_key=by_key), network)
            return by_key
        except UsageError as error:
            failures.append(str(error))
    raise UsageError(" Or else: ".join(dict.fromkeys(failures)))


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


def make_normalized_mlp(inputs: int, outputs: int, settings: Any) -> MLP:
    """With an RMS norm, which has no weights, before each activation. Its output starts small."""
    hidden = list(settings.hidden)
    norms = [{"normalized_shape": width, "eps": 1e-6, "elementwise_affine": False} for width in hidden]
    activation = _ACTIVATIONS[settings.activation]
    mlp = MLP(inputs, outputs, None, hidden, activation, norm_class=nn.RMSNorm, norm_kwargs=norms)
    with torch.no_grad():
        mlp[-1].weight.mul_(0.1)
        mlp[-1].bias.zero_()
    return mlp


def _encoder(shape: tuple[int, ...], vector_size: int, is_light: bool) -> nn.Module:
    """For a vector, for entities or for an image, which differ in their dimensions."""
    if len(shape) == 1:
        return nn.Identity()
    return SetEncoder(shape[1], vector_size) if len(shape) == 2 else _image_encoder(shape, is_light)


def _image_encoder(shape: tuple[int, ...], is_light: bool) -> nn.Module:
    """The network of Mnih et al. (2015), their lighter one of 2013, or one for an image too small for those."""
    if min(shape[1:]) < _SMALLEST_FOR_ATARI_NET:
        channels, kernels, strides, width = [16, 32], [3, 3], [1, 2], 128
    elif is_light:
        channels, kernels, strides, width = [16, 32], [8, 4], [4, 2], 256
    else:
        channels, kernels, strides, width = [32, 64, 64], [8, 4, 3], [4, 2, 1], 512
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
