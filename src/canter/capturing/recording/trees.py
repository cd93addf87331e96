"""Takes nested arguments and results apart into tensors, numbers and a hashable form, and puts them together."""

import collections
import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from canter.capturing.recording.numbers import Symbol
from canter.capturing.views import Exact

_CONSTANTS = (
    bool,
    int,
    str,
    bytes,
    type(None),
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.Size,
    np.generic,
    range,
)


class Identity:
    """An object that is not taken apart, and equals only itself."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def is_constant(value: Any) -> bool:
    return isinstance(value, (*_CONSTANTS, float)) or (type(value) is tuple and all(map(is_constant, value)))


def equal(a: Any, b: Any) -> bool:
    """Whether no code could tell the two apart, short of asking for their identity."""
    if a is b or type(a) is not type(b) or type(a) is Symbol or not is_constant(a):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(equal, a, b))
    return bool(Exact(a) == b if isinstance(a, float) else a == b)


def entries(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a container by key; None for what is no container."""
    kind = type(value)
    if kind is TensorDict:
        return value._tensordict
    if kind is dict or kind is collections.OrderedDict or kind is collections.defaultdict:
        return value
    if (
        kind is list
        or kind is tuple
        or (issubclass(kind, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields")))
    ):
        return dict(enumerate(value))
    return vars(value) if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__") else None


def style(container: Any) -> Any:
    """What, beside its type and its entries, it takes to build `container` again."""
    if type(container) is TensorDict:
        names = container._td_dim_names
        return container.batch_size, container.device, names and tuple(names), container.is_locked
    return getattr(container, "default_factory", None) if isinstance(container, dict) else None


def builder(kind: Any, keys: tuple[Any, ...], style: Any) -> Callable[[list[Any]], Any]:
    if kind is TensorDict:
        shape, device, names, is_locked = style

        def tensordict(values: list[Any]) -> TensorDict:
            # Unchecked, since the same entries were accepted once.
            made = TensorDict._new_unsafe(dict(zip(keys, values)), shape, device, names and list(names))  # noqa: B905
            return made.lock_() if is_locked else made

        return tensordict
    if issubclass(kind, dict):
        return lambda values: kind(*[style] * bool(style), dict(zip(keys, values, strict=True)))
    if issubclass(kind, tuple | list):
        return getattr(kind, "_make", kind)

    def dataclass(values: list[Any]) -> Any:
        made = object.__new__(kind)
        vars(made).update(zip(keys, values, strict=True))
        return made

    return dataclass


class Leaves:
    """The parts of a tree, in the order in which they stand in it."""

    __slots__ = ("containers", "form", "numbers", "tensors")

    def __init__(self) -> None:
        self.form: list[Any] = []
        self.tensors: list[Any] = []  # NumPy's arrays too.
        self.numbers: list[Any] = []
        self.containers: list[Any] = []

    def add(self, values: Any, counts: bool = False) -> None:
        """With `counts`, an int is a number like a float, and not part of the form."""
        form = self.form
        for value in values:
            kind = type(value)
            if kind is Tensor and not value.requires_grad:
                form += value.shape, value.stride(), value.dtype, value.is_cpu or value.device, value.is_neg()
                self.tensors.append(value)
            elif kind is float or (kind is int and counts) or isinstance(value, np.floating):
                form.append(kind)
                self.numbers.append(value)
            elif kind is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
                form += value.shape, value.strides, value.dtype, value.flags.writeable
                self.tensors.append(value)
            elif (parts := entries(value)) is not None:
                form += kind, tuple(parts), style(value)
                self.containers.append(value)
                self.add(parts.values(), counts)
            else:
                form += kind, value if isinstance(value, _CONSTANTS) else Identity(value)


class Substitution:
    """Copies trees, with the next of `tensors` or `numbers` wherever `Leaves.add` finds one."""

    def __init__(self, tensors: Iterable[Any], numbers: Iterable[Any]) -> None:
        self._tensors, self._numbers = iter(tensors), iter(numbers)
        self.containers: list[Any] = []

    def copy(self, value: Any, counts: bool = False) -> Any:
        parts = entries(value)
        if parts is None:
            leaf = Leaves()
            leaf.add([value], counts)
            return next(self._tensors) if leaf.tensors else next(self._numbers) if leaf.numbers else value
        place = len(self.containers)
        self.containers.append(None)
        values = [self.copy(each, counts) for each in parts.values()]
        self.containers[place] = builder(type(value), tuple(parts), style(value))(values)
        return self.containers[place]
