"""Drops the statements that nothing needs, and joins the others into kernels of one loop each.

The statements are taken last to first. Each joins the first kernel that depends on it, if both touch the same
elements in the same order. A value that no other kernel reads then never reaches memory.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from canter.capturing.lowering.ir import Code
from canter.capturing.lowering.statements import InTorch, Statement
from canter.capturing.views import Buffer, View, may_overlap, views_in

_LONGEST_KERNEL = 96
_LONGEST_EPILOGUE = 8  # In instructions, which are repeated for each vector of a tile.
_LOOPS = ("map", "take", "reduce", "put")


@dataclass(eq=False)
class Kernel:
    """Only its last statement may be other than a map or a take."""

    rank: int  # The number of kernels after it.
    statements: list[Statement | InTorch] = field(default_factory=list)
    stored: set[View] = field(default_factory=set)
    cuts: frozenset[int] = frozenset()  # For each loop, the number of elements within it.
    epilogue: "Kernel | None" = None  # Maps that a product does on its tiles, while those are in registers.


def fuse(
    statements: Sequence[Statement | InTorch], buffers: Sequence[Buffer], kept: Iterable[View]
) -> list[Kernel]:
    """`kept` is read after the last kernel."""
    fusion = _Fusion(buffers)
    for view in kept:
        fusion.unwritten[view.buffer].append((view, None))
    for statement in reversed(statements):
        is_loop = isinstance(statement, Statement) and statement.kind in _LOOPS
        fusion.add(_in_loop_order(statement) if is_loop else statement)
    for kernel in fusion.kernels:
        kernel.statements.reverse()
    kernels: list[Kernel] = []
    for kernel in reversed(fusion.kernels):
        if (
            kernels
            and not kernels[-1].epilogue
            and (epilogue := _as_epilogue(kernels[-1].statements[-1], kernel))
        ):
            kernels[-1].epilogue = epilogue
            if all(reader is kernel for reader in fusion.readers[kernels[-1]]):
                kernels[-1].stored.clear()
        else:
            kernels.append(kernel)
    return kernels


def _as_epilogue(product: Any, kernel: Kernel) -> Kernel | None:
    """`kernel` in the shape of the product's result, if it is a few cheap maps over that in the same order."""
    maps: list[Any] = kernel.statements
    if getattr(product, "kind", "") != "product" or not all(
        getattr(each, "kind", "") == "map" for each in maps
    ):
        return None
    out, shaped = product.target, {}
    for view in {view for each in maps for view in (each.target, *each.sources)}:
        if view.shape != (out.numel,) or view.strides not in ((0,), (1,)):
            return None
        shaped[view] = view.laid(out.shape, out.strides if view.strides == (1,) else (0, 0, 0))
    is_dense = out.span()[1] - out.span()[0] == out.numel * out.dtype.itemsize
    is_apart = all(view == out or not may_overlap(view, out) for view in shaped.values()) and not any(
        may_overlap(each.target, source) for each in maps for source in product.sources
    )
    if not (is_dense and out.strides[2] == 1 and is_apart and out in shaped.values()) or any(
        each.failure for each in maps
    ):
        return None
    code = Code()
    for each in maps:
        each.formula(*(code.constant(0, source.dtype, 1) for source in each.sources))
    if code.count > _LONGEST_EPILOGUE:
        return None
    moved = [
        each._replace(target=shaped[each.target], sources=tuple(map(shaped.get, each.sources)))
        for each in maps
    ]
    return Kernel(kernel.rank, moved, {shaped[view] for view in kernel.stored})


