"""Copies that go past the CPU's caches, for images that nobody reads until their batch is full."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from canter.core.addresses import move
from canter.core.jit import kernel

_LINE = 64
_LEAST_ROW, _LEAST_BATCH = 2**12, 2**22  # In bytes. A smaller batch may stay in a cache until it is read.


def is_worth_streaming(column: Any) -> bool:
    """For `[time, rows, ...]` steps."""
    is_large = isinstance(column, np.ndarray) and column.ndim > 2 and column.nbytes >= _LEAST_BATCH
    return is_large and column[0, 0].nbytes >= _LEAST_ROW and column[0, 0].flags.c_contiguous


def writer(column: np.ndarray) -> Callable[[int, np.ndarray], None]:
    """`column[time] = step`, for steps of the right shape and dtype. It leaves the simulator its caches."""
    start, (step_stride, row_stride), (steps, rows) = column.ctypes.data, column.strides[:2], column.shape[:2]

    def write(time: int, step: np.ndarray) -> None:
        if step.flags.c_contiguous and 0 <= time < steps:
            _stream_rows(start + time * step_stride, row_stride, np.frombuffer(step, np.uint8), rows)
        else:
            column[time] = step

    return write


@kernel
def _stream_rows(start: int, stride: int, source: np.ndarray, rows: int) -> None:
    size = len(source) // rows
    for row in range(rows):
        target, origin = start + row * stride, np.int64(source.ctypes.data) + row * size
        head = -target % _LINE
        tail = size - (size - head) % _LINE
        move(target, origin, head)
        for offset in range(head, tail, _LINE):
            _store_line(target + offset, origin + offset)
        move(target + tail, origin + tail, size - tail)
    _fence()


@intrinsic
def _store_line(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
        to, of = (builder.inttoptr(each, line) for each in values)
        store = builder.store(builder.load(of, align=1), to, align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(numba.int64, numba.int64), generate


@intrinsic
def _fence(_: Any) -> Any:
    """So that another process sees the lines before it is told of them."""
    return numba.void(), lambda context, builder, signature, values: builder.fence("seq_cst") and None
