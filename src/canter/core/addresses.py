"""Raw addresses, by which machine code of different origins shares arrays and calls one another."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

ARGUMENTS = 5  # Every native function here takes so many 64-bit words, and returns 0 unless it fails.
SIGNATURE = numba.int64(*[numba.int64] * ARGUMENTS)


def address(array: np.ndarray) -> int:
    if not array.flags.c_contiguous:
        raise AssertionError(f"Machine code was to read an array with the strides {array.strides}.")
    return array.ctypes.data


def c_function(function: Callable[..., int]) -> int:
    """The address of `function` as a kernel that machine code can call."""
    return _as_c(function).address


@functools.cache
def _as_c(function: Callable[..., int]) -> Any:
    try:
        return numba.cfunc(SIGNATURE, cache=True, error_model="numpy")(function)
    except RuntimeError:  # No writable cache folder.
        return numba.cfunc(SIGNATURE, error_model="numpy")(function)


def callable_at(function: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + ARGUMENTS))(function)


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """For `numba.carray`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], ir.IntType(8).as_pointer())

    return numba.types.voidptr(numba.int64), generate


@intrinsic
def call(_: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * ARGUMENTS)
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return numba.int64(*[numba.int64] * (1 + ARGUMENTS)), generate


@intrinsic
def move(_: Any, target: Any, source: Any, size: Any) -> Any:
    """C's memmove."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        ends = [builder.inttoptr(each, ir.IntType(8).as_pointer()) for each in values[:2]]
        numba.core.cgutils.raw_memmove(builder, *ends, values[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate
