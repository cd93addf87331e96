"""Samplers that give every row the same chance."""

from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.data.arrays import grown, to_numpy
from canter.data.samplers.base import Draw, Sampler
from canter.data.storages.base import Storage
from canter.data.stream import Stream


class RandomSampler(Sampler):
    """Draws rows uniformly, with replacement."""

    def _attach(self, storage: Storage) -> None:
        self._attached = False  # It has no state, so buffers may share it.
        super()._attach(storage)

    def _draw(self, storage: Storage, count: int, stream: Stream) -> Draw:
        return Draw(_scale(stream.uniform(count), len(storage)))


class SamplerWithoutReplacement(Sampler):
    """Draws every row once in each pass. A new pass starts when one ends or the number of rows changes.

    Args:
        drop_last: leave out a pass's last batch if it is short.
        shuffle: without it, rows come in order.
    """

    _moved: np.ndarray  # Place i of the order holds row i + _moved[i], so that zeros are the identity.
    _size: int
    _drawn: int

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._clear()

    def _draw(self, storage: Storage, count: int, stream: Stream) -> Draw:
        size = len(storage)
        if self.drop_last and count > size:
            raise UsageError(
                f"With drop_last, a batch of {count} cannot come from {size} rows. Write more or sample fewer."
            )
        if size < self._size:  # Another buffer has emptied the storage.
            self._clear()
        if self.ran_out or size != self._size or (self.drop_last and self._drawn + count > size):
            self._size, self._drawn = size, 0
        taken = min(count, size - self._drawn)
        if self.shuffle:
            self._moved = grown(self._moved, size, storage._capacity)
            rows = _shuffle_next(self._moved, self._drawn, size, stream.uniform(taken))
        else:
            rows = np.arange(self._drawn, self._drawn + taken)
        self._drawn += taken
        self.ran_out = size - self._drawn < (count if self.drop_last else 1)
        return Draw(rows)

    def _clear(self) -> None:
        self._moved = np.zeros(0, np.int64)
        self._size, self._drawn, self.ran_out = 0, 0, False

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "shuffle": self.shuffle}

    def _state(self, storage: Storage) -> dict[str, Any]:
        moved = self._moved[: self._size].copy()  # A sample that is drawn inside a snapshot shuffles on.
        return {"moved": moved, "size": self._size, "drawn": self._drawn, "ran_out": self.ran_out}

    def _restore(self, storage: Storage, state: dict[str, Any]) -> None:
        self._moved = to_numpy(state["moved"]).copy()
        self._size, self._drawn, self.ran_out = state["size"], state["drawn"], state["ran_out"]


@kernel
def _scale(uniform: np.ndarray, size: int) -> np.ndarray:
    rows = np.empty(len(uniform), np.int64)
    for i in range(len(rows)):
        rows[i] = int(uniform[i] * size)
    return rows


@kernel
def _shuffle_next(moved: np.ndarray, drawn: int, size: int, uniform: np.ndarray) -> np.ndarray:
    """The next steps of a Fisher-Yates shuffle, so that no batch pays for a whole permutation."""
    rows = np.empty(len(uniform), np.int64)
    for i in range(len(rows)):
        here = drawn + i
        there = here + int(uniform[i] * (size - here))
        rows[i] = there + moved[there]
        moved[there] = here + moved[here] - there
        moved[here] = rows[i] - here
    return rows
