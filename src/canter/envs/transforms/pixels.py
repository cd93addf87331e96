"""Transforms of images. By default they read and write `pixels`."""

import functools
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Array, to_array, to_tensor
from canter.core.specs import Bounded, TensorSpec, Unbounded
from canter.envs.transforms.dtypes import cast, float_dtype, torch_dtype
from canter.envs.transforms.on_arrays import ArrayTransform

_INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "nearest-exact")


class _Monotone(ArrayTransform):
    """Maps images so that brighter pixels stay brighter, and so maps bounds to bounds."""

    _value_dims = 3

    def apply_spec(self, spec: Any) -> TensorSpec:
        whole = not spec.dtype.is_floating_point
        if isinstance(spec, Bounded) or (whole and isinstance(spec, Unbounded)):
            low, high = (to_tensor(self.apply_array(to_array(end))) for end in spec.space)
            return Bounded(low, high, dtype=low.dtype)
        example = self.apply_array(spec.zero())
        return Unbounded(example.shape, dtype=example.dtype)


class ToTensorImage(_Monotone):
    """Turns `[..., height, width, channels]` images into floating-point `[..., channels, height, width]`.

    Args:
        from_int: whether to divide by 255; by default, if the image holds whole numbers.
        dtype: that of the result; by default torch's.
        in_keys: by default `pixels`.
        shape_tolerant: take an image whose last dimension is not 3 to have its channels first already.
    """

    def __init__(
        self,
        from_int: bool | None = None,
        *,
        dtype: torch.dtype | None = None,
        in_keys: Any = None,
        out_keys: Any = None,
        shape_tolerant: bool = False,
    ) -> None:
        super().__init__(in_keys or "pixels", out_keys)
        self.from_int, self.shape_tolerant = from_int, shape_tolerant
        self.dtype = dtype or torch.get_default_dtype()

    def apply_array(self, array: Array) -> Array:
        dtype = torch_dtype(array.dtype)
        divide = not dtype.is_floating_point if self.from_int is None else self.from_int
        if not self.shape_tolerant or array.shape[-1] == 3:
            if divide and dtype is torch.uint8 and isinstance(array, np.ndarray) and array.shape[-1] == 3:
                *batch, height, width, _ = array.shape
                planes = np.empty((*batch, 3, height, width), np.float32)
                size = height * width
                _split_colours(np.ascontiguousarray(array).reshape(-1, 3 * size), planes.reshape(-1, 3, size))
                return cast(planes, self.dtype)
            array = array.swapaxes(-1, -2).swapaxes(-2, -3)
        return cast(cast(array, float_dtype(dtype)) / 255 if divide else array, self.dtype)


class GrayScale(_Monotone):
    """Turns `[..., 3, height, width]` images, by default `pixels`, into grey `[..., 1, height, width]` ones.

    Grey is `0.2989 R + 0.587 G + 0.114 B`.
    """

    def __init__(self, in_keys: Any = None, out_keys: Any = None) -> None:
        super().__init__(in_keys or "pixels", out_keys)

    def apply_array(self, array: Array) -> Array:
        if array.shape[-3] != 3:
            raise UsageError(
                f"GrayScale takes [3, height, width], not {list(array.shape[-3:])}. Put ToTensorImage before it."
            )
        dtype = torch_dtype(array.dtype)
        if isinstance(array, np.ndarray) and dtype in (torch.float32, torch.uint8):
            *batch, _, height, width = array.shape
            gray, size = np.empty((*batch, 1, height, width), array.dtype), height * width
            _mix_colours(np.ascontiguousarray(array).reshape(-1, 3, size), gray.reshape(-1, size))
            return gray
        colours = cast(array, float_dtype(dtype))
        red, green, blue = (colours[..., index : index + 1, :, :] for index in range(3))
        return cast(0.2989 * red + 0.587 * green + 0.114 * blue, dtype)


