"""The convolutional network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from canter.core.errors import UsageError
from canter.modules.mlp import DEFAULT_WIDTH, LayerClass, LayerKwargs, LayerStack, per_layer


class SquashDims(nn.Flatten):
    """Flattens the last `ndims_in` dimensions."""

    def __init__(self, ndims_in: int = 3) -> None:
        super().__init__(-ndims_in)


class _SqueezeImage(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.squeeze((-2, -1))


class ConvNet(LayerStack):
    """Convolutions, each followed by an activation and a norm, and then an aggregator that flattens.

    Float images `[..., channels, height, width]` become `[..., features]`.

    Args:
        in_features: the images' channels. None is taken from the first input.
        depth: the number of convolutions; by default the length of the lists given, or 3.
        num_cells: their channels (32 by default). This, `kernel_sizes`, `strides` and `paddings` are each a
            list with an entry for each layer, or one integer for all.
        activation_kwargs: a dict for `activation_class`, or one for each layer. `norm_kwargs` is alike.
        aggregator_class: the last layer, or None to keep the feature maps.
        squeeze_output: drop the last two dimensions where they are 1.
    """

    def __init__(
        self,
        in_features: int | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        kernel_sizes: Sequence[Any] | int = 3,
        strides: Sequence[Any] | int = 1,
        paddings: Sequence[Any] | int = 0,
        activation_class: LayerClass = nn.ELU,
        *,
        activation_kwargs: LayerKwargs = None,
        norm_class: LayerClass | None = None,
        norm_kwargs: LayerKwargs = None,
        bias_last_layer: bool = True,
        aggregator_class: LayerClass | None = SquashDims,
        aggregator_kwargs: dict[str, Any] | None = None,
        squeeze_output: bool = False,
        device: torch.device | str | int | None = None,
    ) -> None:
        if depth is None:
            lists = [x for x in (num_cells, kernel_sizes, strides, paddings) if isinstance(x, Sequence)]
            if not lists and num_cells is not None:
                raise UsageError(
                    f"ConvNet(num_cells={num_cells}) does not say how many layers to make. "
                    f"Add depth=, or list the channels: num_cells=[{num_cells}, {num_cells}]."
                )
            depth = len(lists[0]) if lists else 3
        if depth < 1:
            raise UsageError(f"ConvNet needs at least one layer, not {depth}.")
        channels = per_layer("num_cells", num_cells, depth, DEFAULT_WIDTH)
        kernels = per_layer("kernel_sizes", kernel_sizes, depth)
        steps = per_layer("strides", strides, depth)
        pads = per_layer("paddings", paddings, depth)
        activation_options = per_layer("activation_kwargs", activation_kwargs, depth, {})
        norm_options = per_layer("norm_kwargs", norm_kwargs, depth, {})

        layers: list[nn.Module] = []
        for i, fan_in in enumerate([in_features, *channels[:-1]]):
            geometry = channels[i], kernels[i], steps[i], pads[i]
            bias = bias_last_layer or i < depth - 1
            if fan_in is None:
                layers.append(nn.LazyConv2d(*geometry, bias=bias, device=device))
            else:
                layers.append(nn.Conv2d(fan_in, *geometry, bias=bias, device=device))
            layers.append(activation_class(**activation_options[i]).to(device=device))
            if norm_class is not None:
                layers.append(norm_class(**norm_options[i]).to(device=device))
        if aggregator_class is not None:
            layers.append(aggregator_class(**aggregator_kwargs or {}).to(device=device))
        if squeeze_output:
            layers.append(_SqueezeImage())
        super().__init__(*layers)
        self.in_features = in_features
        self.num_cells = channels
        self.depth = depth

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.ndim < 3 or not images.is_floating_point():
            raise UsageError(
                f"ConvNet takes floating-point images [..., channels, height, width], not {images.dtype} "
                f"of shape {tuple(images.shape)}. The ToTensorImage transform converts pixels."
            )
        features = super().forward(images.reshape(-1, *images.shape[-3:]))
        return features.reshape(*images.shape[:-3], *features.shape[1:])
