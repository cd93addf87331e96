"""The few operations that NumPy and torch spell differently."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from canter.core.errors import EnvOutputError
from canter.core.record import Array, Key, Record, to_tensor

_SHARED_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
)
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED_NAMES.split()}
TORCH_DTYPES = {dtype: torch_dtype for torch_dtype, dtype in NUMPY_DTYPES.items()}
_ON_DEVICES: dict[Any, torch.Tensor] = {}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype


def to_host(array: Any) -> Array:
    """`array` in the CPU's memory, without a gradient, and as NumPy's where that has the dtype."""
    if not isinstance(array, torch.Tensor):
        return array
    try:
        return array.numpy()  # Much faster than forcing, where it works.
    except (TypeError, RuntimeError):
        return array.numpy(force=True) if array.dtype in NUMPY_DTYPES else array.detach().cpu()


def exactly_as(rows: np.ndarray, dtype: Any, key: Key) -> np.ndarray:
    """What an env gave under `key`, in the dtype of its space. Only floats may lose anything by that."""
    if rows.dtype == dtype or dtype.kind == "f":
        return rows.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        cast = rows.astype(dtype)
    if (changed := cast != rows).any():
        row, *index = np.argwhere(changed)[0].tolist()
        raise EnvOutputError(
            f"{key!r} holds {rows[row, *index]}{f' at index {index}' * bool(index)}, which the dtype of its "
            f"space, {dtype}, cannot hold. Declare a Box of floats, or have the env give whole numbers."
        )
    return cast


def like(array: Array, other: Array) -> Array:
    """`array` in the library, and on the device, of `other`."""
    return to_host(array) if isinstance(other, np.ndarray) else to_tensor(array).to(other.device)


def constant_like(array: np.ndarray, other: Array) -> Array:
    """`like`, for an array that never changes, and so goes to a device only once."""
    if isinstance(other, np.ndarray) or other.is_cpu:
        return like(array, other)
    if (key := (id(array), other.device)) not in _ON_DEVICES:
        narrow = array.dtype == np.float64 and not has_float64(other.device)
        _ON_DEVICES[key] = like(array.astype(np.float32) if narrow else array, other)
        weakref.finalize(array, _ON_DEVICES.pop, key)
    return _ON_DEVICES[key]


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def zeros(shape: Sequence[int], example: Array) -> Array:
    """Zeros with the library, device and dtype of `example`."""
    return np.zeros(shape, example.dtype) if isinstance(example, np.ndarray) else example.new_zeros(shape)


def copy(array: Array) -> Array:
    """A contiguous copy."""
    if isinstance(array, np.ndarray):
        return array.copy()
    return array.clone(memory_format=torch.contiguous_format)


def copy_record(record: Record) -> Record:
    return {key: copy(array) for key, array in record.items()}


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    if all(isinstance(array, np.ndarray) for array in arrays):
        return np.concatenate(arrays, axis)
    return torch.cat([to_tensor(array) for array in arrays], axis)


def any_true(flags: Array) -> bool:
    # On a few flags this is ten times quicker than ndarray.any.
    return 1 in flags.tobytes() if isinstance(flags, np.ndarray) else bool(flags.any())


def where_rows(mask: np.ndarray, chosen: Array, other: Array) -> Array:
    """The rows of `chosen` where `mask` holds, and those of `other` elsewhere."""
    mask = mask.reshape((-1,) + (1,) * (chosen.ndim - 1))
    if isinstance(chosen, np.ndarray) and isinstance(other, np.ndarray):
        return np.where(mask, chosen, other)
    chosen = to_tensor(chosen)
    return torch.where(like(mask, chosen), chosen, like(other, chosen))