class Resize(ArrayTransform):
    """Resizes the last two dimensions of images to `[w, h]`, with antialiasing. Whole numbers are rounded.

    Args:
        w: the new size of the second last dimension, or both sizes as a pair.
        h: the new size of the last dimension; by default `w`.
        interpolation: "bilinear", "bicubic", "nearest" or "nearest-exact".
        in_keys: by default `pixels`.
    """

    _value_dims = 2

    def __init__(
        self,
        w: Any,
        h: int | None = None,
        interpolation: str = "bilinear",
        in_keys: Any = None,
        out_keys: Any = None,
    ) -> None:
        super().__init__(in_keys or "pixels", out_keys)
        self.w, self.h = w if isinstance(w, tuple | list) else (w, w if h is None else h)
        if min(self.w, self.h) < 1:
            raise UsageError(f"An image has at least one pixel: got {self.w} by {self.h}.")
        if interpolation not in _INTERPOLATIONS:
            raise UsageError(f"interpolation must be one of {_INTERPOLATIONS}: got {interpolation!r}.")
        self.interpolation = interpolation

    def apply_array(self, array: Array) -> Array:
        *batch, height, width = array.shape
        dtype, mode = torch_dtype(array.dtype), self.interpolation
        planes = array.reshape((-1, height, width))
        if isinstance(array, np.ndarray) and dtype in (torch.float32, torch.uint8):
            resized: Array = np.empty((len(planes), self.w, self.h), np.float32)
            _resample(
                np.ascontiguousarray(planes),
                *_taps(height, self.w, mode),
                *_taps(width, self.h, mode),
                resized,
            )
        else:
            exact = torch.float64 if dtype is torch.float64 else torch.float32
            resized = _interpolate(to_tensor(planes).to(exact), (self.w, self.h), mode)
            resized = to_array(resized) if isinstance(array, np.ndarray) else resized
        if not dtype.is_floating_point:
            resized = resized.round()
        if dtype is torch.uint8 and mode == "bicubic":
            resized = resized.clip(0, 255)
        return cast(resized, dtype).reshape((*batch, self.w, self.h))

    def apply_spec(self, spec: Any) -> TensorSpec:
        shape = (*spec.shape[:-2], self.w, self.h)
        if isinstance(spec, Bounded) and self.interpolation != "bicubic":  # Which overshoots at edges.
            low, high = spec.low.amin((-2, -1), keepdim=True), spec.high.amax((-2, -1), keepdim=True)
            return Bounded(low, high, shape, dtype=spec.dtype)
        return Unbounded(shape, dtype=spec.dtype)


def _interpolate(planes: torch.Tensor, size: tuple[int, int], mode: str) -> torch.Tensor:
    smooth = not mode.startswith("nearest")
    return torch.nn.functional.interpolate(planes[:, None], size, mode=mode, antialias=smooth)[:, 0]


@functools.lru_cache(maxsize=64)
def _taps(source: int, target: int, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """For each of `target` pixels in a line, the pixels that it mixes and their weights, the heaviest first."""
    identity = torch.eye(source, dtype=torch.float32, device="cpu")
    weights = _interpolate(identity[None], (source, target), mode)[0].T
    pixels = weights.abs().topk(int((weights != 0).sum(1).max())).indices
    weights = weights.gather(1, pixels)
    pixels = torch.where(weights != 0, pixels, pixels[:, :1])
    # Unsigned, which spares the kernel a check for negative indices.
    return np.ascontiguousarray(pixels.numpy(), np.uint32), np.ascontiguousarray(weights.numpy())


@kernel
def _split_colours(images: np.ndarray, planes: np.ndarray) -> None:
    for image in range(len(images)):
        values, red, green, blue = images[image], planes[image, 0], planes[image, 1], planes[image, 2]
        for pixel in range(len(red)):
            red[pixel] = np.float32(values[3 * pixel]) / np.float32(255)
            green[pixel] = np.float32(values[3 * pixel + 1]) / np.float32(255)
            blue[pixel] = np.float32(values[3 * pixel + 2]) / np.float32(255)


@kernel
def _mix_colours(images: np.ndarray, gray: np.ndarray) -> None:
    for image in range(len(images)):
        red, green, blue, mixed = images[image, 0], images[image, 1], images[image, 2], gray[image]
        for pixel in range(len(mixed)):
            mixed[pixel] = (
                np.float32(0.2989) * np.float32(red[pixel])
                + np.float32(0.587) * np.float32(green[pixel])
                + np.float32(0.114) * np.float32(blue[pixel])
            )


@kernel
def _resample(
    planes: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    resized: np.ndarray,
) -> None:
    # Sums are of differences from the heaviest pixel, so that rounding never leaves the image's bounds.
    line = np.empty(planes.shape[2], np.float32)
    for plane in range(len(planes)):
        for row in range(len(rows)):
            heaviest = planes[plane, rows[row, 0]]
            for x in range(len(line)):
                line[x] = heaviest[x]
            for tap in range(1, rows.shape[1]):
                other, weight = planes[plane, rows[row, tap]], row_weights[row, tap]
                for x in range(len(line)):
                    line[x] += weight * (np.float32(other[x]) - np.float32(heaviest[x]))
            for column in range(len(columns)):
                centre, shift = line[columns[column, 0]], np.float32(0)
                for tap in range(1, columns.shape[1]):
                    shift += column_weights[column, tap] * (line[columns[column, tap]] - centre)
                resized[plane, row, column] = centre + shift
