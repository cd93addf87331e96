"""What stands in a kernel for Python that numba lacks, or would take differently without a word.

Where one raises, plain Python takes the step, and gives its own result or its own error.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.errors import TypingError
from numba.extending import overload
from numba.types import Array, Integer

RANKS = {numba.types.Boolean: 0, Integer: 1, numba.types.Float: 2}


def checked(function: Callable[..., Any]) -> Any:
    """`function` as a kernel that tests every index."""
    return numba.njit(boundscheck=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def by_types(choose: Callable[..., Any]) -> Any:
    """A function for kernels alone. `choose` gets numba's types of its arguments, and returns the code for those."""

    def function() -> None: ...

    function.__name__ = function.__qualname__ = choose.__name__
    overload(function, strict=False, jit_options={"boundscheck": True})(choose)
    return function


@by_types
def fitting(held: Any, value: Any) -> Any:
    """`value`, unless storing it where `held` lies would round it."""
    _require_room(held, value)
    return lambda held, value: value


@by_types
def updated(old: Any, new: Any) -> Any:
    """What `old += ...` leaves, if `new` is `old + ...`."""
    if not isinstance(old, Array):
        return lambda old, new: new
    _require_array(old, new)

    def in_place(old: Any, new: Any) -> Any:
        if old.shape != new.shape:
            raise ValueError
        for index in np.ndindex(old.shape):
            old[index] = new[index]
        return old

    return in_place


@by_types
def rebound(held: Any, value: Any) -> Any:
    """`value` as the array of an attribute that holds `held`: itself, or else a copy of that type."""
    _require_array(held, value)
    is_float = isinstance(held.dtype, numba.types.Float)

    def itself(held: Any, value: Any) -> Any:
        if held.shape != value.shape:
            raise ValueError
        return value

    def converted(held: Any, value: Any) -> Any:
        copy = updated(np.empty(held.shape, held.dtype), value)
        if not is_float and (copy != value).any():
            raise ValueError
        return copy

    return itself if value == held else converted


@by_types
def power(base: Any, exponent: Any) -> Any:
    def of_integers(base: int, exponent: int) -> int:
        if exponent < 0:
            raise ValueError
        return base**exponent

    return (
        of_integers
        if isinstance(base, Integer) and isinstance(exponent, Integer)
        else lambda base, exponent: base**exponent
    )


@by_types
def matmul(a: Any, b: Any) -> Any:
    """numba's own needs SciPy, and floats of one dtype."""
    if not all(isinstance(each, Array) and each.ndim in (1, 2) for each in (a, b)):
        return lambda a, b: np.dot(a, b)
    products = {
        (1, 1): lambda a, b: (a * b).sum(),
        (2, 1): lambda a, b: (a * b).sum(1),
        (1, 2): lambda a, b: (b.T * a).sum(1),
        (2, 2): lambda a, b: (np.expand_dims(a, 2) * b).sum(1),
    }
    product = checked(products[a.ndim, b.ndim])

    def if_they_fit(a: Any, b: Any) -> Any:
        if a.shape[-1] != b.shape[0]:
            raise ValueError
        return product(a, b)

    return if_they_fit


@checked
def norm(x: Any, ord: Any = 2) -> Any:
    """Of a vector. numba's own needs SciPy, and floats."""
    sizes = np.abs(np.asarray(x)).astype(np.float64)
    if sizes.ndim != 1 or ord <= 0:
        raise ValueError
    return sizes.max() if ord == np.inf else (sizes**ord).sum() ** (1 / ord)


@checked
def clip(value: Any, low: Any, high: Any) -> Any:
    """numba's own takes no plain numbers."""
    return np.minimum(np.maximum(value, low), high)


@by_types
def choice(generator: Any, a: Any, p: Any = None) -> Any:
    """One draw of `generator.choice`, from the same random numbers."""

    def index(generator: Any, a: int, p: Any = None) -> int:
        if p is None:
            return generator.integers(0, a)
        sums = np.cumsum(np.asarray(p))
        if len(sums) != a or not abs(sums[-1] - 1) < 1e-8 or np.asarray(p).min() < 0:
            raise ValueError
        return np.searchsorted(sums / sums[-1], generator.random(), side="right")

    return index if isinstance(a, Integer) else lambda generator, a, p=None: a[choice(generator, len(a), p)]


NAMES = {f"{each.__name__}_": each for each in (fitting, updated, rebound, power, matmul)} | {
    "bool_": np.bool_
}
OF_NUMPY = [(np.clip, clip), (np.dot, matmul), (np.matmul, matmul), (np.linalg.norm, norm)]


def _require_array(held: Any, value: Any) -> None:
    if not isinstance(value, Array) or value.ndim != held.ndim:
        raise TypingError(f"canter: It holds an array of {held.ndim} dimensions, and is given {value}.")
    _require_room(held.dtype, value.dtype)


def _require_room(held: Any, value: Any) -> None:
    ranks = [
        next((rank for kind, rank in RANKS.items() if isinstance(each, kind)), 3) for each in (held, value)
    ]
    if ranks[1] > ranks[0]:
        raise TypingError(
            f"canter: It holds {held}, and is given {value}. Start it as that type, such as 0.0."
        )
