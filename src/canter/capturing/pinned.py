"""Captured functions on NumPy arrays, for loops in which a call of some tens of microseconds would be too slow."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from canter.capturing.captured import Captured, modes
from canter.capturing.recording.state import Slot
from canter.capturing.running.plan import Plan
from canter.core.arrays import to_host, torch_dtype

Arrays = dict[Any, np.ndarray]
_MOST_LAYOUTS = 64
_form = operator.attrgetter("shape", "dtype")


class Pinned(Captured):
    """`function(tensors, *constants)` on `inputs`, which stay where they are and which the caller refills.

    So a call has no arguments to take apart. The function gives a dict of tensors, and a call gives that as arrays
    which the next call may overwrite.
    """

    def __init__(self, function: Any, example: Mapping[Any, Any], constants: Any, is_quiet: bool) -> None:
        tensors = {
            key: torch.zeros(array.shape, dtype=torch_dtype(array.dtype), device="cpu")
            for key, array in example.items()
        }

        # It gets copies, since it may keep one. Those that it never reads are not made on a replay.
        def on_inputs() -> dict[Any, torch.Tensor]:
            results = function({key: each.clone() for key, each in tensors.items()}, *constants)
            return {key: each.contiguous() for key, each in results.items()}

        super().__init__(on_inputs)
        self.__qualname__, self._is_quiet = getattr(function, "__qualname__", "a function"), is_quiet
        self.inputs: Arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
        self.results: Arrays = {}
        self.plan: Plan | None = None  # The one that `results` lie in.
        self._modes: Any = None
        self._values: list[Any] = []

    def __call__(self) -> Arrays:
        if plan := self.ready():
            plan.replay()
            return self.results
        self._served = self.plan = None
        results = super().__call__()
        if self._served and (borrowed := self._served.borrowed()) is not None:
            self.plan, self.results = self._served, {key: to_host(each) for key, each in borrowed.items()}
            self._modes, self._values = modes(), list(map(Slot.get, self._inputs))
        return {key: to_host(each) for key, each in results.items()}

    def ready(self, calls: int = 1) -> Plan | None:
        """The `plan`, if replaying it is all that so many next calls need. They then count as made."""
        plan = self.plan
        if not plan or (plan.needs_audits and self._calls + calls >= self._next_audit):
            return None
        if self._inputs and not all(map(operator.is_, map(Slot.get, self._inputs), self._values)):
            return None
        if modes() != self._modes or not plan.stands():
            return None
        self._calls += calls
        plan.calls += calls
        return plan


class OnArrays:
    """A `Pinned` for each layout of the arrays, and each value of the constants, that it is called with.

    With `is_quiet`, what cannot be captured runs as plain torch without a warning.
    """

    def __init__(self, function: Callable[..., Mapping[Any, Any]], is_quiet: bool = False) -> None:
        self._function, self._is_quiet = function, is_quiet
        self._pinned: dict[Any, Pinned] = {}
        self._last_layout: Any = None

    def __call__(self, arrays: Arrays, *constants: Any) -> Arrays:
        return self.filled(arrays, constants)()

    def filled(self, arrays: Arrays, constants: Any = ()) -> Pinned:
        layout = constants, *arrays, *map(_form, arrays.values())
        if layout != self._last_layout:  # Comparing is quicker than hashing.
            self._last_layout, self._last = (
                layout,
                self._pinned.get(layout) or self._add(layout, arrays, constants),
            )
        for place, array in zip(self._last.inputs.values(), arrays.values()):  # noqa: B905
            place[...] = array
        return self._last

    def padded(self, arrays: Arrays, size: int) -> Arrays:
        """For a function that takes each row by itself: one plan of `size` rows serves any number up to that."""
        layout = size, *arrays, *[(array.shape[1:], array.dtype) for array in arrays.values()]
        pinned = self._pinned.get(layout) or self._add(
            layout, {key: np.empty((size, *each.shape[1:]), each.dtype) for key, each in arrays.items()}, ()
        )
        for place, array in zip(pinned.inputs.values(), arrays.values()):  # noqa: B905
            place[: len(array)] = array
        return {key: result[: len(array)] for key, result in pinned().items()}

    def _add(self, layout: Any, example: Arrays, constants: Any) -> Pinned:
        pinned = Pinned(self._function, example, constants, self._is_quiet)
        if len(self._pinned) < _MOST_LAYOUTS:
            self._pinned[layout] = pinned
        else:  # Shapes that keep changing would be recorded on every call.
            pinned._is_off = True
        return pinned

    def __reduce__(self) -> Any:
        return OnArrays, (self._function, self._is_quiet)
