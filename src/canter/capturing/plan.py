"""A recording that can be replayed: a program, the memory that it runs on, and the tests of whether it still holds."""

import ctypes
import operator
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from canter.capturing.recording.arrays import as_tensor
from canter.capturing.recording.recorder import Recording
from canter.capturing.recording.state import Guard
from canter.capturing.recording.tape import PLAIN, bytes_of
from canter.capturing.recording.trees import Leaves
from canter.capturing.running.graphs import Graphed
from canter.capturing.running.program import Program
from canter.capturing.running.runtime import runtime, words
from canter.capturing.views import View

_pointer, _grad = Tensor.data_ptr, operator.attrgetter("grad")
_shape_and_flag = operator.attrgetter("shape", "requires_grad")


class Plan:
    """`programs` holds those of earlier recordings. One that made the same calls is used again."""

    def __init__(self, recording: Recording, programs: dict[Any, Any]) -> None:
        tape, watch, given = recording.tape, recording.watch, recording.given
        self.conditions, self.result, self.stores = (
            recording.numbers.conditions,
            recording.result,
            recording.stores,
        )
        self.schedulers, self.form, self.calls = recording.monitor.schedulers, recording.form, 0
        self._feeds = [(formula, tensor.numpy()) for formula, tensor in recording.numbers.feeds]
        self._arguments, self._has_arrays = len(given.tensors), bool(given.arrays)
        kept = (*recording.outputs, *(view for _, view in recording.gradients if view))
        lent = frozenset(view.buffer for _, view in recording.gradients if view)
        key = tuple(tape.calls), tuple(tape.buffers), kept, lent, torch.is_inference_mode_enabled()
        if (program := programs.get(key)) is None:
            kind = Program if all(buffer.device.type == "cpu" for buffer in tape.buffers) else Graphed
            program = programs[key] = kind(tape.calls, tape.buffers, kept, lent, tape.places)
        self.program = program
        self.seconds = [0.0] * len(program.pieces)

        used, written = tape.used_buffers() | {view.buffer for view in kept}, tape.written_buffers()
        self._gradients = _Gradients(recording, used)
        passing = [*range(self._arguments), *self._gradients.accumulated]
        lasting = [
            i for i, each in enumerate(tape.buffers) if each.is_outside and i in used and i not in passing
        ]
        tensors: list[Tensor | None] = [None] * len(tape.buffers)
        for buffer in lasting:
            tensors[buffer] = bytes_of(tape.storages[buffer])
        self._memory = program.memory(tensors)
        self._passing = passing
        fed = {tape.view(tensor).buffer for _, tensor in recording.numbers.feeds} if self._feeds else set()
        self._lasting = [
            (tensors[buffer], buffer in tape.constants or buffer in fed)
            for buffer in lasting
            if buffer not in fed
        ]

        def is_lasting(tensor: Any) -> bool:
            return type(tensor) in PLAIN and tape.buffer_of(tensor) in lasting

        seen = {key: tensor for key, (tensor, _) in tape.outsiders.items()} | watch.known
        self._tensors = [tensor for tensor in seen.values() if is_lasting(tensor)]
        moments = {
            id(each)
            for step in recording.monitor.steps
            for state in step.optimizer.state.values()
            for each in state.values()
        }
        self._shaped = [
            tensor
            for tensor in self._tensors
            if id(tensor) not in moments and tape.buffer_of(tensor) not in fed
        ]
        self._versioned = [tensor for tensor in self._shaped if tape.buffer_of(tensor) in written]
        self._written_arguments = [place for place in range(self._arguments) if place in written]
        self._layout = self._present_layout()
        slots = {slot: value for slot, value in watch.slots.items() if slot not in given.slots}
        sizes = [(container, len(keys)) for container, keys in watch.sizes.values()]
        self.guard = Guard(slots, sizes, list(watch.digests.values()))

        sized = [[i for i in group if i in used and tape.buffers[i].size] for group in (passing, lasting)]
        self._spans = words(
            [word for i in sized[0] + sized[1] for word in (i, tape.buffers[i].size, i in written)]
        )
        self._clashes, count = runtime().clashes, len(self._spans) // 3
        self._clash_arguments = (
            ctypes.addressof(self._spans),
            len(sized[0]),
            count,
            self._memory.table_address,
        )
        self._readers = [
            self._reader(view, place < recording.results, tape.buffers)
            for place, view in enumerate(recording.outputs)
        ]

    def _reader(self, view: View, is_result: bool, buffers: Sequence[Any]) -> Any:
        """What is stored stays a view of outside memory, as in eager torch. A result is never overwritten later."""
        read = self.program.reader(view)
        is_view = view.buffer < self._arguments or (buffers[view.buffer].is_outside and not is_result)
        return read if is_view else lambda memory: read(memory).clone()

    def _present_layout(self) -> tuple[list[Any], ...]:
        shaped = self._shaped
        return (
            list(map(_pointer, self._tensors)),
            list(map(_shape_and_flag, shaped)),
            list(map(Tensor.stride, shaped)),
        )

    def suits(self, leaves: Leaves) -> bool:
        """Whether the function would take the same branches as when it was recorded."""
        return meets(self.conditions, leaves) and self._gradients.stand_as_recorded()

    def is_current(self) -> bool:
        return self.guard.holds() and self._present_layout() == self._layout

    def agrees_with(self, other: "Plan") -> bool:
        if (
            self.program is not other.program
            or self.form != other.form
            or len(self._feeds) != len(other._feeds)
        ):
            return False
        pairs = zip(self._lasting, other._lasting, strict=False)
        return all(
            a.data_ptr() == b.data_ptr() or (not self._is_weight(a) and torch.equal(a, b))
            for (a, _), (b, _) in pairs
        )

    def _is_weight(self, memory: Tensor) -> bool:
        return any(tensor.untyped_storage().data_ptr() == memory.data_ptr() for tensor in self._versioned)

    def bind(self, leaves: Leaves, is_first: bool = False) -> bool:
        """Points the program at this call's tensors. False if some that it writes overlap others."""
        memory, tensors = (
            self._memory,
            list(map(as_tensor, leaves.tensors)) if self._has_arrays else leaves.tensors,
        )
        memory.tensors[: self._arguments] = tensors
        memory.table[: self._arguments] = list(map(_pointer, tensors))
        self._gradients.bind(memory)
        spans, fresh, count, table = self._clash_arguments
        return not self._clashes(spans, count if is_first else fresh, count, table)

    def run(self, leaves: Leaves, is_first: bool = False) -> Any:
        """On the first run, the recorded call has stepped the schedulers already."""
        memory, numbers = self._memory, leaves.numbers
        for formula, array in self._feeds:
            array[()] = formula(numbers)
        self._gradients.install(memory)
        written = self._versioned + [memory.tensors[place] for place in self._written_arguments]
        torch.autograd.graph.increment_version(
            written
        )  # So that autograd notices weights changing under a graph.
        start = time.perf_counter()
        for place, piece in enumerate(self.program.pieces):
            piece(memory)
            end = time.perf_counter()
            self.seconds[place], start = end - start, end
        tensors = [read(memory) for read in self._readers]
        for buffer in self._passing:
            memory.tensors[buffer] = None
        self.stores.apply(tensors, leaves)
        for scheduler in () if is_first else self.schedulers:
            scheduler.step()
        self.calls += 1
        return self.result(tensors, leaves)


