"""Which arrays are images, and how a convolutional net gets them."""

import math
from typing import Any

import torch

from canter.core.record import Array
from canter.core.specs import Categorical, MultiCategorical

_SMALLEST_SIDE = 8
_SMALLEST_SIDE_OF_FLOATS = 32  # Of two dimensions, which may as well be a table.
_LARGEST_SIDE = 160  # Larger ones are thinned out to at most this many pixels a side.
_LARGEST_CODE = 31


class Image:
    """Gives `[rows, channels, height, width]`. The frames of a stack become channels.

    Attributes:
        divisor: what brings its values to about ±1.
        holds_codes: whether its values are small whole numbers, though its bounds are a picture's.
    """

    def __init__(self, spec: Any, version: int, largest_seen: float) -> None:
        frame = tuple(spec.shape[-3:])
        self._channels_last = len(frame) == 3 and frame[2] < frame[0]
        if version > 1 and len(frame) == 3 and (frame[0] == frame[1]) != (frame[1] == frame[2]):
            self._channels_last = frame[0] == frame[1]  # The two equal sides are the picture's.
        self.sides = frame[:2] if self._channels_last else frame[-2:]
        self.stride = math.ceil(max(self.sides) / _LARGEST_SIDE)
        self._channels = spec.shape.numel() // math.prod(self.sides)

        declared = _largest_allowed(spec)
        self.holds_codes = not spec.dtype.is_floating_point and 0 < largest_seen <= min(
            _LARGEST_CODE, declared / 8
        )
        if self.holds_codes or largest_seen > declared or (declared >= 2**16 and largest_seen > 1):
            self.divisor = largest_seen
        else:
            self.divisor = declared if 0 < declared < 2**16 else 1.0

    @classmethod
    def of(cls, spec: Any, version: int, largest_seen: float) -> "Image | None":
        if isinstance(spec, Categorical | MultiCategorical) or not spec.shape.numel():
            return None
        if spec.ndim == 2:
            is_grey = (
                version > 1 and min(spec.shape) >= _SMALLEST_SIDE_OF_FLOATS and _has_pictures_bounds(spec)
            )
            fits = is_grey or spec.dtype is torch.uint8
        else:
            fits = spec.ndim == 3 or (spec.ndim == 4 and version > 1)
        if not fits:
            return None
        image = cls(spec, version, largest_seen)
        return image if math.ceil(min(image.sides) / image.stride) >= _SMALLEST_SIDE else None

    def __call__(self, images: Array) -> Array:
        if self._channels_last:
            images = images.swapaxes(-3, -1).swapaxes(-2, -1)
        if images.ndim != 4:
            images = images.reshape((images.shape[0], self._channels, *self.sides))
        return images if self.stride == 1 else images[:, :, :: self.stride, :: self.stride]


def _largest_allowed(spec: Any) -> float:
    if hasattr(spec, "n"):  # Bits.
        return 1.0
    return max(bound.double().abs().max().item() for bound in spec.space)


def _has_pictures_bounds(spec: Any) -> bool:
    if not hasattr(spec, "low"):
        return False
    low, high = (bound.double() for bound in spec.space)
    return bool((low == 0).all()) and any((high == top).all() for top in (1, 255, 2**16 - 1))
