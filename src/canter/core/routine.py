"""A loop over copies and native calls, which returns to Python only for what has no machine code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from canter.core import addresses
from canter.core.addresses import address
from canter.core.jit import kernel

_PYTHON, _CALL, _COPY, _SKIP, _FINITE = range(5)
_WORDS = 2 + addresses.ARGUMENTS


class Instruction(NamedTuple):
    words: Sequence[int]
    in_python: Callable[[], object] | None = None
    holds: Any = None  # Whatever owns the memory that `words` point to.


def python(function: Callable[[], object]) -> Instruction:
    return Instruction([_PYTHON], function)


def native(call: Sequence[int] | None, otherwise: Callable[[], object], holds: Any) -> Instruction:
    """`call` is a function's address and its arguments. Where there is none or it fails, `otherwise` is called."""
    return Instruction([_CALL, *call], otherwise, holds) if call else python(otherwise)


def copy(target: np.ndarray, source: np.ndarray) -> Instruction:
    """If one array has a further dimension in front, that is time, and each turn of the loop takes its own slice."""
    small = min(target, source, key=np.ndim)
    strides = [small.nbytes * (array.ndim > small.ndim) for array in (target, source)]
    forms = {(array.shape[array.ndim > small.ndim :], array.dtype) for array in (target, source)}
    if len(forms) > 1:
        raise AssertionError(f"A routine was to copy between arrays of the forms {forms}.")
    return Instruction(
        [_COPY, address(target), address(source), small.nbytes, *strides], holds=(target, source)
    )


def finite(values: np.ndarray, otherwise: Callable[[], object]) -> Instruction:
    """Calls `otherwise` unless all of the float32 `values` are finite."""
    return Instruction([_FINITE, address(values), values.nbytes // 4], otherwise, values)


def if_any(flags: np.ndarray, instructions: Sequence[Instruction]) -> list[Instruction]:
    return [Instruction([_SKIP, address(flags), flags.nbytes, len(instructions)], holds=flags), *instructions]


class Routine:
    """Runs the `instructions` in order, `turns` times over. Arrays with a dimension of time must be that long."""

    def __init__(self, instructions: Sequence[Instruction], turns: int) -> None:
        self._instructions, self._turns = instructions, turns
        self._table = np.array([[*each.words, *[0] * (_WORDS - len(each.words))] for each in instructions])
        self._in_python: list[Any] = [each.in_python for each in instructions]

    def __call__(self) -> None:
        table, turns, in_python, position = self._table, self._turns, self._in_python, 0
        while position := _run(table, turns, position):
            in_python[(position - 1) % len(in_python)]()


@kernel
def _run(table: np.ndarray, turns: int, position: int) -> int:
    """From the `position`, counted over all turns, to the one after an instruction that needs Python. 0 at the end."""
    turn, place = divmod(position, len(table))
    while turn < turns:
        while place < len(table):
            kind, a, b, c = table[place, 0], table[place, 1], table[place, 2], table[place, 3]
            d, e, f = table[place, 4], table[place, 5], table[place, 6]
            place += 1
            if kind == _COPY:
                addresses.move(a + turn * d, b + turn * e, c)
            elif kind == _SKIP:
                place += 0 if numba.carray(addresses.pointer(a), b, np.uint8).any() else c
            elif kind == _FINITE:
                for value in numba.carray(addresses.pointer(a), b, np.float32):
                    if not np.isfinite(value):
                        return turn * len(table) + place
            elif kind == _PYTHON or addresses.call(a, b, c, d, e, f):
                return turn * len(table) + place
        turn, place = turn + 1, 0
    return 0
