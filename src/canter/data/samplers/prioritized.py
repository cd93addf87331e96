"""Prioritized experience replay (Schaul et al., 2016)."""

import math
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.data.arrays import positive_count, to_numpy
from canter.data.batch import Batch
from canter.data.samplers.base import Draw, Sampler
from canter.data.samplers.tree import SumTree
from canter.data.storages.base import Storage
from canter.data.stream import Stream

_LARGEST_MASS = 1e290  # Any number of these still has a finite sum.


class PrioritizedSampler(Sampler):
    """Draws rows by their priority, and gives each an importance weight (Schaul et al., 2016).

    A row that is written without a priority gets the largest seen so far, and at least 1.

    Args:
        max_capacity: at least the storage's `max_size`.
        alpha: row i is drawn with probability P(i) ∝ (priority + eps)^alpha.
        beta: its weight is (P(i) / min P)^-beta. It may be assigned to at any time.
        eps: keeps a row of priority 0 in play.
    """

    _follows_writes = True

    def __init__(self, max_capacity: int, alpha: float, beta: float, eps: float = 1e-8) -> None:
        self._max_capacity = positive_count(max_capacity, "max_capacity")
        self._alpha, self._eps = _non_negative(alpha, "alpha"), _non_negative(eps, "eps")
        self.beta = beta
        self._tree, self._max_priority = SumTree(), 1.0

    @property
    def alpha(self) -> float:
        return self._alpha

    @property
    def eps(self) -> float:
        return self._eps

    @property
    def beta(self) -> float:
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = _non_negative(value, "beta")

    def _attach(self, storage: Storage) -> None:
        if storage.max_size > self._max_capacity:
            raise UsageError(
                f"max_capacity is {self._max_capacity}, but the storage holds up to {storage.max_size} rows. "
                "Make the two equal."
            )
        super()._attach(storage)

    def _draw(self, storage: Storage, count: int, stream: Stream) -> Draw:
        if not self._tree.total:
            raise UsageError("Every priority is zero, so no row can be drawn. Use an eps above zero.")
        rows = self._tree.find(stream.uniform(count))
        return Draw(rows, self._weights(rows))

    def _prepare(self, batch: Batch, priorities: np.ndarray | None) -> Any:
        return None if priorities is None else self._masses(priorities, None)

    def _commit(self, storage: Storage, count: int, prepared: Any) -> None:
        rows = storage._newest_rows(count)
        if prepared is None:
            masses = np.full(len(rows), (self._max_priority + self._eps) ** self._alpha)
        else:
            masses, self._max_priority = prepared[0][-len(rows) :], max(self._max_priority, prepared[1])
        self._tree.reserve(len(storage), storage._capacity)
        self._tree.set(rows, masses)

    def _update_priority(self, storage: Storage, rows: np.ndarray, priorities: np.ndarray) -> None:
        if (place := _first_outside(rows, len(storage))) >= 0:
            raise IndexError(f"Index {rows[place]} is out of range: the buffer holds {len(storage)} rows.")
        masses, largest = self._masses(priorities, rows)
        self._max_priority = max(self._max_priority, largest)
        self._tree.set(rows, masses)

    def _clear(self) -> None:
        self._tree, self._max_priority = SumTree(), 1.0

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "alpha": self._alpha, "eps": self._eps}

    def _state(self, storage: Storage) -> dict[str, Any]:
        return {
            "masses": self._tree.masses[: len(storage)],
            "max_priority": self._max_priority,
            "beta": self._beta,
        }

    def _restore(self, storage: Storage, state: dict[str, Any]) -> None:
        self._tree = SumTree(to_numpy(state["masses"]))
        self._max_priority, self.beta = state["max_priority"], state["beta"]

    def _weights(self, rows: np.ndarray) -> np.ndarray:
        return _importance(self._tree.masses, rows, self._tree.smallest, self._beta)

    def _masses(self, priorities: np.ndarray, rows: np.ndarray | None) -> tuple[np.ndarray, float]:
        """The checked masses of `priorities`, and the largest priority."""
        masses, largest, wrong = _to_masses(priorities, self._alpha, self._eps)
        if wrong >= 0:
            where = f"row {wrong} of the batch" if rows is None else f"index {rows[wrong]}"
            raise UsageError(
                f"The priority of {where} is {priorities[wrong]}, but priorities must be finite and not "
                "negative. Pass absolute errors; the buffer is unchanged."
            )
        return masses, largest


def _non_negative(value: float, name: str) -> float:
    if not 0 <= value < math.inf:
        raise UsageError(f"{name} must be finite and not negative, not {value!r}.")
    return float(value)


@kernel
def _to_masses(priorities: np.ndarray, alpha: float, eps: float) -> tuple[np.ndarray, float, int]:
    masses, largest = np.empty(len(priorities)), 0.0
    for i in range(len(priorities)):
        priority = float(priorities[i])
        masses[i] = (priority + eps) ** alpha
        if not (0 <= priority < np.inf and masses[i] <= _LARGEST_MASS):
            return masses, largest, i
        largest = max(largest, priority)
    return masses, largest, -1


@kernel
def _importance(masses: np.ndarray, rows: np.ndarray, smallest: float, beta: float) -> np.ndarray:
    weights = np.empty(len(rows), np.float32)
    for i in range(len(rows)):
        weights[i] = (smallest / masses[rows[i]]) ** beta
    return weights


@kernel
def _first_outside(rows: np.ndarray, size: int) -> int:
    for i in range(len(rows)):
        if not 0 <= rows[i] < size:
            return i
    return -1
