"""The column ring: one preallocated array for each key, in memory, on disk or on a GPU."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from canter.core.arrays import TORCH_DTYPES, to_host
from canter.core.errors import UsageError, suggest
from canter.core.memory import CACHE_LINE, heap_block, too_large
from canter.core.record import Array, Key, Record, as_key, next_key
from canter.data.arrays import Column, positive_count, to_device
from canter.data.batch import Batch, Structure
from canter.data.storages.base import Storage
from canter.data.storages.frames import FramePool

_FRAME_IDS = np.dtype(np.int32)
# An episode has one frame more than it has steps. Shorter ones make the pool grow.
_STEPS_PER_SPARE_FRAME = 20


class LazyTensorStorage(Storage):
    """Rows of tensors in memory. The first write fixes keys, shapes and dtypes, and claims the memory.

    Args:
        max_size: the number of rows; with `ndim=2`, of the steps of all envs.
        device: where the rows lie, or "auto" for that of the first write.
        ndim: 1 for `[rows]`, or 2 for `[envs, time]` batches, which keeps each env's steps in order.
        store_once: for each observation key, the number of frames stacked along its first dimension (1 for
            none). What an observation shares with its neighbours in time is then stored once.
    """

    def __init__(
        self,
        max_size: int,
        *,
        device: torch.device | str | None = "cpu",
        ndim: int = 1,
        store_once: Mapping[Key, int] | None = None,
    ) -> None:
        super().__init__(max_size, ndim)
        if not isinstance(store_once, Mapping | None):
            raise TypeError('store_once maps keys to their stacked frames, as in {"pixels": 4, "state": 1}.')
        self._follows_data = device == "auto"
        self.device = torch.device("cpu" if self._follows_data or device is None else device)
        self._store_once = {
            as_key(key): positive_count(depth, f"store_once[{key!r}]")
            for key, depth in (store_once or {}).items()
        }
        self._arrays: Record = {}  # For keys that are stored once, the numbers of their frames.
        self._pools: dict[Key, FramePool] = {}  # Under an observation's key and under its next key.
        self._on_host = True

    def _prepare(self, batch: Batch) -> Record:
        record = batch.record
        if not self._columns:
            if self._follows_data:
                self.device = torch.device(next(iter(record.values())).device)
            self._allocate(
                {key: Column.of(array) for key, array in record.items()}, batch.structure, batch.lanes
            )
        if batch.lanes != self._lanes:
            raise UsageError(
                f"This storage keeps the steps of {self._lanes} envs in order, but the batch has {batch.lanes}. "
                "Write [envs, time] batches of the same envs."
            )
        if record.keys() != self._columns.keys():
            raise UsageError(self._describe_other_keys(record))
        prepared = {}
        for key, (dtype, shape) in self._columns.items():
            array = record[key]
            fits = (
                self._on_host
                and type(array) is np.ndarray
                and array.dtype == dtype
                and array.shape[1:] == shape
            )
            prepared[key] = array if fits else self._convert(key, array)
        for key in self._store_once:
            self._warn_if_unshared(key)
            self._pools[key].reserve(min(batch.size, self._capacity + 1))
        for key, pool in self._pools.items():
            prepared[key] = pool.frames_of(prepared[key])
        return prepared

    def _put(self, prepared: Record, start: int, first: int, count: int) -> None:
        target, arrays, pools = slice(start, start + count), self._arrays, self._pools
        if count != len(next(iter(prepared.values()))):
            prepared = {key: array[first : first + count] for key, array in prepared.items()}
        for key, array in prepared.items():
            if key not in pools:
                arrays[key][target] = array
        for key in self._store_once:
            pair = key, next_key(key)
            pools[key].put(
                [arrays[k] for k in pair], [prepared[k] for k in pair], start, self._lanes, len(self)
            )

    def _replace(self, rows: np.ndarray, prepared: Record) -> None:
        if self._store_once:
            raise UsageError("Rows that share their frames (store_once) cannot be assigned to.")
        for key, array in prepared.items():
            self._arrays[key][rows] = array

    def _gather(self, rows: np.ndarray, keys: Iterable[Key] | None = None) -> Record:
        arrays = self._arrays
        if self._on_host:
            record = {key: arrays[key].take(rows, 0) for key in (arrays if keys is None else keys)}
        else:
            index = to_device(rows, self.device)
            record = {
                key: arrays[key].take(rows, 0) if isinstance(arrays[key], np.ndarray) else arrays[key][index]
                for key in (arrays if keys is None else keys)
            }
        for key, pool in self._pools.items():
            if key in record:
                stacks = pool.fetch(record[key])
                record[key] = stacks if self.device.type == "cpu" else to_device(stacks, self.device)
        return record

    def _clear(self) -> None:
        super()._clear()
        for pool in self._pools.values():
            pool.clear()

    def _settings(self) -> dict[str, Any]:
        return {
            "storage": "tensors",
            "max_size": self.max_size,
            "ndim": self.ndim,
            "store_once": self._store_once,
        }

    def _state(self) -> dict[str, Any]:
        return {
            "written": self._written,
            "lanes": self._lanes,
            "structure": self._structure,
            "columns": {key: column.plain() for key, column in self._columns.items()},
            "rows": {key: array[: len(self)] for key, array in self._arrays.items()},
            "frames": {key: self._pools[key].state() for key in self._store_once if self._pools},
        }

    def _restore(self, state: dict[str, Any], allow_pickle: bool) -> None:
        columns = {key: Column.from_plain(*plain) for key, plain in state["columns"].items()}
        if not columns:
            self._columns, self._arrays, self._pools = {}, {}, {}
        elif list(columns.items()) != list(self._columns.items()) or state["lanes"] != self._lanes:
            self._allocate(columns, state["structure"], state["lanes"])
        self._written, self._structure = state["written"], dict(state["structure"])
        for key, rows in state["rows"].items():
            array = self._arrays[key]
            array[: len(self)] = (
                to_host(rows) if isinstance(array, np.ndarray) else to_device(rows, array.device)
            )
        for key, frames in state["frames"].items():
            self._pools[key].restore(frames, [self._arrays[k][: len(self)] for k in (key, next_key(key))])

    def _block(self, size: int, subject: str) -> np.ndarray:
        return heap_block(size, subject)

    def _allocate(self, columns: dict[Key, Column], structure: Structure, lanes: int) -> None:
        capacity = -(-self.max_size // lanes) * lanes
        subject = f"A storage of {capacity:,} such rows"
        stored, frames = dict(columns), {}
        for key, depth in self._store_once.items():
            frames[key] = Column(np.dtype(np.uint8), (_frame_bytes(columns, key, depth),))
            stored[key] = stored[next_key(key)] = Column(_FRAME_IDS, (depth,))
        numbered = {k for key in frames for k in (key, next_key(key))}
        on_host = {key: column for key, column in stored.items() if key in numbered or self._is_host()}
        arrays = _device_arrays({k: c for k, c in stored.items() if k not in on_host}, capacity, self.device)

        wanted = [(column, capacity) for column in on_host.values()]
        wanted += [(column, capacity + capacity // _STEPS_PER_SPARE_FRAME) for column in frames.values()]
        starts = [0]
        for column, count in wanted:
            starts.append(starts[-1] + -(-column.nbytes * count // CACHE_LINE) * CACHE_LINE)
        block = self._block(starts[-1], subject)
        views = (
            column.view(block[start:], count) for (column, count), start in zip(wanted, starts, strict=False)
        )
        arrays |= {key: next(views) for key in on_host}
        pools: dict[Key, FramePool] = {}
        for key, depth in self._store_once.items():
            pools[key] = pools[next_key(key)] = FramePool(columns[key], depth, next(views))

        self._arrays, self._pools = {key: arrays[key] for key in columns}, pools
        self._on_host = self._is_host() and all(isinstance(array, np.ndarray) for array in arrays.values())
        self._columns, self._structure, self._lanes, self._capacity = columns, structure, lanes, capacity

    def _is_host(self) -> bool:
        return self.device.type == "cpu"

    def _convert(self, key: Key, array: Array) -> Array:
        """`array` where its column is and in its dtype, if that loses nothing."""
        found, (dtype, shape) = Column.of(array), self._columns[key]
        if found.shape != shape:
            raise UsageError(
                f"{key!r} has rows of shape {list(found.shape)}, but the storage holds {list(shape)}. "
                "The first write fixed the shapes; nothing was written."
            )
        both_numpy = isinstance(dtype, np.dtype) and isinstance(found.dtype, np.dtype)
        if not (_casts_exactly(array, found.dtype, dtype) if both_numpy else found.dtype is dtype):
            raise UsageError(
                f"{key!r} is {found.dtype}, but the storage holds {dtype}, which would change its values. "
                "Convert it first; nothing was written."
            )
        column = self._arrays[key]
        if isinstance(column, torch.Tensor):
            return to_device(array, column.device).to(column.dtype)
        return to_host(array).astype(dtype, copy=False) if both_numpy else to_host(array)

    def _describe_other_keys(self, record: Record) -> str:
        missing = ", ".join(repr(key) for key in self._columns if key not in record)
        unknown = ", ".join(repr(key) for key in record if key not in self._columns)
        faults = filter(None, [missing and f"lacks {missing}", unknown and f"has {unknown} too"])
        return f"The data {' and '.join(faults)}. The first write fixed the keys; nothing was written."

    def _warn_if_unshared(self, key: Key) -> None:
        if len(self) >= 64 * self._lanes and len(self._pools[key]) > 1.9 * len(self):
            warnings.warn(
                f"store_once shares few frames of {key!r}, so the storage will outgrow its expected size. Stack "
                "frames along the first dimension, give their number, and write several envs with ndim=2.",
                stacklevel=2,
            )


def _casts_exactly(array: Array, source: np.dtype, target: np.dtype) -> bool:
    if source.kind in "iu" and target.kind == "f":  # A reward of 1 after one of 0.5, but no id that rounds.
        limit = 2 ** (np.finfo(target).nmant + 1)
        return 0 in array.shape or -limit <= int(array.min()) <= int(array.max()) <= limit
    return np.can_cast(source, target)


def _frame_bytes(columns: dict[Key, Column], key: Key, depth: int) -> int:
    for needed in (key, next_key(key)):
        if needed not in columns:
            raise UsageError(
                f"store_once needs {needed!r}, which the data lacks.{suggest(str(needed), map(str, columns))}"
            )
    column = columns[key]
    if column != columns[next_key(key)]:
        raise UsageError(f"store_once needs {key!r} and {next_key(key)!r} to have one shape and dtype.")
    if not column.nbytes or (column.shape or (1,))[0] % depth:
        raise UsageError(
            f"{key!r} has shape {list(column.shape)}, which is not {depth} frames along the first dimension."
        )
    return column.nbytes // depth


def _device_arrays(columns: dict[Key, Column], capacity: int, device: torch.device) -> Record:
    try:
        return {
            key: torch.empty((capacity, *shape), dtype=TORCH_DTYPES.get(dtype, dtype), device=device)
            for key, (dtype, shape) in columns.items()
        }
    except torch.OutOfMemoryError as error:
        size = capacity * sum(column.nbytes for column in columns.values())
        raise too_large(f"A storage of {capacity:,} such rows", size, f"{device} has free") from error