def meets(conditions: Sequence[Any], leaves: Leaves) -> bool:
    numbers = leaves.numbers
    for formula, value in conditions:  # noqa: SIM110 - A generator would cost more than the tests.
        if formula(numbers) != value:
            return False
    return True


class _Gradients:
    """The `.grad`s that a call finds, and those that it leaves."""

    def __init__(self, recording: Recording, used: set[int]) -> None:
        tape = recording.tape
        self._weights = [weight for weight, _ in tape.gradients.values()]
        self._kinds = [type(gradient) for _, gradient in tape.gradients.values()]
        found = [
            (w, g, tape.buffer_of(g))
            for w, g in tape.gradients.values()
            if g is not None and tape.buffer_of(g) in used
        ]
        # One that has its memory to itself may be another tensor on each call, as an argument may.
        self.accumulated: dict[int, tuple[Tensor, Any]] = {}
        self._fixed: list[tuple[Tensor, Tensor]] = []
        for weight, gradient, buffer in found:
            is_whole = tape.view(gradient).span() == (0, tape.buffers[buffer].size)
            if (
                is_whole
                and id(gradient) not in recording.watch.known
                and [each[2] for each in found].count(buffer) == 1
            ):
                self.accumulated[buffer] = weight, _form(gradient)
            else:
                self._fixed.append((weight, gradient))
        self._cleared = [weight for weight, view in recording.gradients if view is None]
        self._owners = [weight for weight, view in recording.gradients if view]
        self._views = [view for _, view in recording.gradients if view]
        self._buffers = {view.buffer: tape.buffers[view.buffer] for view in self._views}
        self._tensors: list[Tensor] = []
        self._storages: list[int] = []
        self._holders: Any = None

    def stand_as_recorded(self) -> bool:
        if list(map(type, map(_grad, self._weights))) != self._kinds:
            return False
        return not (self._fixed or self.accumulated) or (
            all(weight.grad is gradient for weight, gradient in self._fixed)
            and all(_form(weight.grad) == form for weight, form in self.accumulated.values())
        )

    def bind(self, memory: Any) -> None:
        for buffer, (weight, _) in self.accumulated.items():
            memory.tensors[buffer] = gradient = weight.grad.detach()  # type: ignore[union-attr]
            memory.table[buffer] = gradient.data_ptr()

    def install(self, memory: Any) -> None:
        """The same tensors serve every call, unless somebody still holds one from the last."""
        for weight in self._cleared:
            weight.grad = None
        if not all(map(operator.is_, map(_grad, self._owners), self._tensors)):
            self._assign()
        if self._owners and self._present_holders() != self._holders:
            for buffer, (size, _, device) in self._buffers.items():
                memory.tensors[buffer] = torch.zeros(size, dtype=torch.uint8, device=device)
                memory.table[buffer] = memory.tensors[buffer].data_ptr()
            self._tensors = [view.on(memory.tensors[view.buffer]) for view in self._views]
            self._storages = [memory.tensors[buffer].untyped_storage()._cdata for buffer in self._buffers]
            self._assign()
            self._holders = self._present_holders()

    def _assign(self) -> None:
        for weight, gradient in zip(self._owners, self._tensors, strict=False):
            weight.grad = gradient

    def _present_holders(self) -> tuple[list[int], ...]:
        tensors = self._tensors
        uses = list(map(torch._C._storage_Use_Count, self._storages))
        return list(map(sys.getrefcount, tensors)), list(map(_pointer, tensors)), uses


def _form(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.layout is torch.strided and tensor.stride(), tensor.dtype, tensor.device
