"""A recording that can be replayed: a program, the memory that it runs on, and the tests of whether it still holds."""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from canter.capturing.recording.arrays import as_tensor
from canter.capturing.recording.recorder import Recording
from canter.capturing.recording.tape import PLAIN, bytes_of
from canter.capturing.recording.trees import Leaves
from canter.capturing.running.gradients import Gradients
from canter.capturing.running.graphs import Graphed, on_device
from canter.capturing.running.guard import Guard
from canter.capturing.running.program import MachineCode, Memory, Program
from canter.capturing.running.runtime import runtime, words
from canter.capturing.running.tensors import Tensors
from canter.capturing.views import View

_pointer = Tensor.data_ptr


class Plan:
    """`programs` holds those of earlier recordings. One that made the same calls is used again.

    Outside memory is of two kinds. Passing buffers, such as the arguments, come with each call. Lasting ones,
    such as the weights, are kept alive by the plan, which holds only while their tensors stay where they are.
    """

    def __init__(self, recording: Recording, programs: dict[Any, Any]) -> None:
        tape, watch, given = recording.tape, recording.watch, recording.given
        gradients = [view for _, view in recording.gradients if view]
        kept, lent = (*recording.outputs, *gradients), frozenset(view.buffer for view in gradients)
        key = tuple(tape.calls), tuple(tape.buffers), kept, lent, torch.is_inference_mode_enabled()
        if (program := programs.get(key)) is None:
            kind = Graphed if on_device(tape.buffers) else Program
            program = programs[key] = kind(tape.calls, tape.buffers, kept, lent, tape.places)
        self.program, self.seconds, self.calls = program, [0.0] * len(program.pieces), 0
        self._conditions, self._schedulers = recording.numbers.conditions, recording.monitor.schedulers
        self._result, self._stores, self._form = recording.result, recording.stores, recording.form
        self._feeds = [(formula, tensor.numpy()) for formula, tensor in recording.numbers.feeds]
        self._arguments, self._has_arrays = len(given.tensors), bool(given.arrays)
        self._readers = [self._reader(recording, place) for place in range(len(recording.outputs))]
        self._outputs, self._has_formulas = recording.outputs, recording.has_formulas
        self.needs_audits = recording.monitor.ran_users_code
        slots = {slot: value for slot, value in watch.slots.items() if slot not in given.slots}
        sizes = [(container, len(keys)) for container, keys in watch.sizes.values()]
        self.guard = Guard(slots, sizes, list(watch.digests.values()))

        used, written = tape.used_buffers() | {view.buffer for view in kept}, tape.written_buffers()
        self.gradients = Gradients(recording, used)
        self._passing = [*range(self._arguments), *self.gradients.accumulated]
        lasting = sorted(i for i in used - set(self._passing) if tape.buffers[i].is_outside)
        tensors = [bytes_of(storage) if i in lasting else None for i, storage in enumerate(tape.storages)]
        self._memory = memory = program.memory(tensors)
        fed = {tape.buffer_of(tensor) for _, tensor in recording.numbers.feeds}
        self._lasting = [(memory.tensors[i], i in written) for i in lasting if i not in fed]
        self._watch_tensors(recording, set(lasting) - fed, written)
        self._written_arguments = [place for place in range(self._arguments) if place in written]

        fresh = [i for i in self._passing if i in used and tape.buffers[i].size]
        spans = [(i, tape.buffers[i].size, i in written) for i in fresh + lasting if tape.buffers[i].size]
        self._spans, self._clashes = words([word for span in spans for word in span]), runtime().clashes
        self._overlap = ctypes.addressof(self._spans), len(fresh), len(spans), memory.table_address

    def _reader(self, recording: Recording, place: int) -> Callable[[Memory], Tensor]:
        """What is stored stays a view of outside memory, as in eager torch. A result is never overwritten."""
        view: View = recording.outputs[place]
        read, is_outside = self.program.reader(view), recording.tape.buffers[view.buffer].is_outside
        is_view = view.buffer < self._arguments or (is_outside and place >= recording.results)
        return read if is_view else lambda memory: read(memory).clone()

    def _watch_tensors(self, recording: Recording, buffers: set[int], written: set[int]) -> None:
        """An optimiser's moments are watched by their addresses alone, since nobody reshapes them."""
        tape = recording.tape
        seen = {key: tensor for key, (tensor, _) in tape.outsiders.items()} | recording.watch.known
        states = [state for step in recording.monitor.steps for state in step.optimizer.state.values()]
        moments = {id(each) for state in states for each in state.values()}
        placed = [each for each in seen.values() if type(each) in PLAIN and tape.buffer_of(each) in buffers]
        shaped = [tensor for tensor in placed if id(tensor) not in moments]
        self._written = [tensor for tensor in shaped if tape.buffer_of(tensor) in written]
        self._tensors = Tensors(placed, shaped)

    def suits(self, leaves: Leaves) -> bool:
        """Whether the function would take the same branches as when it was recorded."""
        return meets(self._conditions, leaves) and self.gradients.stand_as_recorded()

    def is_current(self) -> bool:
        return self.guard.holds() and self._tensors.stand()

    def stands(self) -> bool:
        """For a call with the numbers of the last one: whether it `suits`, and `is_current`."""
        return self.guard.holds() and self._tensors.stand() and self.gradients.stand_as_recorded()

    def agrees_with(self, other: "Plan") -> bool:
        """Whether both do the same, to the same weights and with equal constants."""
        if (self.program, self._form, len(self._lasting)) != (
            other.program,
            other._form,
            len(other._lasting),
        ):
            return False
        return all(
            mine.data_ptr() == theirs.data_ptr() or (not is_written and torch.equal(mine, theirs))
            for (mine, is_written), (theirs, _) in zip(self._lasting, other._lasting, strict=True)
        )

    def bind(self, leaves: Leaves, is_first: bool = False) -> bool:
        """Points the program at this call's tensors. False if one that it writes overlaps another."""
        memory = self._memory
        tensors = list(map(as_tensor, leaves.tensors)) if self._has_arrays else leaves.tensors
        memory.tensors[: self._arguments] = tensors
        memory.table[: self._arguments] = list(map(_pointer, tensors))
        if self.gradients.accumulated:
            self.gradients.bind(memory)
        spans, fresh, count, table = self._overlap
        return not self._clashes(spans, count if is_first else fresh, count, table)

    def run(self, leaves: Leaves, is_first: bool = False) -> Any:
        """On the first run, the recorded call has stepped the schedulers already."""
        memory, seconds = self._memory, self.seconds
        for formula, array in self._feeds:
            array[()] = formula(leaves.numbers)
        self.gradients.install(memory)
        torch._C._increment_version(self._written)  # So that autograd notices weights changing under a graph.
        for place in self._written_arguments:
            torch._C._increment_version([memory.tensors[place]])
        start = time.perf_counter()
        for place, piece in enumerate(self.program.pieces):
            piece(memory)
            end = time.perf_counter()
            seconds[place], start = end - start, end
        tensors = [read(memory) for read in self._readers]
        for buffer in self._passing:
            memory.tensors[buffer] = None
        self._stores.apply(tensors, leaves)
        for scheduler in () if is_first else self._schedulers:
            scheduler.step()
        self.calls += 1
        return self._result(tensors, leaves)

    def borrowed(self) -> Any:
        """The result on the plan's own memory, if `replay` is all that a call with the last one's numbers needs."""
        needs_python = self._stores.entries or self._stores.slots or self._schedulers or self._has_formulas
        if needs_python or self._passing or self.gradients.changes or type(self.program) is not Program:
            return None
        return self._result([self.program.reader(view)(self._memory) for view in self._outputs], Leaves())

    def replay(self) -> None:
        if self._written:
            torch._C._increment_version(self._written)
        for piece in self.program.pieces:
            piece(self._memory)

    def as_call(self) -> tuple[int, ...] | None:
        """`replay` as the address of a C function and its arguments, if it is no more. That gives 0 unless it fails."""
        pieces: Any = self.program.pieces
        is_one_call = len(pieces) == 1 and isinstance(pieces[0], MachineCode) and not self._written
        return pieces[0].as_call(self._memory) if is_one_call else None


def meets(conditions: Sequence[Any], leaves: Leaves) -> bool:
    return not conditions or all(formula(leaves.numbers) == value for formula, value in conditions)
