"""A recording as pieces that can be run: stretches of machine code, and calls of torch between them."""

import ctypes
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canter.capturing.lowering.fusion import Kernel, fuse
from canter.capturing.lowering.loops import Loops
from canter.capturing.lowering.lower import lower
from canter.capturing.lowering.products import Product, Tile, Transpose, tile_for
from canter.capturing.lowering.statements import InTorch, Statement
from canter.capturing.recording.tape import flat, is_random, name_of
from canter.capturing.running import machine
from canter.capturing.running.arena import place
from canter.capturing.running.layouts import Layout, Written, cached
from canter.capturing.running.runtime import address_of, run_together, runtime, words
from canter.capturing.views import Buffer, Call, View, mapped, views_in

# In rough nanoseconds: the least kernel that is worth sharing, and the least sum of those worth waking a thread for.
_SHARED_KERNEL, _SHARED_PIECE = 10_000, 600_000


class Memory(NamedTuple):
    """The buffers of one run, as tensors and as addresses."""

    tensors: list[Any]
    table: Any
    table_address: int
    graph: Any

    @classmethod
    def of(cls, tensors: list[Any], addresses: list[int], graph: Any = None) -> "Memory":
        table = words(addresses)
        return cls(tensors, table, ctypes.addressof(table), graph)


class Program:
    """It owns the memory of all temporary buffers but `lent`. Those and the outside ones come with each run.

    `kept` is read after a run, and `places` says where in the source each call was made.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        buffers: Sequence[Buffer],
        kept: Sequence[View],
        lent: Collection[int],
        places: Sequence[str],
    ) -> None:
        cpu = machine.host()
        tile = tile_for(cpu.triple, cpu.features)
        given = buffers, kept, sorted(lent), tile
        steps, starts, size, constants, self._count = cached(calls, given, lambda: _lay_out(calls, *given))
        self._starts, data = dict(starts), bytearray.fromhex(constants)
        self._arena = torch.zeros(size + -(-len(data) // 64) * 64 + 64, dtype=torch.uint8, device="cpu")
        self._arena.numpy()[size : size + len(data)] = data
        # torch's own threads spin for a while after their work, and would fight ours for the cores.
        may_share = all(isinstance(step, Written) or _is_light(step.call) for step in steps)
        self.pieces: list[Any] = []
        for is_code, group in itertools.groupby(steps, lambda step: isinstance(step, Written)):
            if is_code:
                self.pieces.append(MachineCode(list(group), places, cpu, may_share))  # type: ignore[arg-type]
            else:
                self.pieces += [TorchCall(step, places, self) for step in group]  # type: ignore[arg-type]

    def memory(self, tensors: Sequence[Tensor | None]) -> Memory:
        """`tensors` has, for each recorded buffer that is not the program's, one that starts where it does."""
        addresses = [0 if each is None else each.data_ptr() for each in tensors]
        addresses += [0] * (self._count - len(tensors))
        base = self._arena.data_ptr()
        for buffer, start in self._starts.items():
            addresses[buffer] = base + start
        return Memory.of(list(tensors), addresses)

    def reader(self, view: View) -> Callable[[Memory], Tensor]:
        if view.buffer not in self._starts:
            return lambda memory: view.on(memory.tensors[view.buffer])
        tensor = view.on(self._arena[self._starts[view.buffer] :])
        return lambda _: tensor

    def owns(self, view: View) -> bool:
        return view.buffer in self._starts


def _lay_out(
    calls: Sequence[Call], buffers: Sequence[Buffer], kept: Sequence[View], lent: Collection[int], tile: Tile
) -> Layout:
    lowered = lower(calls, buffers, tile.lanes)
    steps = [write(kernel, lowered.buffers, tile) for kernel in fuse(lowered.items, lowered.buffers, kept)]
    uses = [
        {buffer for buffer, _ in step.links}
        if isinstance(step, Written)
        else {view.buffer for view in views_in(step.call[1:])}
        for step in steps
    ]
    sizes = {i: each.size for i, each in enumerate(lowered.buffers) if not each.is_outside and i not in lent}
    starts, size = place(sizes, [*uses, {view.buffer for view in kept}])
    starts[lowered.constants_buffer] = size
    return Layout(steps, list(starts.items()), size, lowered.constants.hex(), len(lowered.buffers))


