"""Finds the Python state that a function depends on, and tests before each replay that it is unchanged.

As each Python function starts, we follow the names in its code from the objects that it can reach, and remember
what each attribute, item, global and closure variable held. So a counter that no code names is not watched.
"""

import collections
import contextvars
import functools
import random
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from canter.capturing.recording.frames import library_of
from canter.capturing.recording.numbers import Symbol
from canter.capturing.recording.tape import PLAIN, Tape
from canter.capturing.recording.trees import equal, is_constant

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
_MOST_ITEMS, _MOST_BYTES = 10_000, 2**20
_DYNAMIC = frozenset(("getattr", "vars", "asdict", "attrgetter"))
_LEAVES = {
    bool,
    int,
    float,
    str,
    bytes,
    type(None),
    Symbol,
    types.BuiltinFunctionType,
    torch.Size,
    torch.dtype,
}
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState)


class Slot:
    """A place that holds a value: an item of a dict or a list, or an attribute."""

    __slots__ = ("is_item", "key", "owner")

    def __init__(self, owner: Any, key: Any, is_item: bool) -> None:
        self.owner, self.key, self.is_item = owner, key, is_item

    def __eq__(self, other: Any) -> bool:
        return self.owner is other.owner and (self.key is other.key or equal(self.key, other.key))

    def __hash__(self) -> int:
        return hash((id(self.owner), self.key))

    def __str__(self) -> str:
        if isinstance(self.owner, types.CellType):
            return "a variable of the enclosing function"
        return f"`{self.key}`" if isinstance(self.key, str) else f"an item of a {type(self.owner).__name__}"

    def get(self) -> Any:
        owner = self.owner
        if isinstance(owner, dict):
            return dict.get(owner, self.key, MISSING)
        try:
            return owner[self.key] if self.is_item else getattr(owner, self.key)
        except (AttributeError, IndexError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        if self.is_item:
            self.owner[self.key] = value
        elif isinstance(self.owner, type | threading.local):
            setattr(self.owner, self.key, value)
        else:  # Past a frozen dataclass's refusal.
            object.__setattr__(self.owner, self.key, value)


class Digest(NamedTuple):
    """What has no slots is watched through a summary, such as an array's bytes."""

    summarize: Any
    thing: Any
    value: Any


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    words = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(code.co_names).union(words, *inner)


@functools.lru_cache(maxsize=4096)
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy", "tensordict", "numba")


@functools.lru_cache(maxsize=1024)
def _users_classes(kind: Any) -> list[type]:
    return [base for base in kind.__mro__ if not _is_library(base.__module__)]


class Watch:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.known: dict[int, Any] = {}  # All that was there before the call.
        self.slots: dict[Slot, Any] = {}
        self.sizes: dict[int, tuple[Any, Any]] = {}  # Each container, and its keys.
        self.digests: dict[int, Digest] = {}
        self._followed: set[tuple[int, int]] = set()

    def enter(self, frame: types.FrameType) -> None:
        code = frame.f_code
        library, names = library_of(code.co_filename), names_in(code)
        for value in frame.f_locals.values():
            if not library or id(value) in self.known:
                self.follow(value, code)
        if code.co_name == "__setattr__" and code.co_argcount == 3:  # The name is data, as in torch's hooks.
            owner, name = (frame.f_locals[each] for each in code.co_varnames[:2])
            if id(owner) in self.known and name in getattr(owner, "__dict__", ()):
                self._hold(Slot(vars(owner), name, True), code)
        if library in ("", "tensordict") and (id(frame.f_globals), id(names)) not in self._followed:
            self._followed.add((id(frame.f_globals), id(names)))
            for name in code.co_names:
                value = frame.f_globals.get(name, MISSING)
                # Of tensordict's globals, only its switches, such as the type of exploration.
                if value is not MISSING and (not library or type(value).__name__ == "_ContextManager"):
                    self._hold(Slot(frame.f_globals, name, True), code)

    def follow(self, value: Any, code: types.CodeType, depth: int = 2) -> None:
        """Looks through what the call itself has made, for objects that are older."""
        if id(value) in self.known:
            self.reach(value, code)
        elif depth and type(value) not in _LEAVES and not library_of(code.co_filename):
            if isinstance(value, tuple | list | dict):
                parts = value.values() if isinstance(value, dict) else value
            else:
                attributes = {} if _is_library(type(value).__module__) else getattr(value, "__dict__", {})
                parts = [attributes[name] for name in names_in(code) & attributes.keys()]
            for part in parts:
                self.follow(part, code, depth - 1)

    def reach(self, thing: Any, code: types.CodeType) -> None:
        """`thing` was there before the call, and `code` may read it."""
        kind, names = type(thing), names_in(code)
        if kind in _LEAVES or thing is MISSING or (id(thing), id(names)) in self._followed:
            return
        self._followed.add((id(thing), id(names)))
        self.known[id(thing)] = thing
        if kind in PLAIN and not vars(thing):
            return
        if isinstance(thing, tuple | frozenset):
            for part in thing:
                self.reach(part, code)
        elif isinstance(thing, dict | list | collections.deque):
            self._reach_items(thing, code)
        elif kind is types.FunctionType:
            self._reach_function(thing)
        elif kind is types.MethodType or kind is functools.partial:
            for name in (
                ("__self__", "__func__") if kind is types.MethodType else ("func", "args", "keywords")
            ):
                self.reach(getattr(thing, name), code)
        elif torch.nn.parameter.is_lazy(thing):
            self.tape.refuse("has a lazy layer", "Call the network once beforehand.", may_pass=True)
        elif isinstance(thing, np.ndarray | set | contextvars.ContextVar):
            self._digest(thing)
        elif isinstance(thing, (*_RANDOM, Iterator)) and not library_of(code.co_filename):
            if isinstance(thing, _RANDOM) and not names.isdisjoint(dir(thing)):
                self.digests.setdefault(id(thing), Digest(random_state, thing, random_state(thing)))
            elif isinstance(thing, Iterator) and "next" in names:
                self.tape.refuse(
                    "takes an item from an iterator", "Take it outside, and pass it as an argument."
                )
        if (
            kind is not types.FunctionType
            and not isinstance(thing, np.ndarray)
            and kind not in (dict, list, tuple)
        ):
            self._reach_attributes(thing, code)

    def _hold(self, slot: Slot, code: types.CodeType) -> None:
        value = self.slots.get(slot, self)
        if value is self:
            value = self.slots[slot] = slot.get()
        self.reach(value, code)

    def _reach_items(self, container: Any, code: types.CodeType) -> None:
        if len(container) > _MOST_ITEMS:
            cause = f"reaches a {type(container).__name__} of over {_MOST_ITEMS:,} items, too many to watch"
            return self.tape.refuse(cause, "Pass the items that it needs as arguments.")
        keys = list(dict.keys(container)) if isinstance(container, dict) else range(len(container))
        for key in self.sizes.setdefault(id(container), (container, keys))[1]:
            self._hold(Slot(container, key, True), code)

    def _reach_function(self, function: Any) -> None:
        code = function.__code__
        for cell in function.__closure__ or ():
            slot = Slot(cell, "cell_contents", False)
            if library_of(code.co_filename):  # A decorator's wrapper, whose cells stay as they are.
                self.reach(slot.get(), code)
            else:
                self._hold(slot, code)
        for default in *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values():
            self.reach(default, code) if not library_of(code.co_filename) else None

    def _reach_attributes(self, thing: Any, code: types.CodeType) -> None:
        names, is_module, is_class = (
            names_in(code),
            isinstance(thing, types.ModuleType),
            isinstance(thing, type),
        )
        if _is_library(thing.__name__ if is_module else thing.__module__ if is_class else ""):
            return
        own = {} if is_class else getattr(thing, "__dict__", {})
        if type(own) is dict and (own or not isinstance(thing, dict | torch.Tensor)) and not is_class:
            is_local = isinstance(thing, threading.local)
            if not (is_module or is_local) and hasattr(thing, "__dict__"):
                self.sizes.setdefault(id(own), (own, list(own)))
            wanted = own.keys() & {*names, "__wrapped__"}
            if not (_DYNAMIC.isdisjoint(names) or library_of(code.co_filename) or is_module):
                wanted |= {
                    name for name, value in own.items() if is_constant(value) or torch.is_tensor(value)
                }
            if isinstance(thing, torch.nn.Module):  # Its weights and its parts answer to their names too.
                wanted |= {
                    part
                    for part in ("_parameters", "_buffers", "_modules")
                    if names & own.get(part, {}).keys()
                }
            for name in wanted:
                if is_local or name in self.sizes.get(id(own), (own, own))[1]:
                    self._hold(Slot(thing, name, False) if is_local else Slot(own, name, True), code)
        kind: Any = thing if is_class else type(thing)
        for base in _users_classes(kind):
            for name in names & vars(base).keys():
                value = vars(base)[name]
                if isinstance(value, types.MemberDescriptorType) and not is_class:
                    self._hold(Slot(thing, name, False), code)
                elif hasattr(value, "__get__"):
                    self.reach(getattr(value, "fget", None) or getattr(value, "__func__", value), code)
                else:
                    is_local = isinstance(thing, threading.local)
                    self._hold(Slot(thing if is_local else base, name, False), code)

    def _digest(self, thing: Any) -> None:
        summarize: Any = frozenset
        if isinstance(thing, contextvars.ContextVar):
            summarize = lambda variable: id(variable.get(None))  # noqa: E731
        elif isinstance(thing, np.ndarray):
            summarize = np.ndarray.tobytes
            if thing.nbytes > _MOST_BYTES:
                cause = "reaches a NumPy array that is too large to watch"
                return self.tape.refuse(
                    cause, "Make it a tensor once, with torch.from_numpy, or pass it as an argument."
                )
        self.digests.setdefault(id(thing), Digest(summarize, thing, summarize(thing)))


def random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return [each.tobytes() if isinstance(each, np.ndarray) else each for each in generator.get_state()]
