"""Flat records in memory that processes share."""

import contextlib
import math
import os
import shutil
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Self, TypeAlias

import numpy as np

from canter.core.errors import UsageError

# Each key's shape and dtype. A torch dtype makes that array a tensor. This file loads torch only then.
Layout: TypeAlias = dict[Any, tuple[tuple[int, ...], Any]]

_ALIGNMENT = 64
_LINUX_FOLDER = "/dev/shm"


def layout_of(record: Mapping[Any, Any], rows: int | None = None) -> Layout:
    """The layout of `record`, with `rows` in place of each first dimension if it is given."""
    return {
        key: (tuple(array.shape) if rows is None else (rows, *array.shape[1:]), array.dtype)
        for key, array in record.items()
    }


def byte_count(layout: Layout) -> int:
    return sum(_padded(math.prod(shape) * dtype.itemsize) for shape, dtype in layout.values())


def free_bytes() -> float:
    """How much more can be shared. On Linux, writing beyond that would kill the process."""
    return shutil.disk_usage(_LINUX_FOLDER).free if os.path.isdir(_LINUX_FOLDER) else math.inf


def copy_into(arrays: Mapping[Any, Any], record: Mapping[Any, Any]) -> bool:
    """Copy `record` into `arrays`, unless they differ in a key, a shape or a dtype."""
    if len(record) != len(arrays):
        return False
    for key, array in record.items():
        target = arrays.get(key)
        if target is None or target.shape != array.shape or target.dtype != array.dtype:
            return False
    for key, array in record.items():
        arrays[key][...] = array
    return True


class SharedRecord:
    """One block of shared memory, and `arrays` on it. Pickling it sends the block's name, not its content.

    The memory lasts as long as any process holds the record or one of its arrays.
    """

    def __init__(self, layout: Layout, memory: SharedMemory) -> None:
        self.layout, self._memory = layout, memory
        self.arrays = self._views(_Lease(memory))
        self._loan: weakref.ref[_Lease] | None = None

    @classmethod
    @contextlib.contextmanager
    def offered(cls, layout: Layout) -> Iterator[Self]:
        """A new, zeroed record, which can be sent to other processes inside the `with` block.

        Afterwards it has no name, so that no crash can leave it behind.
        """
        size = max(1, byte_count(layout))
        if size > free_bytes():
            raise UsageError(
                f"The workers need {size / 1e6:,.1f} MB more of shared memory, but {_LINUX_FOLDER} has only "
                f"{free_bytes() / 1e6:,.1f} MB. Use smaller batches, or enlarge it (docker run --shm-size)."
            )
        memory = SharedMemory(create=True, size=size)
        try:
            np.asarray(_Lease(memory))[::4096] = 0  # Claims the pages now, so that `free_bytes` counts them.
            yield cls(layout, memory)
        finally:
            memory.unlink()

    def rows(self, rows: slice) -> dict[Any, Any]:
        return {key: array[rows] for key, array in self.arrays.items()}

    def lend(self) -> dict[Any, Any]:
        """New views of all arrays. The record `is_lent` until they, and all views of them, are dropped."""
        lease = _Lease(self._memory)
        self._loan = weakref.ref(lease)
        return self._views(lease)

    @property
    def is_lent(self) -> bool:
        return self._loan is not None and self._loan() is not None

    def _views(self, lease: "_Lease") -> dict[Any, Any]:
        whole, start, views = np.asarray(lease), 0, {}
        for key, (shape, dtype) in self.layout.items():
            size = math.prod(shape) * dtype.itemsize
            part: Any = whole[start : start + size]
            if isinstance(dtype, np.dtype):
                # An unpickled dtype is a new object, and the rollout loop is quickest on NumPy's own.
                views[key] = part.view(dtype.str).reshape(shape)
            else:
                import torch

                views[key] = (
                    torch.from_numpy(part).view(dtype) if size else torch.empty(0, dtype=dtype)
                ).view(shape)
            start += _padded(size)
        return views

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedRecord, (self.layout, self._memory)


class _Lease:
    """The owner of the arrays on a block. Through it they keep the block mapped."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self.__array_interface__ = np.frombuffer(memory.buf, np.uint8).__array_interface__  # type: ignore[arg-type]


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
