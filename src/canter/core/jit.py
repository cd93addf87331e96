"""The one way that numba kernels are declared."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba

# Lets loops vectorise, while NaN and infinity keep their meaning (unlike `fastmath=True`).
_REORDERING = {"reassoc", "contract", "arcp", "nsz"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` on first use: serial, without the GIL, cached on disk, exact arithmetic.

    The cache notices edits to the kernel's own file only, so keep a kernel and its helpers together.
    """
    return _compile(function, fastmath=False)


def vector_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `kernel` whose floating-point operations may be reordered and fused."""
    return _compile(function, fastmath=_REORDERING)


def inline_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `kernel` that is compiled into its callers, for a helper whose call would cost as much as its work."""
    return _compile(function, fastmath=False, forceinline=True)


def load_compiler() -> None:
    """Do numba's own start-up now, which the first kernel to be called would otherwise pay for."""
    with contextlib.suppress(AttributeError):  # It is private, and nothing but timing depends on it.
        numba.core.registry.cpu_target.target_context.refresh()


def _compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No writable cache folder: compile in every process.
        return numba.njit(**options)(function)
