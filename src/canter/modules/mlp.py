"""The multi-layer perceptron."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from canter.core.errors import UsageError

LayerClass: TypeAlias = Callable[..., nn.Module]
LayerKwargs: TypeAlias = dict[str, Any] | Sequence[dict[str, Any]] | None

DEFAULT_WIDTH = 32


class LayerStack(nn.Sequential):
    """An `nn.Sequential` that builds its own layers, and so cannot be the type of its slices."""

    def __getitem__(self, index: slice | int) -> Any:
        if isinstance(index, slice):
            return nn.Sequential(*list(self)[index])
        return super().__getitem__(index)


class MLP(LayerStack):
    """Linear layers, each hidden one followed by dropout, a norm and an activation, in that order.

    Several inputs are joined along their last dimension: `[..., in_features]` to `[..., *out_features]`.

    Args:
        in_features: None is taken from the first input.
        out_features: the size or the shape of the output.
        depth: the number of hidden layers.
        num_cells: their widths, or one width (32 by default) for `depth` of them. With neither this nor
            `depth`, the network is one linear layer.
        activation_kwargs: a dict for `activation_class`, or one for each layer. `norm_kwargs` is alike.
        dropout: its probability.
        activate_last_layer: the output too gets dropout, the norm and the activation.
    """

    def __init__(
        self,
        in_features: int | None = None,
        out_features: int | Sequence[int] | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        activation_class: LayerClass = nn.Tanh,
        *,
        activation_kwargs: LayerKwargs = None,
        norm_class: LayerClass | None = None,
        norm_kwargs: LayerKwargs = None,
        dropout: float | None = None,
        bias_last_layer: bool = True,
        activate_last_layer: bool = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        if out_features is None:
            raise UsageError("MLP needs out_features, the size or shape of its output.")
        if depth is None and num_cells is not None and not isinstance(num_cells, Sequence):
            raise UsageError(
                f"MLP(num_cells={num_cells}) does not say how many hidden layers to make. "
                f"Add depth=, or list the widths: num_cells=[{num_cells}, {num_cells}]."
            )
        if depth is None:
            depth = len(num_cells) if isinstance(num_cells, Sequence) else 0
        hidden = [int(n) for n in per_layer("num_cells", num_cells, depth, DEFAULT_WIDTH)]
        out_shape = tuple(out_features) if isinstance(out_features, Sequence) else (int(out_features),)
        widths = [*hidden, math.prod(out_shape)]
        activated = depth + activate_last_layer
        activation_options = per_layer("activation_kwargs", activation_kwargs, activated, {})
        norm_options = per_layer("norm_kwargs", norm_kwargs, activated, {})

        layers: list[nn.Module] = []
        for i, (fan_in, width) in enumerate(zip([in_features, *hidden], widths, strict=True)):
            bias = bias_last_layer or i < depth
            if fan_in is None:
                layers.append(nn.LazyLinear(width, bias, device=device))
            else:
                layers.append(nn.Linear(fan_in, width, bias, device=device))
            if i < activated:
                if dropout is not None:
                    layers.append(nn.Dropout(dropout))
                if norm_class is not None:
                    layers.append(norm_class(**norm_options[i]).to(device=device))
                layers.append(activation_class(**activation_options[i]).to(device=device))
        super().__init__(*layers)
        self.in_features = in_features
        self.out_features = out_shape if isinstance(out_features, Sequence) else out_shape[0]
        self.num_cells = hidden
        self.depth = depth

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        for layer in self:
            x = layer(x)
        return x.unflatten(-1, self.out_features) if isinstance(self.out_features, tuple) else x


def per_layer(name: str, value: Any, layers: int, default: Any = None) -> list[Any]:
    """One value for each layer, from a sequence of them or from one for all."""
    if layers < 0:
        raise UsageError(f"depth must be 0 or more, not {layers}.")
    if not isinstance(value, Sequence):
        return [default if value is None else value] * layers
    if len(value) != layers:
        raise UsageError(f"{name} has {len(value)} entries for {layers} layers. Give one for each layer.")
    return list(value)
