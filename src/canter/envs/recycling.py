"""Reuses the memory of large rollouts, since the system takes as long to clear new pages as we to fill them."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.record import Array, Key
from canter.envs.rollout import new_array

# Smaller arrays are reused by malloc, and larger ones are too much to hold on to.
_SIZES = range(2**20, 2**26)


class Recycler:
    """An `Allocate` that gives a key's memory out again once every view of it has been dropped."""

    def __init__(self) -> None:
        self._loans: dict[Key, list[tuple[np.ndarray, weakref.ref[_Loan]]]] = {}

    def __call__(self, key: Key, shape: Sequence[int], example: Array) -> Array:
        if not isinstance(example, np.ndarray) or math.prod(shape) * example.itemsize not in _SIZES:
            return new_array(key, shape, example)
        loans = self._loans.get(key, [])
        free = (memory for memory, loan in loans if loan() is None)
        memory = next((each for each in free if each.shape == shape and each.dtype == example.dtype), None)
        loan = _Loan(new_array(key, shape, example) if memory is None else memory)
        # Two are enough for a loop that holds one batch while it asks for the next.
        others = [entry for entry in loans if entry[0] is not memory]
        self._loans[key] = [*others[-1:], (loan.memory, weakref.ref(loan))]
        return np.asarray(loan)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()


class _Loan:
    """The base of all views of `memory` that were handed out, and so alive as long as any of them."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory, self.__array_interface__ = memory, memory.__array_interface__
