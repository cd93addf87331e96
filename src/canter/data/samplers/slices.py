"""Samplers of consecutive steps of one episode."""

from typing import Any

import numpy as np

from canter.core.arrays import like
from canter.core.errors import UsageError
from canter.core.record import Array, Key, Record, as_key
from canter.data.arrays import positive_count
from canter.data.batch import Batch
from canter.data.samplers import episodes
from canter.data.samplers.base import Draw, Sampler
from canter.data.samplers.episodes import DONE, Episodes, ring_of
from canter.data.samplers.prioritized import PrioritizedSampler
from canter.data.samplers.tree import SumTree
from canter.data.storages.base import Storage
from canter.data.stream import Stream

_TRUNCATED, _TERMINATED = ("next", "truncated"), ("next", "terminated")
_KEPT_LENGTHS = 4  # With `num_slices`, each batch size means another length, and another tree to keep up.


class SliceSampler(Sampler):
    """Draws an episode uniformly, then a slice of it uniformly. A batch is its slices, one after another.

    Args:
        num_slices: the slices in a batch. Give this or `slice_len`; the batch size fixes the other.
        slice_len: the steps in a slice.
        end_key: an episode ends where this is true; by default ("next", "done").
        traj_key: an episode ends where this changes; by default ("collector", "traj_ids") or "episode",
            whichever the data has. If it is given, `end_key` has no default.
        strict_length: leave out episodes that are shorter than a slice. Otherwise they come whole, and the
            batch is shorter.
    """

    _follows_writes = True
    _trees: dict[int, SumTree]  # For each least length of a slice, the chance of each row to be drawn.

    def __init__(
        self,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Key | None = None,
        traj_key: Key | None = None,
        strict_length: bool = True,
    ) -> None:
        if (num_slices is None) == (slice_len is None):
            raise TypeError("Give either num_slices or slice_len: the batch size fixes the other.")
        self.num_slices = None if num_slices is None else positive_count(num_slices, "num_slices")
        self.slice_len = None if slice_len is None else positive_count(slice_len, "slice_len")
        self.strict_length = strict_length
        self._episodes = Episodes(*(None if key is None else as_key(key) for key in (traj_key, end_key)))
        self._reset_trees()

    def _draw(self, storage: Storage, count: int, stream: Stream) -> Draw:
        given = self.slice_len or self.num_slices or 1
        if count % given:
            name = "slice_len" if self.slice_len else "num_slices"
            raise UsageError(f"The batch size, {count}, must be a multiple of {name}, {given}.")
        length = self.slice_len or count // given
        tree = self._tree_for(storage, length if self.strict_length else 1)
        if not tree.total:
            raise UsageError(
                f"No episode in the buffer has a slice of {length} steps to draw. Write more, ask for shorter "
                "slices, or pass strict_length=False."
            )
        return self._slices(storage, tree.find(stream.uniform(count // length)), length, stream)

    def _prepare(self, batch: Batch, priorities: np.ndarray | None) -> Any:
        return self._episodes.read_marks(batch.record, batch.size)

    def _commit(self, storage: Storage, count: int, prepared: Any) -> None:
        self._episodes.extend(storage, *prepared)
        for length, tree in self._trees.items():
            tree.reserve(len(storage), storage._capacity)
            # A write changes the rows within a slice's length of the newest, and of the oldest.
            reach = min(length * storage._lanes, len(storage))
            rows = storage._newest_rows(count + reach)
            if storage._written > storage._capacity:
                rows = np.concatenate([rows, storage._rows_from(storage._oldest, reach)])
            tree.set(rows, self._slice_masses(storage, rows, length))

    def _clear(self) -> None:
        self._episodes.clear()
        self._reset_trees()

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "traj_key": self._episodes.traj_key, "end_key": self._episodes.end_key}

    def _state(self, storage: Storage) -> dict[str, Any]:
        return self._episodes.state(storage)

    def _restore(self, storage: Storage, state: dict[str, Any]) -> None:
        self._episodes.restore(state)
        self._trees = {length: self._new_tree(storage, length) for length in self._trees}

    def _slice_masses(self, storage: Storage, rows: np.ndarray, length: int) -> np.ndarray:
        """The chance of each of `rows` to be drawn for a slice of at least `length`."""
        return episodes.episode_masses(self._episodes.ages, rows, length, ring_of(storage))

    def _slices(self, storage: Storage, drawn: np.ndarray, length: int, stream: Stream) -> Draw:
        ages, ring = self._episodes.ages, ring_of(storage)
        starts = episodes.starts_within(ages, drawn, stream.uniform(len(drawn)), length, ring)
        rows, ends = episodes.slice_rows(ages, starts, length, ring)
        return Draw(rows, None, ends)

    def _reset_trees(self) -> None:
        length = self.slice_len if self.strict_length else 1
        self._trees = {} if length is None else {length: SumTree()}

    def _tree_for(self, storage: Storage, length: int) -> SumTree:
        if length not in self._trees:
            if len(self._trees) == _KEPT_LENGTHS:
                del self._trees[next(iter(self._trees))]
            self._trees[length] = self._new_tree(storage, length)
        return self._trees[length]

    def _new_tree(self, storage: Storage, length: int) -> SumTree:
        return SumTree(self._slice_masses(storage, np.arange(len(storage)), length))


class PrioritizedSliceSampler(SliceSampler, PrioritizedSampler):
    """Draws each slice by the priority of its first row, and gives all its rows that row's weight.

    It takes the arguments of `PrioritizedSampler`, and the keywords of `SliceSampler`. Without
    `strict_length`, a slice may start anywhere and stops at its episode's end.
    """

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Key | None = None,
        traj_key: Key | None = None,
        strict_length: bool = True,
    ) -> None:
        PrioritizedSampler.__init__(self, max_capacity, alpha, beta, eps)
        super().__init__(
            num_slices=num_slices,
            slice_len=slice_len,
            end_key=end_key,
            traj_key=traj_key,
            strict_length=strict_length,
        )

    def _prepare(self, batch: Batch, priorities: np.ndarray | None) -> Any:
        return PrioritizedSampler._prepare(self, batch, priorities), super()._prepare(batch, priorities)

    def _commit(self, storage: Storage, count: int, prepared: Any) -> None:
        PrioritizedSampler._commit(self, storage, count, prepared[0])
        super()._commit(storage, count, prepared[1])

    def _update_priority(self, storage: Storage, rows: np.ndarray, priorities: np.ndarray) -> None:
        super()._update_priority(storage, rows, priorities)
        for length, tree in self._trees.items():
            tree.set(rows, self._slice_masses(storage, rows, length))

    def _clear(self) -> None:
        PrioritizedSampler._clear(self)
        super()._clear()

    def _state(self, storage: Storage) -> dict[str, Any]:
        return PrioritizedSampler._state(self, storage) | super()._state(storage)

    def _restore(self, storage: Storage, state: dict[str, Any]) -> None:
        PrioritizedSampler._restore(self, storage, state)
        super()._restore(storage, state)

    def _slice_masses(self, storage: Storage, rows: np.ndarray, length: int) -> np.ndarray:
        return episodes.start_masses(self._episodes.ages, self._tree.masses, rows, length, ring_of(storage))

    def _slices(self, storage: Storage, drawn: np.ndarray, length: int, stream: Stream) -> Draw:
        rows, ends = episodes.slice_rows(self._episodes.ages, drawn, length, ring_of(storage))
        return Draw(rows, self._weights(drawn)[ends.cumsum() - ends], ends)


def slice_flags(stored: Record, ends: np.ndarray) -> Record:
    """Flags that cut a batch of slices apart: each ends truncated, and starts with `is_init` if that is stored."""
    last = ends[:, None]
    truncated, done = _raised(stored.get(_TRUNCATED), last), _raised(stored.get(DONE), last)
    terminated = stored.get(_TERMINATED)
    if terminated is None:  # Data with `done` alone means termination by it.
        terminated = stored[DONE] if DONE in stored else np.zeros_like(last)
        if DONE in stored and _TRUNCATED in stored:
            terminated = (terminated != 0) & (stored[_TRUNCATED] == 0)
    flags: Record = {_TRUNCATED: truncated, DONE: done, _TERMINATED: terminated}
    if "is_init" in stored:
        flags["is_init"] = _raised(stored["is_init"], np.concatenate([last[-1:], last[:-1]]))
    return flags


def _raised(flags: Array | None, where: np.ndarray) -> Array:
    if flags is None:
        return where.copy()
    where = like(where if flags.ndim == 2 else where.reshape(-1, *[1] * (flags.ndim - 1)), flags)
    return flags + (where > flags)  # An `or` that keeps the stored dtype.
