"""The ring that every storage is."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.record import Key, Record
from canter.data.arrays import Column, positive_count, to_numpy
from canter.data.batch import Batch, Structure, join
from canter.data.intake import batches_of_item, batches_of_rows


class Lock:
    """A re-entrant lock whose copies and unpickled twins are new locks."""

    def __init__(self) -> None:
        self.held = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()


class Storage(ABC):
    """`_capacity` rows, written in a circle.

    With two dimensions, each env is a lane and row = time * lanes + env, so that the step after a row
    is `_lanes` rows on. With one dimension there is one lane.

    Names with an underscore are for this package's buffers and samplers, and not for users.
    """

    _takes_any_item = False

    def __init__(self, max_size: int, ndim: int = 1) -> None:
        if ndim not in (1, 2):
            raise UsageError(f"ndim is 1 for [rows] or 2 for [envs, time], not {ndim!r}.")
        self.max_size = self._capacity = positive_count(max_size, "max_size")
        self.ndim = ndim
        self._lanes = 1
        self._written = 0
        self.device = torch.device("cpu")
        self._columns: dict[Key, Column] = {}  # Empty until the first write.
        self._structure: Structure = {}
        self._lock = Lock()
        self._sampler_kinds: list[Any] = []  # One for each buffer that uses this storage.

    def __len__(self) -> int:
        return self._written if self._written < self._capacity else self._capacity

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} of {self.max_size} rows)"

    def get(self, index: Any) -> Any:
        """A copy of the rows at `index`. A list storage gives several as a list."""
        with self._lock.held:
            picked = self._select(index)
            rows = picked.reshape(-1)
            if self._takes_any_item:
                return self._items(rows) if picked.ndim else self._items(rows)[0]
            record = self._gather(rows)
        shaped = {key: array.reshape((*picked.shape, *array.shape[1:])) for key, array in record.items()}
        return join(shaped, self._structure, picked.shape, self.device)

    def set(self, index: Any, data: Any) -> None:
        """Write `data` at `index`: over stored rows, or into those that directly follow them."""
        if self.ndim != 1 or any(kind._follows_writes for kind in self._sampler_kinds):
            raise UsageError("With ndim=2, or a prioritized or slice sampler, write through the buffer.")
        with self._lock.held:
            if isinstance(index, slice):
                index = range(*index.indices(self._capacity if index.stop or self._is_blank() else len(self)))
            rows = np.asarray(_as_index(list(index) if isinstance(index, range) else index))
            rows = self._select(rows) if rows.dtype == bool else np.where(rows < 0, rows + len(self), rows)
            self._assign(rows.reshape(-1), (batches_of_rows if rows.ndim else batches_of_item)(data, self))

    def __getitem__(self, index: Any) -> Any:
        return self.get(index)

    def __setitem__(self, index: Any, data: Any) -> None:
        self.set(index, data)

    def _is_blank(self) -> bool:
        """Whether an open slice can only mean all the rows that there is room for."""
        return not (len(self) or self._takes_any_item)

    def _assign(self, rows: np.ndarray, batches: Sequence[Batch]) -> None:
        """Write all of `batches` at `rows`, or nothing."""
        if (count := sum(batch.size for batch in batches)) != len(rows):
            raise UsageError(f"The index picks {len(rows)} rows, but the data has {count}.")
        added = rows[(rows >= len(self)) | (rows < 0)]
        if (added != np.arange(len(self), len(self) + len(added))).any() or len(self) + len(
            added
        ) > self._capacity:
            raise IndexError(
                f"Index {added[-1]} is out of range: the storage holds {len(self)} of {self.max_size} rows, "
                "and new ones must follow them in order."
            )
        for size, content in [(batch.size, self._prepare(batch)) for batch in batches if batch.size]:
            self._replace(rows[:size], content)
            rows = rows[size:]
        self._written += len(added)

    @property
    def _oldest(self) -> int:
        """The row that was written longest ago."""
        return self._written % self._capacity if self._written > self._capacity else 0

    def _rows_from(self, first: int, count: int) -> np.ndarray:
        """`count` rows in the order of writing, from the `first` that was ever written on."""
        start = first % self._capacity
        rows = np.arange(start, start + count)
        return rows if start + count <= self._capacity else rows % self._capacity

    def _newest_rows(self, count: int) -> np.ndarray:
        count = min(count, len(self))
        return self._rows_from(self._written - count, count)

    def _select(self, index: Any) -> np.ndarray:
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
        return np.array((grid if self.ndim == 1 else grid.reshape(-1, self._lanes).T)[parts])

    def _structure_of(self, rows: np.ndarray) -> tuple[Structure, torch.device] | None:
        """How to wrap `_gather(rows)`; None if the rows are not alike, and must be read as `_items`."""
        return self._structure, self.device

    def _items(self, rows: np.ndarray) -> list[Any]:
        raise NotImplementedError

    def _clear(self) -> None:
        self._written = 0

    @abstractmethod
    def _prepare(self, batch: Batch) -> Any:
        """Do all that can fail in a write, and return what `_put` needs. No row changes."""

    @abstractmethod
    def _put(self, prepared: Any, start: int, first: int, count: int) -> None:
        """Store `count` prepared rows, from their `first` on, at row `start`."""

    @abstractmethod
    def _replace(self, rows: np.ndarray, prepared: Any) -> None:
        """Store the prepared rows at `rows`, which were written before."""

    @abstractmethod
    def _gather(self, rows: np.ndarray, keys: Iterable[Key] | None = None) -> Record:
        """New arrays that hold `rows` of `keys`, or of every key."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What another storage must share with this one to load its state."""

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """The contents, as views where that is possible."""

    @abstractmethod
    def _restore(self, state: dict[str, Any], allow_pickle: bool) -> None:
        """Copy `state` in, or raise and change nothing."""


def _as_index(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    array = to_numpy(part)
    if array.size and array.dtype.kind not in "biu":
        raise IndexError(f"An index is made of integers, slices and masks, not {part!r}.")
    return array if array.dtype == bool else array.astype(np.int64, copy=False)
