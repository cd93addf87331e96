"""Checks an estimator's arguments and brings them to one shape, dtype and array library."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from canter.capturing import is_traced
from canter.core.record import Array
from canter.objectives.shapes import ShapeError

_KERNEL_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
_BOOL = np.dtype(bool)


def operands(
    values: dict[str, Array], flags: dict[str, Array], factors: dict[str, Any]
) -> tuple[list[Any], Callable[[Array], Array]]:
    """The arguments in the order given, and a function that gives a result the caller's type and dtype.

    They come back as NumPy arrays where a kernel can take them, and otherwise as tensors. Values must have
    one shape. Flags may have dimensions of 1 in it; factors may also lack leading ones, or be numbers.
    """
    if not is_traced() and (arrays := _ready_for_kernels(values, flags, factors)):
        return arrays, np.asarray if isinstance(values["reward"], np.ndarray) else torch.from_numpy

    arguments = (*values.values(), *flags.values(), *factors.values())
    wants_numpy = not any(isinstance(argument, torch.Tensor) for argument in arguments)
    values = {name: _as_tensor(value) for name, value in values.items()}
    reward = values["reward"]
    for name, value in values.items():
        if value.shape != reward.shape:
            raise _mismatch(name, value, reward)
    dtype = functools.reduce(torch.promote_types, [value.dtype for value in values.values()])
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    working_dtype = torch.promote_types(dtype, torch.float32)  # Long sums drown in half precision.
    values = {name: value.to(working_dtype) for name, value in values.items()}
    flags = {name: _flag(name, flag, reward) for name, flag in flags.items()}
    factors = {name: _factor(name, factor, values["reward"]) for name, factor in factors.items()}

    def restore(result: Array) -> Array:
        result = _as_tensor(result).to(dtype)
        return result.numpy() if wants_numpy else result

    if not is_traced() and (arrays := _ready_for_kernels(values, flags, factors)):
        return arrays, restore
    return [*values.values(), *flags.values(), *factors.values()], restore


def _ready_for_kernels(
    values: dict[str, Array], flags: dict[str, Array], factors: dict[str, Any]
) -> list[Any] | None:
    """NumPy views of the arguments, if they are in host memory, need no gradient and need no conversion."""
    reward = _view(values["reward"])
    if reward is None or not reward.ndim or reward.dtype not in _KERNEL_DTYPES:
        return None
    shape, dtype = reward.shape, reward.dtype
    arrays: list[Any] = []
    for group, expected in ((values, dtype), (flags, _BOOL), (factors, dtype)):
        for name, argument in group.items():
            if group is factors and isinstance(argument, (float, int)):
                arrays.append(float(argument))
                continue
            array = reward if name == "reward" else _view(argument)
            if array is None:
                return None
            if array.shape == shape and array.dtype == expected:
                arrays.append(array)
            elif group is factors and not array.ndim:
                arrays.append(float(array))
            else:
                return None
    return arrays


def _view(array: Array) -> np.ndarray | None:
    if type(array) is np.ndarray:
        return array
    if type(array) is not torch.Tensor or not array.is_cpu:
        return None
    if array.requires_grad and torch.is_grad_enabled():
        return None
    try:
        return array.numpy()
    except (RuntimeError, TypeError):  # bfloat16, or a tensor inside a `torch.func` transform
        return None


def _as_tensor(array: Any) -> torch.Tensor:
    # The copy is for arrays that torch cannot view: those that are read-only or have negative strides.
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(np.array(array))


def _flag(name: str, flag: Array, reward: torch.Tensor) -> torch.Tensor:
    flag = _as_tensor(flag)
    if flag.ndim != reward.ndim or not _expands(flag, reward):
        raise _mismatch(name, flag, reward)
    return flag.bool().expand(reward.shape)


def _factor(name: str, factor: Any, reward: torch.Tensor) -> torch.Tensor | float:
    if isinstance(factor, (float, int)):
        return float(factor)
    factor = _as_tensor(factor).to(reward.device, reward.dtype)
    if not _expands(factor, reward):
        raise _mismatch(name, factor, reward)
    return factor.expand(reward.shape)


def _expands(tensor: torch.Tensor, to: torch.Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(to.shape), strict=False)
    return tensor.ndim <= to.ndim and all(size == 1 or size == wanted for size, wanted in pairs)


def _mismatch(name: str, tensor: torch.Tensor, reward: torch.Tensor) -> ShapeError:
    return ShapeError(
        f"{name} has shape {list(tensor.shape)}, but reward has shape {list(reward.shape)}. "
        "Give both the same shape, usually [*batch, time, 1]."
    )
