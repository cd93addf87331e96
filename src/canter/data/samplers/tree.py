"""A sum tree and a min tree over the same leaves, for drawing rows in proportion to a mass.

A node has eight children, which fill one cache line, so ten million rows are eight levels deep. A node is
always summed afresh from its children and never adjusted by a difference: it cannot drift, and the whole
tree is a function of its leaves.
"""

import numpy as np

from canter.core.jit import kernel

_BITS = 3
_WIDTH = 1 << _BITS


class SumTree:
    def __init__(self, masses: np.ndarray | None = None) -> None:
        masses = np.zeros(0) if masses is None else masses
        self._build(masses, len(masses))

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return SumTree, (self.masses,)

    @property
    def total(self) -> float:
        return self._sums[-_WIDTH]

    @property
    def smallest(self) -> float:
        """The least mass above zero."""
        return self._least[-_WIDTH]

    def reserve(self, size: int, limit: int) -> None:
        """Make sure of `size` leaves. Their number doubles, up to `limit`."""
        if size > len(self.masses):
            self._build(self.masses, min(max(size, 2 * len(self.masses)), limit))

    def set(self, rows: np.ndarray, masses: np.ndarray) -> None:
        """Of two masses for one row, the later counts."""
        _set(self._sums, self._least, self._starts, rows, masses)

    def find(self, uniform: np.ndarray) -> np.ndarray:
        """The rows at these fractions of the total, which must be positive. None of them has zero mass."""
        return _find(self._sums, self._starts, uniform)

    def _build(self, masses: np.ndarray, leaves: int) -> None:
        sizes = [max(leaves, 2)]
        while sizes[-1] > 1:
            sizes.append(-(-sizes[-1] // _WIDTH))
        self._starts = np.cumsum([0, *(-(-size // _WIDTH) * _WIDTH for size in sizes)])
        self._sums = _aligned(self._starts[-1], 0.0)
        self._least = _aligned(self._starts[-1] - self._starts[1], np.inf)  # For the levels above the leaves.
        self.masses = self._sums[:leaves]
        self.set(np.arange(len(masses)), np.array(masses, np.float64))


def _aligned(size: int, value: float) -> np.ndarray:
    array = np.full(size + _WIDTH, value)
    return array[-array.ctypes.data // array.itemsize % _WIDTH :][:size]


@kernel
def _set(
    sums: np.ndarray, least: np.ndarray, starts: np.ndarray, rows: np.ndarray, masses: np.ndarray
) -> None:
    for i in range(len(rows)):
        sums[rows[i]] = masses[i]
    leaves = starts[1]
    for level in range(1, len(starts) - 1):
        below, here = starts[level - 1], starts[level]
        nodes = (here - below) >> _BITS
        whole_level = nodes <= len(rows)
        previous = -1
        for i in range(nodes if whole_level else len(rows)):
            node = i if whole_level else rows[i] >> (_BITS * level)
            if node == previous:
                continue
            previous = node
            # Unsigned, which spares each access numba's test for a negative index.
            first = np.uint64(below + (node << _BITS))
            total, smallest = 0.0, np.inf
            for k in range(_WIDTH):
                total += sums[first + np.uint64(k)]
            if level == 1:
                for k in range(_WIDTH):
                    mass = sums[first + np.uint64(k)]
                    mass = mass if mass > 0 else np.inf
                    smallest = mass if mass < smallest else smallest
            else:
                for k in range(_WIDTH):
                    mass = least[first - np.uint64(leaves) + np.uint64(k)]
                    smallest = mass if mass < smallest else smallest
            sums[here + node], least[here + node - leaves] = total, smallest


@kernel
def _find(sums: np.ndarray, starts: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    nodes = np.zeros(len(uniform), np.int64)
    targets = uniform * sums[starts[-2]]
    firsts = np.empty(len(uniform))
    before = np.zeros(_WIDTH)
    for level in range(len(starts) - 3, -1, -1):
        start = starts[level]
        for i in range(len(nodes)):  # A loop of its own, so that the cache misses of all draws overlap.
            firsts[i] = sums[np.uint64(start + (nodes[i] << _BITS))]
        for i in range(len(nodes)):
            first = np.uint64(start + (nodes[i] << _BITS))
            running, target, child = firsts[i], targets[i], 0
            for k in range(1, _WIDTH):
                before[k] = running
                child += running <= target
                running += sums[first + np.uint64(k)]
            while child and sums[first + np.uint64(child)] == 0:  # Rounding led past the last mass.
                child -= 1
            nodes[i], targets[i] = (nodes[i] << _BITS) + child, target - before[child]
    return nodes
