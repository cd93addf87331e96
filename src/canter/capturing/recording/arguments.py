"""What a function is given while it is recorded: its arguments, in forms that can be followed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.capturing.recording.arrays import as_tensor, watched
from canter.capturing.recording.numbers import Numbers
from canter.capturing.recording.state import Slot
from canter.capturing.recording.trees import Leaves, Substitution, entries
from canter.capturing.views import View


def leaves_of(args: Any, kwargs: dict[str, Any], slots: Sequence[Slot]) -> Leaves:
    """`slots` hold Python state that is known to change. They count as further arguments."""
    leaves = Leaves()
    leaves.add(args)
    if kwargs:
        leaves.form.append(tuple(kwargs))
        leaves.add(kwargs.values())
    if slots:
        leaves.add([slot.get() for slot in slots], counts=True)
    return leaves


class StandIns:
    """Each tensor has the same memory under a storage of its own, so the nth of them is the tape's nth buffer.

    Two arguments that share a storage today may not do so tomorrow.
    """

    def __init__(self, args: Any, kwargs: dict[str, Any], slots: Sequence[Slot], numbers: Numbers) -> None:
        self.leaves, tape = leaves_of(args, kwargs, slots), numbers.tape
        self.tensors = [_alias(as_tensor(each)) for each in self.leaves.tensors]
        self.views = [tape.view(tensor) for tensor in self.tensors]
        self.arrays = [i for i, each in enumerate(self.leaves.tensors) if type(each) is np.ndarray]
        self.given = [watched(t.numpy(), tape) if i in self.arrays else t for i, t in enumerate(self.tensors)]
        substitution = Substitution(
            self.given, map(numbers.symbol, range(len(self.leaves.numbers)), self.leaves.numbers)
        )
        self.args = [substitution.copy(each) for each in args]
        self.kwargs = {key: substitution.copy(each) for key, each in kwargs.items()}
        self.slots = {slot: (slot.get(), substitution.copy(slot.get(), counts=True)) for slot in slots}
        self.containers = substitution.containers
        self.entries = [dict(entries(each) or {}) for each in self.containers]

    def in_array(self, tensor: Tensor) -> Tensor | None:
        """`tensor` as a view of the stand-in for an array, if it lies in one."""
        for place in self.arrays:
            whole = self.tensors[place]
            offset, rest = divmod(tensor.data_ptr() - whole.data_ptr(), tensor.itemsize)
            view = View(place, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)
            if offset >= 0 and not rest and 0 < view.span()[1] <= self.views[place].span()[1]:
                return view.on(whole)
        return None


def _alias(tensor: Tensor) -> Tensor:
    view = View(0, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)  # type: ignore[arg-type]
    low, high = view.span()
    if high > tensor.untyped_storage().nbytes():
        raise RuntimeError("A tensor that was passed to a captured function has lost its memory.")
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias = empty.set_(tensor.untyped_storage()[low:high], 0, view.shape, view.strides)
    return torch._neg_view(alias) if tensor.is_neg() else alias.conj() if tensor.is_conj() else alias
