"""The ring that every storage is."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.record import Key, Record
from canter.data.arrays import Column, positive_count, to_numpy
from canter.data.batch import Batch, Structure


class Lock:
    """A re-entrant lock whose copies and unpickled twins are new locks."""

    def __init__(self) -> None:
        self.held = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()


class Storage(ABC):
    """`capacity` rows, written in a circle.

    With two dimensions, each env is a lane and row = time * lanes + env, so that the step after a row
    is `lanes` rows on. With one dimension there is one lane.
    """

    def __init__(self, max_size: int, ndim: int = 1) -> None:
        if ndim not in (1, 2):
            raise UsageError(f"ndim is 1 for [rows] or 2 for [envs, time], not {ndim!r}.")
        self.max_size = self.capacity = positive_count(max_size, "max_size")
        self.ndim = ndim
        self.lanes = 1
        self.written = 0
        self.device = torch.device("cpu")
        self.columns: dict[Key, Column] = {}  # Empty until the first write.
        self.structure: Structure = {}
        self.lock = Lock()
        self.sampler_kinds: list[type] = []  # One for each buffer that uses this storage.

    def __len__(self) -> int:
        return self.written if self.written < self.capacity else self.capacity

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} of {self.max_size} rows)"

    @property
    def oldest(self) -> int:
        """The row that was written longest ago."""
        return self.written % self.capacity if self.written > self.capacity else 0

    def rows_from(self, first: int, count: int) -> np.ndarray:
        """`count` rows in the order of writing, from the `first` that was ever written on."""
        start = first % self.capacity
        rows = np.arange(start, start + count)
        return rows if start + count <= self.capacity else rows % self.capacity

    def newest_rows(self, count: int) -> np.ndarray:
        count = min(count, len(self))
        return self.rows_from(self.written - count, count)

    def select(self, index: Any) -> np.ndarray:
        """The rows that `index` picks from [rows] or [envs, time], in the shape that it gives them."""
        size = len(self)
        if self.ndim == 1 and isinstance(index, slice):
            return np.arange(*index.indices(size))
        parts = tuple(_as_index(part) for part in (index if isinstance(index, tuple) else (index,)))
        if self.ndim == 1 and len(parts) == 1 and getattr(parts[0], "dtype", None) == np.int64:
            rows = parts[0]
            if rows.size and not -size <= rows.min() <= rows.max() < size:
                wrong = rows.max() if rows.max() >= size else rows.min()
                raise IndexError(f"Index {wrong} is out of range: the buffer holds {size} rows.")
            return np.where(rows < 0, rows + size, rows)
        grid = np.arange(size)
        return np.array((grid if self.ndim == 1 else grid.reshape(-1, self.lanes).T)[parts])

    def structure_of(self, rows: np.ndarray) -> tuple[Structure, torch.device] | None:
        """How to wrap `gather(rows)`; None if the rows are not alike, and must be read as `items`."""
        return self.structure, self.device

    def items(self, rows: np.ndarray) -> list[Any]:
        raise NotImplementedError

    def clear(self) -> None:
        self.written = 0

    @abstractmethod
    def prepare(self, batch: Batch) -> Any:
        """Do all that can fail in a write, and return what `put` needs. No row changes."""

    @abstractmethod
    def put(self, prepared: Any, start: int, first: int, count: int) -> None:
        """Store `count` prepared rows, from their `first` on, at row `start`."""

    @abstractmethod
    def replace(self, rows: np.ndarray, prepared: Any) -> None:
        """Store the prepared rows at `rows`, which were written before."""

    @abstractmethod
    def gather(self, rows: np.ndarray, keys: Iterable[Key] | None = None) -> Record:
        """New arrays that hold `rows` of `keys`, or of every key."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What another storage must share with this one to load its state."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """The contents, as views where that is possible."""

    @abstractmethod
    def restore(self, state: dict[str, Any], allow_pickle: bool) -> None:
        """Copy `state` in, or raise and change nothing."""


def _as_index(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    array = to_numpy(part)
    if array.size and array.dtype.kind not in "biu":
        raise IndexError(f"An index is made of integers, slices and masks, not {part!r}.")
    return array if array.dtype == bool else array.astype(np.int64, copy=False)
