"""Storing each observation, and each frame of a stack, once.

A row holds only the numbers of its frames, for the observation and for the one that followed. A frame is
shared only after its bytes were compared, so whatever is written comes back exactly: no flag is trusted.
"""

from typing import Any

import numpy as np

from canter.core.jit import kernel
from canter.core.record import Array
from canter.data.arrays import Column, grown, row_bytes, to_numpy

_ZEROS = 0  # The frame that pads stacks, which is never freed.
_USED, _FREE = 0, 1


class FramePool:
    """Frames with a count of their users: in the storage's `main` block, and in a growing one when that is full."""

    def __init__(self, column: Column, depth: int, main: np.ndarray) -> None:
        self._column, self._depth, self._main = column, depth, main
        self._extra = np.empty((0, main.shape[1]), np.uint8)
        self._users = np.zeros(len(main), np.int32)
        self._free = np.zeros(len(main), np.int32)
        self._counts = np.zeros(2, np.int64)  # Frames ever handed out, and how many of those are free again.
        self.clear()

    def __len__(self) -> int:
        return int(self._counts[_USED] - self._counts[_FREE])

    def clear(self) -> None:
        self._main[_ZEROS], self._users[_ZEROS] = 0, 1
        self._counts[:] = 1, 0

    def frames_of(self, stacks: Array) -> np.ndarray:
        return row_bytes(stacks).reshape(len(stacks), self._depth, -1)

    def reserve(self, rows: int) -> None:
        """Make room for `rows` that share nothing. Pages that stay untouched cost no memory."""
        self._grow(len(self) + 2 * self._depth * rows)

    def put(self, ids: Any, frames: Any, start: int, lanes: int, held: int) -> None:
        """Store a pair of [rows, depth, bytes] `frames`, and their numbers in the pair of columns `ids`."""
        pool = self._main, self._extra, self._users, self._free, self._counts
        _store(*pool, *ids, *frames, start, lanes, held)

    def fetch(self, ids: np.ndarray) -> Array:
        return self._column.view(_fetch(self._main, self._extra, ids.reshape(-1)), len(ids))

    def state(self) -> list[np.ndarray]:
        used = self._counts[_USED]
        return [self._main[:used], self._extra[: max(used - len(self._main), 0)]]

    def restore(self, state: list[Any], ids: list[np.ndarray]) -> None:
        used = sum(map(len, state))
        self.clear()
        self._grow(used)
        done = 0
        for block in map(to_numpy, state):  # Saved in two parts, which need not divide where ours do.
            into_main = self._main[done : done + len(block)]
            into_main[:] = block[: len(into_main)]
            start = max(done - len(self._main), 0)
            self._extra[start : start + len(block) - len(into_main)] = block[len(into_main) :]
            done += len(block)
        self._users[:used] = sum(np.bincount(column.reshape(-1), minlength=used) for column in ids)
        self._users[_ZEROS] += 1
        free = np.flatnonzero(self._users[:used] == 0)
        self._free[: len(free)] = free
        self._counts[:] = used, len(free)

    def _grow(self, size: int) -> None:
        if size <= len(self._users):
            return
        extra = np.empty(((size - len(self._main)) * 5 // 4, self._main.shape[1]), np.uint8)
        kept = self.state()[1]
        extra[: len(kept)] = kept
        size = len(self._main) + len(extra)
        self._extra, self._users, self._free = (
            extra,
            grown(self._users, size, size),
            grown(self._free, size, size),
        )


@kernel
def _frame(main: np.ndarray, extra: np.ndarray, number: int) -> np.ndarray:
    return main[number] if number < len(main) else extra[number - len(main)]


@kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):  # Many times faster than numba's slice assignment.
        target[i] = source[i]


@kernel
def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    difference = np.uint8(0)
    for i in range(len(first)):  # No early exit, so that it vectorises.
        difference = np.uint8(difference | (first[i] ^ second[i]))
    return bool(difference == 0)


@kernel
def _store(
    main: np.ndarray,
    extra: np.ndarray,
    users: np.ndarray,
    free: np.ndarray,
    counts: np.ndarray,
    ids: np.ndarray,
    next_ids: np.ndarray,
    frames: np.ndarray,
    next_frames: np.ndarray,
    start: int,
    lanes: int,
    held: int,
) -> None:
    depth = ids.shape[1]
    chosen = np.empty(2 * depth, np.int64)
    for i in range(len(frames)):
        row = start + i
        before = row - lanes if row >= lanes else row - lanes + len(ids)
        for k in range(2 * depth):
            # An observation should be the last row's next one, and its next one the same stack moved on by one.
            if k < depth:
                frame = frames[i, k]
                expected = np.int64(next_ids[before, k]) if before < max(held, row) else _ZEROS
            else:
                frame = next_frames[i, k - depth]
                expected = chosen[min(k - depth + 1, depth - 1)]
            number: Any = -1
            for candidate in (expected, chosen[k - 1] if k else _ZEROS, np.int64(_ZEROS)):
                if number < 0 and _equal(frame, _frame(main, extra, candidate)):
                    number = candidate
            if number < 0:
                if counts[_FREE]:
                    counts[_FREE] -= 1
                    number = free[counts[_FREE]]
                else:
                    number = counts[_USED]
                    counts[_USED] += 1
                users[number] = 0
                _copy(frame, _frame(main, extra, number))
            users[number] += 1
            chosen[k] = number
        for k in range(2 * depth):
            column = ids if k < depth else next_ids
            if row < held:
                old = column[row, k % depth]
                users[old] -= 1
                if users[old] == 0:
                    free[counts[_FREE]] = old
                    counts[_FREE] += 1
            column[row, k % depth] = chosen[k]


@kernel
def _fetch(main: np.ndarray, extra: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    frames = np.empty((len(numbers), main.shape[1]), np.uint8)
    for i in range(len(numbers)):
        _copy(_frame(main, extra, numbers[i]), frames[i])
    return frames
