"""Small operations on the arrays of a record, whether NumPy or torch holds them."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from canter.core.arrays import NUMPY_DTYPES, TORCH_DTYPES, to_host
from canter.core.errors import UsageError
from canter.core.record import Array


class Column(NamedTuple):
    """What one row holds under one key."""

    dtype: Any  # NumPy's, or torch's where NumPy has none (bfloat16).
    shape: tuple[int, ...]

    @classmethod
    def of(cls, rows: Array) -> "Column":
        if isinstance(rows, np.ndarray):
            return cls(rows.dtype, rows.shape[1:])
        return cls(NUMPY_DTYPES.get(rows.dtype, rows.dtype), tuple(rows.shape[1:]))

    @classmethod
    def from_plain(cls, name: str, shape: tuple[int, ...]) -> "Column":
        dtype = getattr(torch, name)
        return cls(NUMPY_DTYPES.get(dtype, dtype), tuple(shape))

    def plain(self) -> tuple[str, tuple[int, ...]]:
        return str(self.dtype).removeprefix("torch."), self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, memory: Any, count: int) -> Array:
        """`count` rows on the writable buffer `memory`."""
        if isinstance(self.dtype, np.dtype):
            return np.ndarray((count, *self.shape), self.dtype, memory)
        raw = np.ndarray((count, *self.shape), f"u{self.dtype.itemsize}", memory)
        return torch.from_numpy(raw).view(self.dtype)


def to_numpy(values: Any) -> np.ndarray:
    """Numbers of any origin as a NumPy array."""
    values = to_host(values)
    return values.float().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    if isinstance(array, np.ndarray):  # torch takes neither read-only memory nor negative strides.
        array = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return array.detach().to(device)


def row_bytes(rows: Array) -> np.ndarray:
    """The bytes of `rows`, as a contiguous [rows, bytes] array."""
    rows = to_host(rows)
    if isinstance(rows, torch.Tensor):
        rows = rows.view(TORCH_DTYPES[np.dtype(f"u{rows.itemsize}")]).numpy()
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)


def to_bytes(rows: Array) -> list[bytes]:
    """A copy of each row, as raw bytes."""
    if len(rows) == 1 and isinstance(rows, np.ndarray):
        return [rows.tobytes()]
    raw = row_bytes(rows)
    return raw.view(f"V{raw.shape[1]}").ravel().tolist() if raw.size else [b""] * len(raw)


def from_bytes(rows: Any, column: Column) -> Array:
    """A new array made of a sequence of `to_bytes` results."""
    return column.view(bytearray().join(rows), len(rows))


def grown(array: np.ndarray, size: int, limit: int) -> np.ndarray:
    """`array`, or a copy padded with zeros if it is shorter than `size`. It doubles, up to `limit`."""
    if len(array) >= size:
        return array
    larger = np.zeros(min(max(size, 2 * len(array)), limit), array.dtype)
    larger[: len(array)] = array
    return larger


def positive_count(value: Any, name: str) -> int:
    """`value` as an int. A whole float such as 1e6 will do."""
    whole = isinstance(value, float) and value.is_integer()
    if not (whole or hasattr(value, "__index__")) or isinstance(value, bool) or value < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value) if whole else operator.index(value)
