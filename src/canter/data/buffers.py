"""Replay buffers for tensors, containers of tensors and other objects."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from canter.core.errors import UsageError, checks_arguments
from canter.core.record import Key, Record, as_key, key_parts, to_tensor
from canter.data import objects
from canter.data.arrays import positive_count, to_numpy
from canter.data.batch import Batch, Structure, join
from canter.data.flat_buffer import FlatBuffer
from canter.data.indices import index_of, is_key, rows_at
from canter.data.intake import batches_of_item, batches_of_rows, is_sequence_of_items, tensors_in
from canter.data.multi_step import MultiStep
from canter.data.pipeline import Pipeline
from canter.data.prefetch import Prefetcher
from canter.data.samplers.base import Draw, Sampler
from canter.data.samplers.slices import SliceSampler, slice_flags
from canter.data.samplers.uniform import RandomSampler, SamplerWithoutReplacement
from canter.data.storages.base import Storage
from canter.data.storages.lists import ListStorage
from canter.data.writers import RoundRobinWriter

DEFAULT_SIZE = 1000


class _Sample(NamedTuple):
    data: Any
    rows: np.ndarray
    extras: Record  # Importance weights and the flags of slices.
    ends_pass: bool


class ReplayBuffer(FlatBuffer):
    """Keeps items in `storage` and draws batches of them with `sampler`. It is safe to share among threads.

    Args:
        storage: holds the rows; by default a `ListStorage` of 1,000 items.
        sampler: chooses the rows; by default a `RandomSampler`.
        writer: by default a `RoundRobinWriter`.
        batch_size: for iteration, and for `sample` when it is given none.
        transform: applied to what is read. Its `inv`, if it has one, is applied to what is written.
        prefetch: this many batches of `batch_size` are made ahead, in a thread.
        generator: a torch generator or a seed; by default a seed from torch's global generator.
        multi_step: gives sampled steps their n-step returns.
        collate_fn: makes the batch from what was read: the list of a `ListStorage`'s items, or else their stack.
    """

    _collate: Callable[[Any], Any] | None = None

    @checks_arguments
    def __init__(
        self,
        *,
        storage: Storage | None = None,
        sampler: Sampler | None = None,
        writer: RoundRobinWriter | None = None,
        batch_size: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        prefetch: int | None = None,
        generator: torch.Generator | int | None = None,
        multi_step: MultiStep | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        self._collate = collate_fn
        self._prefetcher = Prefetcher(positive_count(prefetch, "prefetch")) if prefetch else None
        self._batch_size = self._checked_size(batch_size)
        self._pipeline = Pipeline()
        if transform is not None:
            self._pipeline.append(transform, invert=False)
        storage = ListStorage(DEFAULT_SIZE) if storage is None else storage
        super().__init__(
            storage, sampler or RandomSampler(), writer or RoundRobinWriter(), generator, multi_step
        )

    @property
    def batch_size(self) -> int | None:
        """The size that `sample` and iteration take by default. Changing it drops prefetched batches."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        size = self._checked_size(size)
        with self._paused():
            if size != self._batch_size and self._prefetcher is not None:
                self._discard(self._prefetcher.ready())
            self._batch_size = size

    @torch.compiler.disable
    def add(self, data: Any) -> Any:
        """Write one item and return its index. With two dimensions, write one step of each env."""
        if self._pipeline.steps:
            data = self._pipeline.write(data)
        rows = self._store(batches_of_item(data, self.storage))
        if rows[0] < 0:
            return None
        return int(rows[0]) if self.storage.ndim == 1 else index_of(self.storage, rows)

    @torch.compiler.disable
    def extend(self, data: Any) -> torch.Tensor:
        """Write a list of items, or the rows of a tensor or container of tensors. Returns their indices.

        With two dimensions the data is [envs, time], or a [time] TensorDict of one env.
        """
        return index_of(self.storage, self._store(self._batches(data)))

    @torch.compiler.disable
    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A new batch. With `return_info`, also a dict with its "index" and any "priority_weight"."""
        sample = self._next_sample(batch_size)
        if not return_info:
            return sample.data
        info = {key: to_tensor(array) for key, array in sample.extras.items()}
        index = index_of(self.storage, sample.rows, isinstance(self.sampler, SliceSampler))
        return sample.data, info | {"index": index if index.ndim == 1 else index.unbind(1)}

    def __iter__(self) -> Iterator[Any]:
        """Batches of `batch_size`: to the end of the pass without replacement, and else for ever."""
        while True:
            sample = self._next_of_pass()
            yield sample.data
            if sample.ends_pass:
                return

    @torch.compiler.disable
    def __getitem__(self, index: Any) -> Any:
        """A copy of the rows at `index`, which is `[env, time]` with two dimensions, or of one key of all."""
        key = as_key(index) if is_key(index) else None
        with self._exclusive():
            picked = self.storage._select(index if key is None else slice(None))
            rows = picked.reshape(-1)
            form = self._form_of(rows)
            content = (
                self.storage._items(rows) if form is None else self.storage._gather(rows, self._keys(key))
            )
        data = self._pipeline.read(self._assemble(content, form, Draw(rows), picked.shape, False)[0])
        return data if key is None else data[index]

    @torch.compiler.disable
    def __setitem__(self, index: Any, data: Any) -> None:
        """Replace rows that are stored. Their priorities stay."""
        if is_key(index):
            raise UsageError(f"{index!r} cannot be assigned to alone. Assign whole rows: buffer[:] = data.")
        if self.storage.ndim != 1 or isinstance(self.sampler, SliceSampler):
            raise UsageError("Rows that are kept in order of time (slices, ndim=2) cannot be assigned to.")
        with self._exclusive():
            rows = self.storage._select(index)
            batches = (
                self._batches(data)
                if rows.ndim
                else batches_of_item(self._pipeline.write(data), self.storage)
            )
            self.storage._assign(rows.reshape(-1), [self._admit(batch)[0] for batch in batches])

    @torch.compiler.disable
    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of the rows at `index`, as `extend` or `sample` gave it: one for each, or for all."""
        rows, priorities = rows_at(self.storage, index), to_numpy(priority)
        self.update_priority_flat(
            rows, np.full(len(rows), priorities.item()) if priorities.size == 1 else priorities
        )

    def append_transform(self, transform: Callable[[Any], Any], *, invert: bool = False) -> Self:
        """Apply `transform` after the others on reading. With `invert`, apply it on writing instead."""
        with self._paused():
            self._pipeline.append(transform, invert)
            if self._prefetcher is not None:
                read, last = self._pipeline.read, len(self._pipeline.steps) - 1
                self._prefetcher.replace(
                    [s._replace(data=read(s.data, last)) for s in self._prefetcher.ready()]
                )
        return self

    def _checked_size(self, size: int | None) -> int | None:
        if size is None and self._prefetcher is not None:
            raise UsageError("To prefetch, the buffer must know its batch_size.")
        return None if size is None else positive_count(size, "batch_size")

    def _discard(self, drawn: list[_Sample]) -> None:
        """Hand out none of the samples `drawn` ahead. A pass would now lack their rows, so it starts again."""
        if self._prefetcher is not None:
            self._prefetcher.replace([])
        if drawn and isinstance(self.sampler, SamplerWithoutReplacement):
            self.sampler._clear()

    def _keys(self, key: Key | None) -> list[Key] | None:
        """The columns that make up `key`; None for all, which a transform may need."""
        if key is None or self._pipeline.steps or self._collate or isinstance(self.storage, ListStorage):
            return None
        parts = key_parts(key)
        return [
            column for column in self.storage._columns if key_parts(column)[: len(parts)] == parts
        ] or None

    def _batches(self, data: Any) -> list[Batch]:
        if self._pipeline.steps:
            write = self._pipeline.write
            data = [write(item) for item in data] if is_sequence_of_items(data) else write(data)
        return batches_of_rows(data, self.storage)

    def _admit(self, batch: Batch) -> tuple[Batch, np.ndarray | None]:
        """What to store of `batch`, and the priorities that it brings."""
        return batch, None

    def _store(self, batches: list[Batch]) -> np.ndarray:
        admitted = [self._admit(batch) for batch in batches]
        if self._ranks_rows:
            places = [self._write_ranked(*each) for each in admitted if each[0].size]
            return np.concatenate([np.zeros(0, np.int64), *places])
        before = self._write([batch for batch, _ in admitted], [priorities for _, priorities in admitted])
        return self.storage._rows_from(before, sum(batch.size for batch in batches))

    @torch.compiler.disable
    def _next_of_pass(self) -> _Sample:
        return self._next_sample(None)

    def _next_sample(self, batch_size: int | None) -> _Sample:
        size = self._batch_size if batch_size is None else batch_size
        if size is None:
            raise UsageError("Give a batch_size, to the buffer or to sample.")
        if self._prefetcher is None or size != self._batch_size:
            return self._make_sample(size, self._exclusive())
        lock = self.storage._lock.held
        return self._prefetcher.take(
            lambda: self._make_sample(size, lock),
            lambda: None if self.sampler.ran_out else self._make_sample(size, lock),
        )

    def _make_sample(self, batch_size: int, lock: contextlib.AbstractContextManager[Any]) -> _Sample:
        with lock:
            draw = self._draw(batch_size)
            form = self._form_of(draw.rows)
            mixed = form is None and self._multi_step is None
            content = self.storage._items(draw.rows) if mixed else self._gather(draw.rows)
            ends_pass = self.sampler.ran_out
        data, extras = self._assemble(content, form, draw, draw.rows.shape, True)
        if self._pipeline.steps:
            in_order = not getattr(self.sampler, "shuffle", True) and self.storage._lanes == 1
            self._pipeline.keep_steps_apart(data, None if draw.slice_ends is None else extras, in_order)
            data = self._pipeline.read(data)
        return _Sample(data, draw.rows, extras, ends_pass)

    def _assemble(
        self, content: Any, form: tuple[Structure, torch.device] | None, draw: Draw, shape: Any, sampled: bool
    ) -> tuple[Any, Record]:
        """The data for the user, from a record or from a list of unlike items, and the sampler's extras."""
        extras: Record = {} if draw.weights is None else {"priority_weight": draw.weights}
        if form is None:
            if not shape:
                return content[0], extras
            content = (self._collate or objects.stack)(content)
        if draw.slice_ends is not None:
            stored = content if form is not None else tensors_in(content)
            extras |= slice_flags(stored, draw.slice_ends)
        content = self._labelled(content, form, draw.rows, extras, sampled)
        if form is None:
            return content, extras
        if len(shape) != 1:
            content = {key: array.reshape((*shape, *array.shape[1:])) for key, array in content.items()}
        data = join(content, form[0], shape, form[1])
        return self._collate(data) if self._collate and shape else data, extras

    def _form_of(self, rows: np.ndarray) -> tuple[Structure, torch.device] | None:
        """None where the rows are read as a list of items."""
        if self._collate and isinstance(self.storage, ListStorage) and self._multi_step is None:
            return None
        return self.storage._structure_of(rows)

    def _labelled(self, content: Any, form: Any, rows: np.ndarray, extras: Record, sampled: bool) -> Any:
        return content

    def _exclusive(self) -> contextlib.AbstractContextManager[Any]:
        if self._prefetcher is not None:
            self._prefetcher.settle()
        return self.storage._lock.held

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with self._prefetcher.paused() if self._prefetcher else contextlib.nullcontext(), self._exclusive():
            yield

    def _clear(self) -> None:
        super()._clear()
        self._discard([])

    def _state(self) -> dict[str, Any]:
        ready = [] if self._prefetcher is None else self._prefetcher.ready()
        prefetched = [objects.encode(tuple(sample)) for sample in ready]
        own = {"transforms": self._pipeline.state(), "prefetched": prefetched, "batch_size": self._batch_size}
        return super()._state() | own

    def _restore(self, state: dict[str, Any], allow_pickle: bool) -> None:
        ready = [_Sample(*objects.decode(node, allow_pickle)) for node in state["prefetched"]]
        with self._pipeline.restored(state["transforms"], allow_pickle):
            super()._restore(state, allow_pickle)
        if self._prefetcher is not None and state.get("batch_size", self._batch_size) == self._batch_size:
            self._prefetcher.replace(ready)
        else:
            self._discard(ready)
