"""Casts that mean the same in NumPy and in torch."""

import functools
from typing import Any

import numpy as np
import torch

from canter.core import arrays
from canter.core.record import Array, to_array, to_tensor

torch_dtype = functools.cache(arrays.torch_dtype)
_numpy_dtype = functools.cache(arrays.numpy_dtype)


def cast(array: Array, dtype: torch.dtype) -> Array:
    """`array` itself if it has that dtype."""
    if isinstance(array, torch.Tensor):
        return array.to(dtype)
    if dtype is torch.bfloat16:
        return to_tensor(array).to(dtype)
    return np.asarray(array, _numpy_dtype(dtype))


def float_dtype(dtype: Any) -> torch.dtype:
    """The dtype in which values of `dtype` are computed with: their own, or float32 for whole numbers."""
    dtype = torch_dtype(dtype)
    return dtype if dtype.is_floating_point else torch.float32


def operand(constant: torch.Tensor, array: Array) -> Array:
    """`constant` with the library, device and dtype of `array`."""
    if isinstance(array, np.ndarray):
        plain = constant.is_cpu and not constant.requires_grad  # `force` triples the cost.
        return np.asarray(constant.numpy(force=not plain), array.dtype)
    return constant.to(array)


def stored_array(tensor: torch.Tensor) -> Array:
    """Stored data in the form that an env would give it, so that the same code gives the same bits."""
    return tensor if torch.compiler.is_compiling() else to_array(tensor)
