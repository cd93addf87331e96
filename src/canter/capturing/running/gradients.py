"""The `.grad`s that a replay finds, and those that it leaves."""

import operator
import sys
from typing import Any

import torch
from torch import Tensor

from canter.capturing.recording.recorder import Recording
from canter.capturing.running.program import Memory

_grad = operator.attrgetter("grad")


class Gradients:
    def __init__(self, recording: Recording, used: set[int]) -> None:
        tape = recording.tape
        seen = list(tape.gradients.values()) if tape.went_backward or tape.saw_gradients else []
        self._weights, self._kinds = [weight for weight, _ in seen], [type(gradient) for _, gradient in seen]
        found: list[tuple[Tensor, Tensor, Any]] = [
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
        self.changes = bool(recording.gradients)  # Whether a call leaves other `.grad`s than it found.

    def stand_as_recorded(self) -> bool:
        if self._weights and list(map(type, map(_grad, self._weights))) != self._kinds:
            return False
        return not (self._fixed or self.accumulated) or (
            all(weight.grad is gradient for weight, gradient in self._fixed)
            and all(_form(weight.grad) == form for weight, form in self.accumulated.values())
        )

    def bind(self, memory: Memory) -> None:
        for buffer, (weight, _) in self.accumulated.items():
            memory.tensors[buffer] = gradient = weight.grad.detach()  # type: ignore[union-attr]
            memory.table[buffer] = gradient.data_ptr()

    def install(self, memory: Memory) -> None:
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
        return list(map(sys.getrefcount, tensors)), list(map(Tensor.data_ptr, tensors)), uses


def _form(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.layout is torch.strided and tensor.stride(), tensor.dtype, tensor.device
