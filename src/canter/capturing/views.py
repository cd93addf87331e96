"""What a recording is made of: calls of torch's operations on views of numbered buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class View(NamedTuple):
    """Where a tensor's elements lie in a buffer. The offset and the strides count elements."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def span(self) -> tuple[int, int]:
        """Its first byte, and the one after its last."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if not size:
                return 0, 0
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize

    def laid(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.buffer, self.offset + shift, tuple(shape), tuple(strides), self.dtype)

    def expand(self, shape: Sequence[int]) -> "View":
        if shape == self.shape:
            return self
        strides = [stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.laid(shape, [0] * (len(shape) - len(strides)) + strides)

    def narrow(self, dim: int, start: int, size: int) -> "View":
        shape = list(self.shape)
        shape[dim] = size
        return self.laid(shape, self.strides, start * self.strides[dim])

    def unsqueeze(self, dim: int) -> "View":
        shape, strides = self.shape, self.strides
        return self.laid((*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:]))

    def permute(self, order: Sequence[int]) -> "View":
        return self.laid([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def on(self, memory: Tensor) -> Tensor:
        """This view as a tensor, in a buffer that starts at the first element of `memory`."""
        start = memory.storage_offset() * memory.itemsize // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device=memory.device)
        return empty.set_(memory.untyped_storage(), start + self.offset, self.shape, self.strides)


class Buffer(NamedTuple):
    size: int  # In bytes.
    is_outside: bool  # It exists before the call, as weights and arguments do.
    device: torch.device


class Call(NamedTuple):
    """`operation(*args, **dict(options))`, with views for tensors and tuples for lists."""

    operation: Any
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    outputs: tuple[View | None, ...]
    writes: tuple[View, ...]  # The arguments that it changes in place.


class Exact(float):
    """A float by which recordings can be compared: NaN equals itself, and −0 is not 0."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, float) and self.hex() == other.hex()

    def __hash__(self) -> int:
        return hash(self.hex())


def mapped(value: Any, change: Callable[[View], Any]) -> Any:
    """The arguments of a call, with each view changed."""
    if type(value) is View:
        return change(value)
    if type(value) is tuple:
        return tuple([mapped(each, change) for each in value])
    return float(value) if type(value) is Exact else value


def views_in(value: Any) -> Iterator[View]:
    if type(value) is View:
        yield value
    elif type(value) is tuple:
        for each in value:
            yield from views_in(each)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def may_overlap(a: View, b: View) -> bool:
    """False only if the two share no byte. Different columns of one matrix are told apart."""
    (a_low, a_high), (b_low, b_high) = a.span(), b.span()
    if a.buffer != b.buffer or a_high <= b_low or b_high <= a_low:
        return False
    for row in a.strides if a.dtype is b.dtype else ():
        if row > 1:
            (a_low, a_high), (b_low, b_high) = _columns(a, row), _columns(b, row)
            if max(a_high, b_high) <= row and (a_high <= b_low or b_high <= a_low):
                return False
    return True


def _columns(view: View, row: int) -> tuple[int, int]:
    """The range of columns that `view` touches, if its buffer is read as rows of `row` elements."""
    first = view.offset % row
    reach = sum((size - 1) * (stride % row) for size, stride in zip(view.shape, view.strides, strict=True))
    return first, first + reach + 1
