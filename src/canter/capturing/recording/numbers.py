"""Python numbers that differ from call to call, such as an annealed float or a counter.

While a function is recorded, each is a `Symbol`, which remembers how it was computed. So a replay can work it
out again, feed it to the kernels, and test that every `if` on it still goes the same way.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from canter.capturing.recording.frames import users_line
from canter.capturing.recording.tape import Tape

# From the call's numbers to a value.
Formula = Callable[[Sequence[Any]], Any]

# torch's functions that take a tensor wherever they take a number, to the same result.
_TAKE_TENSORS = frozenset(
    """add radd iadd sub rsub isub mul rmul imul div truediv rdiv rtruediv itruediv true_divide
    pow rpow lt le gt ge eq ne clamp clip clamp_min clamp_max lerp where fill masked_fill""".split()
)


def is_number(value: Any) -> bool:
    return type(value) in (float, int) or issubclass(type(value), np.floating)


class Numbers:
    """What one recording did with its symbols."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.is_open = True
        self.conditions: list[tuple[Formula, Any]] = []  # What must give the same result for a replay.
        self.feeds: list[tuple[Formula, Tensor]] = []
        self.fixed_at = ""  # The last line that needed a symbol's very value.

    def symbol(self, place: int, value: Any) -> "Symbol":
        return Symbol(self, operator.itemgetter(place), value)

    def unknown(self, value: Any) -> Any:
        """For a value that a replay could not tell in advance."""
        if type(value) is tuple:
            return tuple(map(self.unknown, value))
        return Symbol(self, _unknown, value) if is_number(value) else value

    def decide(self, formula: Formula, value: Any) -> Any:
        if self.is_open and not self.tape.problem:
            self.conditions.append((formula, value))
        return value

    def tensor(self, number: Any, dtype: torch.dtype) -> Tensor:
        """A tensor that holds `number` on every call."""
        with self.tape.paused():
            tensor = torch.tensor(plain(number), dtype=dtype, device="cpu")
        if type(number) is Symbol:
            self.feeds.append((number.formula, tensor))
        return tensor


def plain(value: Any) -> Any:
    return value.value if type(value) is Symbol else value


def unwrapped(value: Any) -> Any:
    has_symbols = type(value) is tuple and any(type(each) is Symbol for each in value)
    return tuple(map(plain, value)) if has_symbols else plain(value)


def _unknown(_: Any) -> Any:
    raise LookupError


def is_unknown(value: Any) -> bool:
    return (
        any(map(is_unknown, value))
        if type(value) is tuple
        else type(value) is Symbol and value.formula is _unknown
    )


def formula_of(value: Any) -> Formula:
    return value.formula if type(value) is Symbol else lambda _: value


class Symbol:
    """It is no subclass of float, because C code such as `math.exp` would read that without telling us."""

    __slots__ = ("formula", "numbers", "value")
    __array_priority__ = 1

    def __init__(self, numbers: Numbers, formula: Formula, value: Any) -> None:
        self.numbers, self.formula, self.value = numbers, formula, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fixed(self) -> Any:
        """The plain number. The recording then serves this value alone."""
        if self.numbers.is_open:
            self.numbers.fixed_at = users_line()
        return self.numbers.decide(self.formula, self.value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)
        return getattr(self.fixed(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_torch(function, args, kwargs or {})


def call_torch(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`function` with symbols as tensors where that changes nothing, and else with their fixed values."""
    name, given = function.__name__.strip("_"), [*args, *kwargs.values()]
    symbol = next((each for each in given if type(each) is Symbol and each.numbers.is_open), None)
    if symbol is not None and name.removeprefix("foreach_") in _TAKE_TENSORS and name.startswith("foreach_"):
        single = getattr(Tensor, function.__name__.removeprefix("_foreach_"))
        rows = (
            [each[i] if isinstance(each, list | tuple) else each for each in args]
            for i in range(len(args[0]))
        )
        return [single(*row, **kwargs) for row in rows]
    tensors = [each for each in given if isinstance(each, Tensor)]
    if symbol is not None and name in _TAKE_TENSORS and tensors and "out" not in kwargs:
        if type(kwargs.get("alpha")) is Symbol and len(args) == 2 and tensors[-1].dtype is tensors[0].dtype:
            return function(args[0], args[1] * kwargs["alpha"])
        values = [each for each in tensors if each.dtype is not torch.bool or name != "where"]
        dtype = torch.result_type(values[0], symbol.value) if values else None
        is_exact = (
            dtype in (torch.float32, torch.float64, torch.int64) and len({each.dtype for each in values}) == 1
        )
        if dtype and is_exact and "alpha" not in kwargs:

            def fed(each: Any) -> Any:
                is_taken = type(each) is Symbol or (type(each) in (float, int) and "cl" in name)
                return symbol.numbers.tensor(each, dtype).to(tensors[0].device) if is_taken else each

            if dtype.is_floating_point or not any(isinstance(each, float) for each in given):
                args, kwargs = [*map(fed, args)], {key: fed(each) for key, each in kwargs.items()}
    args, kwargs = tree_map(lambda each: each.fixed() if type(each) is Symbol else each, (args, kwargs))
    return function(*args, **kwargs)


def _derived(function: Callable[..., Any], decides: bool) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        operands = self, *others
        if not self.numbers.is_open:  # It was stored somewhere, and has outlived its recording.
            return function(*map(plain, operands))
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        if not all(type(other) in (Symbol, bool) or is_number(other) for other in others):
            return function(self.fixed(), *others)
        is_live = [type(each) is Symbol and each.numbers is self.numbers for each in operands]
        a, *rest = [
            formula_of(each if live else plain(each)) for each, live in zip(operands, is_live, strict=True)
        ]
        formula = (lambda n: function(a(n), rest[0](n))) if rest else (lambda n: function(a(n)))
        value = function(*map(plain, operands))
        return self.numbers.decide(formula, value) if decides else Symbol(self.numbers, formula, value)

    return method


def _define_operators() -> None:
    def reflected(function: Any) -> Any:
        return lambda a, b: function(b, a)

    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ):
        function = getattr(operator, f"__{name}__")
        setattr(Symbol, f"__{name}__", _derived(function, False))
        setattr(Symbol, f"__r{name}__", _derived(reflected(function), False))
    for name in "neg", "pos", "abs":
        setattr(Symbol, f"__{name}__", _derived(getattr(operator, name), False))
    for name in "lt", "le", "gt", "ge", "eq", "ne":
        setattr(Symbol, f"__{name}__", _derived(getattr(operator, name), True))
    setattr(Symbol, "__bool__", _derived(bool, True))  # noqa: B010
    reads = "float int index complex hash repr str format round trunc floor ceil divmod rdivmod reduce_ex"
    for name in reads.split():
        setattr(Symbol, f"__{name}__", lambda self, *args, name=name: _read(self.fixed(), name, args))


def _read(value: Any, name: str, args: Any) -> Any:
    with contextlib.suppress(AttributeError):
        return getattr(value, f"__{name}__")(*map(plain, args))
    return complex(value) if name == "complex" else operator.index(value)


_define_operators()
