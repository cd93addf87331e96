"""The few primitives that every operation is lowered to, and the list that collects them."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from canter.capturing.views import Buffer, Call, View, dense_strides, may_overlap

_CPU = torch.device("cpu")
_PACKING = {torch.float32: "f", torch.float64: "d", torch.int64: "q", torch.int32: "i", torch.int16: "h"}
_PACKING |= {torch.int8: "b", torch.uint8: "B", torch.bool: "?"}


class Unsupported(Exception):
    """A rule's way to leave a call to torch. It carries the reason."""


class Failure(NamedTuple):
    """The error that a check raises, and the recorded call that it belongs to."""

    kind: type[Exception]
    message: str
    position: int


class Statement(NamedTuple):
    """One pass over views of one shape.

    kind "map": target = formula(*sources). With a `failure`, the formula also gives the lanes that are valid.
    kind "reduce": the formula names the operator, and the target has stride 0 where it is reduced.
    kind "take": target = the second source, moved on by the offsets in the first.
    kind "put": the target, moved on by the offsets in the first source, gets the second; added if `formula`.
    kind "product": target = left @ right, plus the third source if there is one. Only here do shapes differ.
    kind "transpose": a copy of a matrix that lies by columns into one that lies by rows.
    """

    kind: str
    formula: Any
    target: View
    sources: tuple[View, ...]
    failure: Failure | None = None
    reach: View | None = None  # All that the offsets of a take or a put may lead to.


class InTorch(NamedTuple):
    call: Call
    reason: str
    position: int


def same(x: Any) -> Any:
    return x


class Statements:
    """Collects the statements of a recording, with the temporary buffers and the constants that they need."""

    def __init__(self, buffers: Sequence[Buffer], lanes: int) -> None:
        self.items: list[Statement | InTorch] = []
        self.buffers = [*buffers, Buffer(0, True, _CPU)]
        self.lanes = lanes
        self.position = 0  # Of the recorded call that is being lowered.
        self.constants = bytearray()
        self.constants_buffer = len(buffers)
        self.copies: dict[int, dict[View, View]] = {}  # By buffer, the repacked views that are still current.
        self._constants: dict[bytes, int] = {}

    def add(self, item: Statement | InTorch) -> None:
        for view in (item.target,) if isinstance(item, Statement) else item.call.writes:
            self.copies.pop(view.buffer, None)
        self.items.append(item)

    def buffer(self, size: int) -> int:
        self.buffers.append(Buffer(size, False, _CPU))
        return len(self.buffers) - 1

    def temporary(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        view = View(0, 0, tuple(shape), dense_strides(shape), dtype)
        return view._replace(buffer=self.buffer(view.numel * dtype.itemsize))

    def constant(self, data: bytes, dtype: torch.dtype, shape: Sequence[int] = ()) -> View:
        if data not in self._constants:
            self._constants[data] = len(self.constants)
            self.constants += data + bytes(-len(data) % 8)
            self.buffers[self.constants_buffer] = Buffer(len(self.constants), True, _CPU)
        offset = self._constants[data] // dtype.itemsize
        return View(self.constants_buffer, offset, tuple(shape), dense_strides(shape), dtype)

    def operand(self, value: Any, dtype: torch.dtype) -> View:
        """Numbers are read from memory, so that another value needs no other kernel."""
        if isinstance(value, View):
            return value
        try:
            return self.constant(
                struct.pack(_PACKING[dtype], value if dtype.is_floating_point else int(value)), dtype
            )
        except (struct.error, OverflowError, TypeError, ValueError):
            raise Unsupported(f"{value} is no {dtype}") from None

    def map(
        self, formula: Callable[..., Any], target: View, *sources: View, failure: Failure | None = None
    ) -> View:
        sources = tuple([source.expand(target.shape) for source in sources])
        if any(
            each.buffer == target.buffer and each != target and may_overlap(each, target) for each in sources
        ):
            between = self.map(formula, self.temporary(target.shape, target.dtype), *sources, failure=failure)
            return self.copy(target, between)
        if target.numel:
            self.add(Statement("map", formula, target, sources, failure))
        return target

    def copy(self, target: View, source: Any) -> View:
        return target if source == target else self.map(same, target, self.operand(source, target.dtype))

    def failure(self, kind: type[Exception], message: str) -> Failure:
        return Failure(kind, message, self.position)
