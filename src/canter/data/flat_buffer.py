"""The core of every buffer: flat records in and out, under one lock, and its saved state."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.core.archive import read_archive, write_archive
from canter.core.errors import UsageError
from canter.core.record import Array, Record
from canter.data.arrays import positive_count, to_device, to_numpy
from canter.data.batch import Batch, as_batch
from canter.data.multi_step import MultiStep
from canter.data.samplers.base import Draw, Sampler
from canter.data.samplers.slices import SliceSampler, slice_flags
from canter.data.storages.base import Storage
from canter.data.stream import Stream
from canter.data.writers import RoundRobinWriter, TensorDictMaxValueWriter

DUMP_NAME = "buffer.canter"
_KIND, _VERSION = "replay buffer", 1


class FlatBuffer:
    """A storage, a sampler and a writer. The flat methods know no TensorDict, transform or prefetching."""

    _ranks_rows = False

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler,
        writer: RoundRobinWriter,
        generator: torch.Generator | int | None,
        multi_step: MultiStep | None,
    ) -> None:
        parts = {
            "storage": (storage, Storage),
            "sampler": (sampler, Sampler),
            "writer": (writer, RoundRobinWriter),
            "multi_step": (multi_step, MultiStep | None),
        }
        for name, (part, kind) in parts.items():
            if not isinstance(part, kind):
                raise TypeError(f"{name} must be an instance of one of canter.data's classes, not {part!r}.")
        if multi_step is not None and isinstance(sampler, SliceSampler):
            raise UsageError("multi_step is for single steps. For slices, pass the MultiStep as a transform.")
        self._ranks_rows = isinstance(writer, TensorDictMaxValueWriter)
        if self._ranks_rows and (storage.ndim != 1 or multi_step or isinstance(sampler, SliceSampler)):
            raise UsageError(
                "A TensorDictMaxValueWriter keeps no order of time, which slices and ndim=2 need."
            )
        self._stream = Stream(generator)
        sampler._attach(storage)
        if sampler._follows_writes and len(storage):
            _show_stored_rows(sampler, storage)
        self.storage, self.sampler, self.writer, self._multi_step = storage, sampler, writer, multi_step

    def __len__(self) -> int:
        return len(self.storage)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.storage!r}, {type(self.sampler).__name__})"

    @property
    def write_count(self) -> int:
        """The rows written since the buffer was made or emptied."""
        return self.storage._written

    def extend_flat(self, record: Record) -> None:
        """Write arrays that start with [rows], or with [envs, time] if the storage has two dimensions."""
        batch = as_batch(record, {}, self.storage.ndim)
        if self._ranks_rows:
            self._write_ranked(batch, None)
        else:
            self._write([batch], [None])

    def sample_flat(self, batch_size: int) -> Record:
        """New arrays that start with [batch_size], with the rows as "index" and any "priority_weight"."""
        with self._exclusive():
            draw = self._draw(batch_size)
            record = self._gather(draw.rows)
        if draw.slice_ends is not None:
            record |= slice_flags(record, draw.slice_ends)
        if draw.weights is not None:
            weights, device = draw.weights, self.storage.device
            record["priority_weight"] = weights if device.type == "cpu" else to_device(weights, device)
        record["index"] = draw.rows
        return record

    def update_priority_flat(self, rows: np.ndarray, priorities: Array) -> None:
        """Give one priority to each of the `rows` that `sample_flat` returned as "index"."""
        priorities = np.ascontiguousarray(to_numpy(priorities), np.float64).reshape(-1)
        if rows.shape != priorities.shape:
            raise UsageError(
                f"There are {len(priorities)} priorities for {rows.size} indices. Give one for each."
            )
        with self._exclusive():
            self.sampler._update_priority(self.storage, rows, priorities)

    def empty(self) -> None:
        """Forget every row. A tensor storage keeps its memory, keys and shapes."""
        with self._paused():
            self._clear()

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[dict[str, Any]]:
        """The `state_dict` without its copies: views that are valid, and keep writers out, inside the block."""
        with self._paused():
            yield self._state()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows, the sampler's and writer's state and the random stream."""
        with self.snapshot() as state:
            return _as_new_tensors(state)

    def load_state_dict(self, state_dict: dict[str, Any], *, allow_pickle: bool = False) -> None:
        """Become the saved buffer, which must have had the same kind of storage and sampler."""
        if not isinstance(state_dict, dict) or "settings" not in state_dict or "version" not in state_dict:
            raise UsageError("This is not the state_dict of a canter buffer.")
        if state_dict["version"] > _VERSION:
            raise UsageError(
                f"The buffer was saved in format version {state_dict['version']}. Upgrade canter."
            )
        saved = state_dict["settings"]
        for name, ours in self._settings().items():
            if saved.get(name) != ours:
                raise UsageError(
                    f"The saved buffer's {name} is {saved.get(name)!r}, but this one's is {ours!r}. "
                    "Build the buffer as the saved one was built."
                )
        with self._paused():
            self._restore(state_dict, allow_pickle)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Save the buffer in the folder `path`. An earlier dump there stays whole until this one is."""
        if Path(path).is_file():
            raise UsageError(f"{path} is a file, but a buffer is dumped into a folder. Name a folder.")
        with self.snapshot() as state:
            write_archive(Path(path, DUMP_NAME), state, kind=_KIND, version=_VERSION)

    def loads(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Load what `dumps` saved. A damaged or unfitting dump raises, and changes nothing."""
        file = Path(path) if Path(path).is_file() else Path(path, DUMP_NAME)
        if not file.exists():
            raise FileNotFoundError(f"{path} holds no dump of a canter buffer ({DUMP_NAME}).")
        state = read_archive(file, kind=_KIND, version=_VERSION, mapped=True)
        self.load_state_dict(state, allow_pickle=allow_pickle)

    def _exclusive(self) -> contextlib.AbstractContextManager[Any]:
        """The context of every read and write."""
        return self.storage._lock.held

    def _paused(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the whole state is read or replaced."""
        return self._exclusive()

    def _write(self, batches: Sequence[Batch], priorities: Sequence[np.ndarray | None]) -> int:
        """Write all of `batches` or nothing. Returns how many rows had been written before."""
        storage, sampler = self.storage, self.sampler
        with self._exclusive():
            # The sampler checks first, since a storage's first batch fixes its layout.
            prepared = [
                (batch.size, sampler._prepare(batch, given), storage._prepare(batch))
                for batch, given in zip(batches, priorities, strict=True)
                if batch.size
            ]
            before = storage._written
            for each in prepared:
                self._commit(*each)
        return before

    def _write_ranked(self, batch: Batch, priorities: np.ndarray | None) -> np.ndarray:
        """Write those rows of `batch` that the writer keeps, and return their places."""
        storage, sampler = self.storage, self.sampler
        assert isinstance(self.writer, TensorDictMaxValueWriter)
        with self._exclusive():
            places, size = self.writer._places(storage, batch), len(storage)
            sampler._prepare(batch, priorities)  # Raises before anything is written.
            order = places.argsort()
            new, old = order[places[order] >= size], np.flatnonzero((places >= 0) & (places < size))
            replacing = storage._prepare(batch.rows(old)) if len(old) else None
            self._write([batch.rows(new)], [None if priorities is None else priorities[new]])
            if len(old):
                storage._replace(places[old], replacing)
                fresh = np.full(len(old), getattr(sampler, "_max_priority", 1.0))
                sampler._update_priority(
                    storage, places[old], fresh if priorities is None else priorities[old]
                )
        return places

    def _commit(self, size: int, marks: Any, rows: Any) -> None:
        storage = self.storage
        for start, first, count in self.writer._spans(storage, size):
            storage._put(rows, start, first, count)
            storage._written += count
        self.sampler._commit(storage, size, marks)

    def _writer_of(self, record: Record) -> Callable[[], None]:
        """`extend_flat` for arrays that are refilled, with the checks made once if it can write from views of them."""
        batch = as_batch(record, {}, self.storage.ndim)
        rows = self.storage._prepare(batch)
        if not all(
            isinstance(rows[key], np.ndarray) and np.may_share_memory(rows[key], record[key])
            for key in record
        ):
            return lambda: self.extend_flat(record)
        return lambda: self._commit(batch.size, self.sampler._prepare(batch, None), rows)

    def _draw(self, batch_size: int) -> Draw:
        if type(batch_size) is not int or batch_size < 1:
            batch_size = positive_count(batch_size, "batch_size")
        if not self.storage._written:
            raise EmptyBufferError("The buffer is empty. Write to it with add or extend before sampling.")
        return self.sampler._draw(self.storage, batch_size, self._stream)

    def _gather(self, rows: np.ndarray) -> Record:
        return (
            self.storage._gather(rows)
            if self._multi_step is None
            else self._multi_step._gather(self.storage, rows)
        )

    def _clear(self) -> None:
        self.storage._clear()
        self.sampler._clear()

    def _settings(self) -> dict[str, Any]:
        return self.storage._settings() | self.sampler._settings()

    def _state(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "settings": self._settings(),
            "storage": self.storage._state(),
            "sampler": self.sampler._state(self.storage),
            "stream": self._stream.state(),
        }

    def _restore(self, state: dict[str, Any], allow_pickle: bool) -> None:
        Stream(0).restore(state["stream"])  # Whatever can fail comes before any change.
        self.storage._restore(state["storage"], allow_pickle)
        self.sampler._restore(self.storage, state["sampler"])
        self._stream.restore(state["stream"])


class EmptyBufferError(UsageError, RuntimeError):
    """There is nothing to sample. A RuntimeError too, as in TorchRL."""


def _show_stored_rows(sampler: Sampler, storage: Storage) -> None:
    """Let a sampler that follows every write catch up with the rows that `storage` came with."""
    rows = storage._newest_rows(len(storage))
    record = (
        {}
        if storage._structure_of(rows) is None or not isinstance(sampler, SliceSampler)
        else storage._gather(rows)
    )
    batch = Batch(record, storage._structure, len(rows), storage._lanes)
    sampler._commit(storage, len(rows), sampler._prepare(batch, None))


def _as_new_tensors(tree: Any) -> Any:
    """A copy of `tree` with tensors for NumPy's arrays, which `torch.load` would refuse."""
    if isinstance(tree, np.ndarray):
        return torch.from_numpy(tree.copy())
    if isinstance(tree, torch.Tensor):
        return tree.clone()
    if isinstance(tree, dict):
        return {key: _as_new_tensors(value) for key, value in tree.items()}
    return type(tree)(map(_as_new_tensors, tree)) if type(tree) in (list, tuple) else tree
