"""Writes the nest of loops of a fused kernel. One of them goes a vector at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from canter.capturing.lowering import maths
from canter.capturing.lowering.fusion import Kernel
from canter.capturing.lowering.ir import Code, Lanes
from canter.capturing.lowering.statements import Failure, Statement
from canter.capturing.views import View

# The operator of each reduction, and the value that it starts from.
_REDUCTIONS: dict[str, tuple[Callable[[Lanes, Lanes], Lanes], float]] = {
    "sum": (Lanes.__add__, 0),
    "prod": (Lanes.__mul__, 1),
    "max": (maths.maximum, -math.inf),
    "min": (maths.minimum, math.inf),
}
_LONGEST_FLOAT32_SUM = 2048  # Longer ones are added up in float64, so that rounding does not pile up.


class Loops:
    """`parts` is the number of shares into which threads may cut the work, without changing any result."""

    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.code = Code()
        self.statements: list[Any] = list(kernel.statements)
        self.stored = kernel.stored
        self.failures: list[Failure] = [each.failure for each in self.statements if each.failure]
        cuts = sorted(kernel.cuts, reverse=True)
        self.shape = [outer // inner for outer, inner in itertools.pairwise(cuts)] or [1]
        views = {view for each in self.statements for view in (each.target, *each.sources)}
        self.strides = {view: _strides_in(self.shape, view) for view in views}
        self.index: list[int | str] = [0] * len(self.shape)
        last = self.statements[-1]
        dims = range(len(self.shape))
        self.reduced = [dim for dim in dims if last.kind == "reduce" and not self.strides[last.target][dim]]
        self.vector, self.width = self._vector_loop(last, lanes)
        self.kept = sorted(
            (dim for dim in dims if dim not in self.reduced), key=lambda dim: dim == self.vector
        )
        self.parts, self.length = 1, 0  # The second counts the body's instructions.
        if self.kept and last.kind != "put":
            self.parts = -(-self.shape[self.kept[0]] // (self.width if self.kept[0] == self.vector else 1))
        for width in self._nest(self.kept, 1, is_shared=self.parts > 1):
            if last.kind == "reduce":
                self._reduce(last, width)
            else:
                self._body(width)

    def _vector_loop(self, last: Statement, lanes: int) -> tuple[int, int]:
        """The cheapest dimension to take a vector at a time, and the vector's width."""
        counted = [last] if last.kind in ("reduce", "put") else self.statements
        views = {view for each in counted for view in each.sources} - {each.target for each in counted}
        views |= self.stored if last.kind not in ("reduce", "put") else {last.target}

        def cost(dim: int) -> float:
            size, width = self.shape[dim], min(self.shape[dim], lanes)
            moves = sum(1 if self.strides[view][dim] in (0, 1) else width for view in views)
            joins = 6 / math.ceil(size / width) if dim in self.reduced else 0
            return math.ceil(size / width) / size * (2 + 2 * len(counted) + moves + joins)

        dim = min(reversed(range(len(self.shape))), key=cost)
        if last.kind == "put":  # Lanes with offsets of their own could meet in one element.
            return dim, 1 if self.strides[last.sources[0]][dim] else lanes
        is_streaming = all(self.strides[view][dim] in (0, 1) for view in views)
        if last.kind == "reduce" and is_streaming:  # Several sums side by side hide an addition's latency.
            return dim, lanes * (2 if dim in self.reduced and self.shape[dim] < 16 * lanes else 4)
        return dim, lanes * (
            2 if is_streaming and len(counted) <= 4 and self.shape[dim] % (2 * lanes) == 0 else 1
        )

    def _nest(self, dims: Sequence[int], width: int, is_shared: bool = False) -> Iterator[int]:
        """Opens the loops, and yields the vector's width for each copy of their body: whole vectors, then the rest."""
        if not dims:
            yield width
            return
        code, dim = self.code, dims[0]
        step = self.width if dim == self.vector else 1
        whole, rest = divmod(self.shape[dim], step)
        if whole:
            stop = code.call("i64", "llvm.smin.i64", "i64 %end", f"i64 {whole}") if is_shared else whole
            with code.loop("%begin" if is_shared else 0, stop) as count:
                self.index[dim] = code.emit(f"mul nsw i64 {count}, {step}")
                yield from self._nest(dims[1:], step if dim == self.vector else width)
        if rest:
            self.index[dim] = whole * step
            with code.only_if(f"icmp sgt i64 %end, {whole if is_shared else 0}"):
                yield from self._nest(dims[1:], rest)

    def _body(self, width: int) -> Callable[[View], Lanes]:
        """Writes the statements at the present index, and returns a reader of their values."""
        values: dict[View, Lanes] = {}
        start = self.code.count

        def read(view: View) -> Lanes:
            if view not in values:
                values[view] = self.code.load(self._address(view), view.dtype, width, self._step(view))
            return values[view]

        written = {}
        for kind, formula, target, sources, failure, _ in self.statements:
            if kind == "put":
                self._put(target, read(sources[0]), read(sources[1]), formula)
            elif kind != "reduce":
                value: Any = (
                    self._take(sources, read(sources[0])) if kind == "take" else formula(*map(read, sources))
                )
                if failure:
                    value, is_valid = value
                    self._check(is_valid, failure)
                values[target] = written[target] = value.to(target.dtype)
        self.length = self.code.count - start
        for target, value in written.items():
            if target in self.stored:
                self.code.store(value, self._address(target), self._step(target), is_update=True)
        return read

    def _reduce(self, statement: Statement, width: int) -> None:
        code, target, (source,) = self.code, statement.target, statement.sources
        join, start = _REDUCTIONS[statement.formula]
        is_across = self.vector in self.reduced
        width = min(self.width, self.shape[self.vector]) if is_across else width
        terms = math.prod(self.shape[dim] for dim in self.reduced) // (width if is_across else 1)
        dtype = torch.uint8 if target.dtype is torch.bool else target.dtype
        if not dtype.is_floating_point:
            start = min(max(start, torch.iinfo(dtype).min), torch.iinfo(dtype).max)
        elif statement.formula == "sum" and terms > _LONGEST_FLOAT32_SUM:
            dtype = torch.float64
        total = code.variable(code.constant(start, dtype, width))
        for count in self._nest(sorted(self.reduced, key=lambda dim: dim == self.vector), width):
            term = _padded(self._body(count)(source).to(target.dtype).to(dtype), width, start)
            code.store(join(code.load(total, dtype, width), term), total)
        result = code.load(total, dtype, width)
        while is_across and result.width > 1:
            half = -(-result.width // 2)
            result = join(
                result.shuffle(range(half)), _padded(result.shuffle(range(half, result.width)), half, start)
            )
        code.store(result.to(target.dtype), self._address(target), self._step(target))

    def _take(self, sources: Sequence[View], offsets: Lanes) -> Lanes:
        code, table = self.code, sources[1]
        base, size, step = self._address(table), table.dtype.itemsize, self._step(table)
        if not self._step(sources[0]):
            return code.load(code.moved(base, offsets.lane(0), size), table.dtype, offsets.width, step)
        starts = [code.moved(base, lane, step * size) for lane in range(offsets.width)]
        return code.gather(
            [code.moved(at, offsets.lane(i), size) for i, at in enumerate(starts)], table.dtype
        )

    def _put(self, target: View, offsets: Lanes, value: Lanes, accumulates: bool) -> None:
        place = self.code.moved(self._address(target), offsets.lane(0), target.dtype.itemsize)
        value = value.to(target.dtype)
        if accumulates:
            value = self.code.load(place, target.dtype, value.width, self._step(target)) + value
        self.code.store(value, place, self._step(target))

    def _check(self, is_valid: Lanes, failure: Failure) -> None:
        all_valid = self.code.call("i1", f"llvm.vector.reduce.and.v{is_valid.width}i1", is_valid)
        with self.code.only_if(f"icmp eq i1 {all_valid}, 0"):
            self.code.do(f"store i64 {self.failures.index(failure) + 1}, ptr %failed")

    def _address(self, view: View) -> str:
        return self.code.address(view, self.index, self.strides[view])

    def _step(self, view: View) -> int:
        return self.strides[view][self.vector]


def _padded(lanes: Lanes, width: int, filler: float) -> Lanes:
    return (
        lanes if lanes.width == width else lanes.shuffle([min(i, lanes.width) for i in range(width)], filler)
    )


def _strides_in(shape: Sequence[int], view: View) -> list[int]:
    """The strides of `view` once its dimensions are cut into those of `shape`."""
    strides, pairs, size, stride = [], list(zip(view.shape, view.strides, strict=True)), 1, 0
    for length in reversed(shape):
        if size == 1 and pairs:
            size, stride = pairs.pop()
        strides.append(stride)
        size, stride = size // length, stride * length
    return strides[::-1]