def write(kernel: Kernel, buffers: Sequence[Buffer], tile: Tile) -> Written | InTorch:
    last = kernel.statements[-1]
    if isinstance(last, InTorch):
        return last
    for statement in *kernel.statements, *(kernel.epilogue.statements if kernel.epilogue else ()):
        _check_bounds(statement, buffers)  # type: ignore[arg-type]
    writer: Any
    if last.kind == "product":
        writer, cost = Product(kernel, tile), last.target.numel * (last.sources[0].shape[2] + 4) / 40
    elif last.kind == "transpose":
        writer, cost = Transpose(last, tile), last.target.numel / 6
    else:
        writer = Loops(kernel, tile.lanes)
        cost = max(kernel.cuts) * (len(writer.code.links) + writer.length / 4) / 16
    return Written(writer.code.text(), list(writer.code.links), writer.parts, cost, writer.failures)


def _check_bounds(statement: Statement, buffers: Sequence[Buffer]) -> None:
    """A fault in a rule must be an error, and never a stray read or write."""
    for view in statement.target, *statement.sources, statement.reach or statement.target:
        low, high = view.span()
        if low < 0 or high > buffers[view.buffer].size:
            raise AssertionError(f"canter.capture made {view} on {buffers[view.buffer].size} bytes.")


def _is_light(call: Call) -> bool:
    return is_random(call.operation) or all(view.numel < 2**15 for view in views_in(call[1:]))


class MachineCode:
    def __init__(
        self, kernels: list[Written], places: Sequence[str], cpu: machine.Cpu, may_share: bool
    ) -> None:
        self._failures, self._places = [kernel.failures for kernel in kernels], places
        self._links = [words([word for link in kernel.links for word in link]) for kernel in kernels]
        costs = [kernel.cost * (kernel.parts > 1 and kernel.cost >= _SHARED_KERNEL) for kernel in kernels]
        self._is_shared = may_share and sum(costs) >= _SHARED_PIECE
        functions = machine.addresses([kernel.text for kernel in kernels], cpu)
        steps = zip(
            functions,
            map(ctypes.addressof, self._links),
            (k.parts for k in kernels),
            map(bool, costs),
            strict=True,
        )
        self._steps = words([word for step in steps for word in step])
        self._address, self._count, self._run = ctypes.addressof(self._steps), len(kernels), runtime().run

    def __call__(self, memory: Memory) -> None:
        if self._is_shared:
            code = run_together(self._address, self._count, memory.table_address, torch.get_num_threads())
        else:
            code = self._run(self._address, self._count, memory.table_address, 0, 1)
        if code:
            kind, message, position = self._failures[code // 256][code % 256 - 1]
            raise kind(f"{message}, at {self._places[position]}")

    def as_call(self, memory: Memory) -> tuple[int, ...] | None:
        call = address_of(self._run), self._address, self._count, memory.table_address, 0, 1
        return None if self._is_shared else call

    def __str__(self) -> str:
        threads = torch.get_num_threads() if self._is_shared else 1
        return f"machine code: {self._count} kernels on {threads} thread{'s' * (threads > 1)}"


class TorchCall:
    def __init__(self, step: InTorch, places: Sequence[str], program: Program) -> None:
        self.step, self._place = step, places[step.position]
        operation, args, options, outputs, writes = step.call
        outputs = tuple(None if view in writes else view for view in outputs)
        if name_of(operation) in ("mm", "bmm", "addmm", "baddbmm") and outputs[0]:  # Saves a large copy.
            operation, options, outputs = (
                getattr(torch, name_of(operation)),
                (*options, ("out", outputs[0])),
                (),
            )
        elif is_random(operation) and writes and hasattr(Tensor, operation._opname):  # Quicker to call.
            operation = getattr(Tensor, operation._opname) if writes == args[:1] else operation
        self._operation, self._operands = operation, (args, options, outputs)
        self._readers = {view: program.reader(view) for view in views_in(self._operands)}
        self._fixed = self._bound(None) if all(map(program.owns, self._readers)) else None

    def _bound(self, memory: Any) -> tuple[Any, dict[str, Any], Any]:
        args, options, outputs = mapped(self._operands, lambda view: self._readers[view](memory))
        return args, dict(options), outputs if any(self._operands[2]) else None

    def __call__(self, memory: Memory) -> None:
        args, options, outputs = self._fixed or self._bound(memory)
        results = self._operation(*args, **options)
        if outputs:
            for target, result in zip(outputs, flat(results), strict=True):
                if target is not None:
                    if target.shape != result.shape:
                        raise RuntimeError(f"{self} gave another shape than when it was recorded.")
                    target.copy_(result)

    def __str__(self) -> str:
        return f"torch: {name_of(self.step.call.operation)} ({self.step.reason}), at {self._place}"