class _Fusion:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = buffers
        self.kernels: list[Kernel] = []
        # By buffer: every later use as (view, kernel, writes, goes element by element), and the open reads.
        self.uses: dict[int, list[tuple[View, Kernel, bool, bool]]] = collections.defaultdict(list)
        self.unwritten: dict[int, list[tuple[View, Kernel | None]]] = collections.defaultdict(list)
        self.readers: dict[
            Kernel, list[Kernel | None]
        ] = {}  # Of each kernel's first result. None is the caller.
        self.first_check = self.first_effect = -1

    def add(self, statement: Statement | InTorch) -> None:
        uses = _uses(statement)
        written = [view for view, writes, _ in uses if writes]
        has_effect = any(self.buffers[view.buffer].is_outside for view in written)
        may_fail = isinstance(statement, InTorch) or statement.failure is not None
        readers = [
            kernel for view in written for read, kernel in self.unwritten[view.buffer] if _meet(read, view)
        ]
        if not (readers or has_effect or may_fail):
            return
        # An error must leave the weights as eager torch would: changed by what came before it, and no more.
        barrier = max(self.first_effect if may_fail else -1, self.first_check if has_effect else -1)
        kernel = self._kernel_for(statement, uses, barrier)
        kernel.statements.append(statement)
        self.readers[kernel] = readers
        if has_effect or any(reader is not kernel for reader in readers):
            kernel.stored.update(written)
        self.first_check = max(self.first_check, kernel.rank if may_fail else -1)
        self.first_effect = max(self.first_effect, kernel.rank if has_effect else -1)
        if isinstance(statement, Statement) and statement.kind != "put":
            self._close_reads(statement.target)
        for view, writes, is_elementwise in uses:
            self.uses[view.buffer].append((view, kernel, writes, is_elementwise))
            if not writes:
                self.unwritten[view.buffer].append((view, kernel))

    def _kernel_for(
        self, statement: Statement | InTorch, uses: list[tuple[View, bool, bool]], barrier: int
    ) -> Kernel:
        first = -1
        for view, writes, is_elementwise in uses:
            for other, kernel, other_writes, other_is_elementwise in reversed(self.uses[view.buffer]):
                if (writes or other_writes) and kernel.rank > barrier and _meet(view, other):
                    first = max(first, kernel.rank)
                    if not (is_elementwise and other_is_elementwise and view == other):
                        barrier = kernel.rank
        cuts: frozenset[int] = frozenset()
        if isinstance(statement, Statement) and statement.kind in _LOOPS:
            cuts = cuts.union(*(_cuts(view.shape) for view in (statement.target, *statement.sources)))
            if first > barrier and statement.kind in ("map", "take") and _fits(self.kernels[first], cuts):
                self.kernels[first].cuts |= cuts
                return self.kernels[first]
        self.kernels.append(Kernel(len(self.kernels), cuts=cuts))
        return self.kernels[-1]

    def _close_reads(self, target: View) -> None:
        """What is read of `target` comes from this statement, and from none before it."""
        elements = math.prod(
            size for size, stride in zip(target.shape, target.strides, strict=True) if stride
        )
        is_whole = elements * target.dtype.itemsize == self.buffers[target.buffer].size
        reads = self.unwritten[target.buffer]
        reads[:] = [] if is_whole else [read for read in reads if read[0] != target]


def _uses(statement: Statement | InTorch) -> list[tuple[View, bool, bool]]:
    """Each view, whether it is written, and whether element by element in the order of the loop."""
    if isinstance(statement, InTorch):
        call = statement.call
        reads = [(view, False, False) for view in views_in((call.args, call.options))]
        return reads + [(view, True, False) for view in views_in((call.outputs, call.writes))]
    kind, _, target, sources, _, reach = statement
    if kind == "take" and reach:
        return [(target, True, True), (sources[0], False, True), (reach, False, False)]
    reads = [(view, False, kind in _LOOPS) for view in sources]
    if kind == "put" and reach:
        return [(reach, True, False), (reach, False, False), *reads]
    return [(target, True, kind == "map"), *reads]


def _meet(a: View, b: View) -> bool:
    return a == b or may_overlap(a, b)


def _fits(kernel: Kernel, cuts: frozenset[int]) -> bool:
    last = kernel.statements[0]
    if not kernel.cuts or max(cuts) != max(kernel.cuts) or len(kernel.statements) >= _LONGEST_KERNEL:
        return False
    if isinstance(last, Statement) and last.kind in ("reduce", "put"):
        return cuts <= kernel.cuts  # Their loops stay their own, so that no sum depends on what was fused.
    both = sorted(cuts | kernel.cuts)
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(both))


@functools.lru_cache(maxsize=1024)
def _cuts(shape: tuple[int, ...]) -> frozenset[int]:
    return frozenset(math.prod(shape[dim:]) for dim in range(len(shape) + 1))


def _in_loop_order(statement: Any) -> Statement:
    """With the largest strides outermost, and each view in as few dimensions as it allows."""
    leader = statement.sources[-1] if statement.kind in ("reduce", "put") else statement.target
    order = _order(leader.shape, leader.strides)
    target, *sources = [
        View(view.buffer, view.offset, *_merged(view.shape, view.strides, order), view.dtype)
        for view in (statement.target, *statement.sources)
    ]
    return statement._replace(target=target, sources=tuple(sources))


@functools.lru_cache(maxsize=1024)
def _order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    return tuple(
        dims if any(not strides[dim] for dim in dims) else sorted(dims, key=lambda dim: -abs(strides[dim]))
    )


@functools.lru_cache(maxsize=4096)
def _merged(
    shape: tuple[int, ...], strides: tuple[int, ...], order: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes: list[int] = []
    steps: list[int] = []
    for dim in order:
        if steps and steps[-1] == shape[dim] * strides[dim]:
            sizes[-1], steps[-1] = sizes[-1] * shape[dim], strides[dim]
        else:
            sizes.append(shape[dim])
            steps.append(strides[dim])
    return tuple(sizes), tuple(steps)
