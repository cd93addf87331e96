"""Where episodes start and end in a ring, kept up to date by each write.

Each row has an age: the number of steps of its episode that were written before it. An age never changes,
so overwriting needs no repair, and whether a slice fits is one look-up. In the kernels, `ring` is
(oldest row, rows held, capacity, lanes), and a place counts rows from the oldest.
"""

from typing import Any, TypeAlias

import numpy as np

from canter.core.errors import UsageError, suggest
from canter.core.jit import kernel
from canter.core.record import Key, Record
from canter.data.arrays import grown, to_numpy
from canter.data.storages.base import Storage

Ring: TypeAlias = tuple[int, int, int, int]

TRAJ_IDS = ("collector", "traj_ids")
DONE = ("next", "done")


def ring_of(storage: Storage) -> Ring:
    return storage._oldest, len(storage), storage._capacity, storage._lanes


class Episodes:
    """An episode ends after a row whose `end_key` is true, and before one whose `traj_key` differs."""

    def __init__(self, traj_key: Key | None, end_key: Key | None) -> None:
        self.traj_key, self.end_key = traj_key, end_key
        self.clear()

    def clear(self) -> None:
        self.ages = np.zeros(0, np.int64)
        self._open = np.zeros((0, 2), np.int64)  # For each lane: its next row's age, and its last id.

    def read_marks(self, record: Record, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The ends and the trajectory ids of a batch; zeros for the one that it does not have."""
        traj_key, end_key = self.traj_key, self.end_key
        if traj_key is None:
            traj_key = TRAJ_IDS if TRAJ_IDS in record else "episode" if "episode" in record else None
            if end_key is None and (DONE in record or traj_key is None):
                end_key = DONE
        ends = np.zeros(count, bool) if end_key is None else _one_a_row(record, end_key, count)
        ids = np.zeros(count, np.int64) if traj_key is None else _one_a_row(record, traj_key, count)
        if ids.dtype.kind == "f":
            ids = ids.astype(np.float64).view(np.int64)
        return np.ascontiguousarray(ends, bool), np.ascontiguousarray(ids, np.int64)

    def extend(self, storage: Storage, ends: np.ndarray, ids: np.ndarray) -> None:
        """Give their ages to the rows that were just written."""
        if len(self._open) != storage._lanes:
            self._open = np.zeros((storage._lanes, 2), np.int64)
        self.ages = grown(self.ages, len(storage), storage._capacity)
        start = (storage._written - len(ends)) % storage._capacity
        _write_ages(self.ages, self._open, start, storage._capacity, ends, ids)

    def state(self, storage: Storage) -> dict[str, Any]:
        return {"ages": self.ages[: len(storage)], "open": self._open}

    def restore(self, state: dict[str, Any]) -> None:
        self.ages, self._open = to_numpy(state["ages"]).copy(), to_numpy(state["open"]).copy()


def _one_a_row(record: Record, key: Key, count: int) -> np.ndarray:
    if key not in record:
        raise UsageError(
            f"Slices need {key!r} to tell episodes apart, but the data has no such tensor."
            f"{suggest(str(key), map(str, record))} Name another as the sampler's traj_key or end_key."
        )
    values = to_numpy(record[key])
    if values.size != count:
        raise UsageError(
            f"Slices need one value of {key!r} a row, but its rows have shape {list(values.shape[1:])}. "
            "To write [envs, time] batches, give the storage ndim=2."
        )
    return values.reshape(count)


@kernel
def _write_ages(
    ages: np.ndarray, open_: np.ndarray, row: int, capacity: int, ends: np.ndarray, ids: np.ndarray
) -> None:
    lane = 0
    for i in range(len(ends)):
        age = open_[lane, 0] if ids[i] == open_[lane, 1] else 0
        ages[row] = age
        open_[lane, 0], open_[lane, 1] = 0 if ends[i] else age + 1, ids[i]
        row = row + 1 if row + 1 < capacity else 0
        lane = lane + 1 if lane + 1 < len(open_) else 0


@kernel
def _place(row: int, ring: Ring) -> int:
    return row - ring[0] if row >= ring[0] else row - ring[0] + ring[2]


@kernel
def _later(row: int, steps: int, ring: Ring) -> int:
    """The row of the same lane that is `steps` later, or earlier if they are negative."""
    row += steps * ring[3]
    return row + ring[2] if row < 0 else row - ring[2] if row >= ring[2] else row


@kernel
def _goes_on(ages: np.ndarray, row: int, steps: int, ring: Ring) -> bool:
    """Whether the episode of `row` has `steps` more in the ring."""
    return _place(row, ring) + steps * ring[3] < ring[1] and ages[_later(row, steps, ring)] >= steps


@kernel
def _held_steps(ages: np.ndarray, row: int, ring: Ring) -> int:
    """The steps of its episode, up to and with `row`, that have not been overwritten."""
    return min(ages[row], _place(row, ring) // ring[3]) + 1


@kernel
def episode_masses(ages: np.ndarray, rows: np.ndarray, length: int, ring: Ring) -> np.ndarray:
    """1 for each of `rows` that is the last of an episode with `length` steps in the ring, else 0."""
    masses = np.zeros(len(rows))
    for i, row in enumerate(rows):
        if not _goes_on(ages, row, 1, ring) and _held_steps(ages, row, ring) >= length:
            masses[i] = 1
    return masses


@kernel
def start_masses(
    ages: np.ndarray, masses: np.ndarray, rows: np.ndarray, length: int, ring: Ring
) -> np.ndarray:
    """The mass of each of `rows` where a slice of `length` can start, else 0."""
    result = np.zeros(len(rows))
    for i, row in enumerate(rows):
        if _goes_on(ages, row, length - 1, ring):
            result[i] = masses[row]
    return result


@kernel
def starts_within(
    ages: np.ndarray, lasts: np.ndarray, uniform: np.ndarray, length: int, ring: Ring
) -> np.ndarray:
    """A uniform start for a slice of `length` in each episode that ends at `lasts`; its first row if none fits."""
    starts = np.empty(len(lasts), np.int64)
    for i, last in enumerate(lasts):
        steps = _held_steps(ages, last, ring)
        starts[i] = _later(last, int(uniform[i] * max(steps - length + 1, 1)) - steps + 1, ring)
    return starts


@kernel
def slice_rows(
    ages: np.ndarray, starts: np.ndarray, length: int, ring: Ring
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the slices from `starts`, each cut at its episode's end, and a flag on each slice's last."""
    rows, ends, count = np.empty(len(starts) * length, np.int64), np.zeros(len(starts) * length, np.bool_), 0
    for start in starts:
        whole = _goes_on(ages, start, length - 1, ring)
        for step in range(length):
            if not (whole or _goes_on(ages, start, step, ring)):
                break
            rows[count] = _later(start, step, ring)
            count += 1
        ends[count - 1] = True
    return rows[:count], ends[:count]
