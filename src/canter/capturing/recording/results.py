"""Recipes for what a call hands back: its result, and what it stores in its arguments and in attributes."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from canter.capturing.recording.arguments import StandIns
from canter.capturing.recording.numbers import Formula, Numbers, Symbol, plain
from canter.capturing.recording.trees import Identity, Leaves, builder, entries, is_constant, style

# From the tensors that a call made, and the leaves of its arguments.
Recipe: TypeAlias = Callable[[list[Any], Leaves], Any]


class Recipes:
    """`tensors` lists what they need, and `form` is equal for two recordings whose recipes are."""

    def __init__(
        self, given: StandIns, numbers: Numbers, known: dict[int, Any], arrays: dict[int, Any]
    ) -> None:
        self._numbers, self._known, self._arrays = numbers, known, arrays
        self._tensors = {id(each): place for place, each in enumerate(given.given)}
        self._containers = {id(each): place for place, each in enumerate(given.containers)}
        self.tensors: list[Tensor] = []
        self.form: list[Any] = []
        self.formulas: list[Formula] = []
        self.strangers: list[type] = []  # The kinds of new objects, which a replay could not make.
        self.returned_arrays: set[int] = set()

    def of(self, value: Any, is_result: bool = False) -> Recipe:
        key = id(value)
        if type(value) is Symbol and value.numbers is self._numbers:
            formula, number = value.formula, value.value
            self.formulas.append(formula)
            return lambda _, leaves: formula(leaves.numbers) if leaves.numbers is not None else number
        if key in self._tensors or key in self._containers:
            kind, place = (
                ("tensors", self._tensors[key])
                if key in self._tensors
                else ("containers", self._containers[key])
            )
            self.form.append((kind, place))
            return lambda _, leaves: getattr(leaves, kind)[place]
        if key in self._arrays:
            self.returned_arrays.add(key)
            source = self.of(self._arrays[key][1].detach())
            return lambda tensors, leaves: source(tensors, leaves).numpy()
        if isinstance(value, Tensor) and (is_result or key not in self._known):
            place = next(
                (place for place, each in enumerate(self.tensors) if each is value), len(self.tensors)
            )
            self.tensors[place : place + 1] = [value]
            self.form.append(place)
            return lambda tensors, _: tensors[place]
        parts = entries(value) if key not in self._known else None
        if parts is not None:
            self.form.append((type(value), tuple(parts), style(value)))
            build, recipes = builder(*self.form[-1]), [self.of(each, is_result) for each in parts.values()]
            return lambda tensors, leaves: build([recipe(tensors, leaves) for recipe in recipes])
        value = plain(value)
        if not is_constant(value) and key not in self._known:
            self.strangers.append(type(value))
        self.form.append(repr(value) if is_constant(value) else Identity(value))
        return lambda *_: value
