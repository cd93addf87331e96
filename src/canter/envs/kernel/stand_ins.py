"""What stands in a kernel for Python that numba lacks, or would let round a number in silence."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.errors import TypingError
from numba.extending import overload

RANKS = {numba.types.Boolean: 0, numba.types.Integer: 1, numba.types.Float: 2}


def checked(function: Callable[..., Any]) -> Any:
    """`function` as a kernel that tests every index."""
    return numba.njit(boundscheck=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


@checked
def clip(value: Any, low: Any, high: Any) -> Any:
    """numba's own `np.clip` takes no plain numbers."""
    return np.minimum(np.maximum(value, low), high)


def fitting(held: Any, value: Any) -> Any:
    """`value`, unless storing it where `held` lies would round it."""


def assign(held: np.ndarray, value: Any) -> None:
    """What `self.array = value` means."""


def choice(generator: Any, a: Any, p: Any = None) -> Any:
    """One draw of `generator.choice`, from the same random numbers."""


def _require_room(held: Any, value: Any) -> None:
    ranks = [
        next((rank for kind, rank in RANKS.items() if isinstance(each, kind)), 3) for each in (held, value)
    ]
    if ranks[1] > ranks[0]:
        raise TypingError(
            f"canter: The attribute holds {held}, and is given {value}. Start it as that type, such as 0.0."
        )


@overload(fitting, strict=False)
def _fitting(held: Any, value: Any) -> Any:
    _require_room(held, value)
    return lambda held, value: value


@overload(assign, strict=False)
def _assign(held: Any, value: Any) -> Any:
    if not isinstance(value, numba.types.Array) or value.ndim != held.ndim:
        raise TypingError(
            f"canter: The attribute holds an array of {held.ndim} dimensions, and is given {value}."
        )
    _require_room(held.dtype, value.dtype)

    def implementation(held: Any, value: Any) -> None:
        if held.shape != value.shape:
            raise ValueError
        source = value.copy()  # It may be a view of `held`.
        for index in np.ndindex(held.shape):
            held[index] = source[index]

    return implementation


@overload(choice, strict=False, jit_options={"boundscheck": True})
def _choice(generator: Any, a: Any, p: Any = None) -> Any:
    def index(generator: Any, a: int, p: Any = None) -> int:
        if p is None:
            return generator.integers(0, a)
        sums = np.cumsum(np.asarray(p))
        if len(sums) != a or not abs(sums[-1] - 1) < 1e-8 or np.asarray(p).min() < 0:
            raise ValueError
        return np.searchsorted(sums / sums[-1], generator.random(), side="right")

    return (
        index
        if isinstance(a, numba.types.Integer)
        else lambda generator, a, p=None: a[choice(generator, len(a), p)]
    )
