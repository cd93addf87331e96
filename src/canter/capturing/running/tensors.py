"""Tests before each replay that the lasting tensors lie where they did, in the forms that they had."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from canter.capturing.running.runtime import runtime, words

_MOST_INLINE_DIMS = 5


class Tensors:
    """Asking torch takes a tenth of a microsecond for each fact. So it is asked only if a word that holds one changes.

    Of `placed`, only the addresses count. `shaped` are some of those.
    """

    def __init__(self, placed: Sequence[Tensor], shaped: Sequence[Tensor]) -> None:
        self._placed, self._shaped, self._pointers = placed, shaped, list(map(Tensor.data_ptr, placed))
        # torch.compile's own test of shapes, strides, dtypes and `requires_grad`.
        self._have_their_forms = TensorGuards(
            *shaped, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self._unchanged: Callable[[], Any] = bool

    def stand(self) -> bool:
        if self._unchanged():
            return True
        if list(map(Tensor.data_ptr, self._placed)) != self._pointers or not self._have_their_forms(
            *self._shaped
        ):
            return False
        if (offsets := _offsets()) and all(tensor.ndim <= _MOST_INLINE_DIMS for tensor in self._shaped):
            self._unchanged = _watching(offsets, self._placed, self._shaped)
        return True


class _Offsets(NamedTuple):
    """In bytes, where torch's C++ objects keep what is watched."""

    implementation: int  # In the Python object.
    storage: int  # This and the next two: in the implementation. The autograd state follows the storage.
    dims: int  # Five sizes and five strides follow.
    start: int  # The count of elements and the dtype follow.
    data: int  # In the storage.
    requires_grad: int  # In the autograd state.


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _watching(at: _Offsets, placed: Sequence[Tensor], shaped: Sequence[Tensor]) -> Callable[[], Any]:
    """Each pointer is tested before the words behind it, so none is read after it has been freed."""
    places, with_form = [], set(map(id, shaped))
    for tensor in placed:
        own = tensor._cdata
        places += [
            id(tensor) + at.implementation,
            own + at.storage,
            own + at.start,
            _word(own + at.storage) + at.data,
        ]
        if id(tensor) in with_form:
            places += [own + at.storage + 8, own + at.start + 16, own + at.dims]
            places += [own + at.dims + 8 * (first + dim) for first in (1, 6) for dim in range(tensor.ndim)]
            if autograd := _word(own + at.storage + 8):
                places.append(autograd + at.requires_grad)
    lookups, unchanged = (
        words([word for place in places for word in (0, place, 0, _word(place))]),
        runtime().unchanged,
    )
    test: Any = functools.partial(unchanged, ctypes.addressof(lookups), len(places))
    test.lookups = lookups
    return test


@functools.cache
@torch.inference_mode(False)
def _offsets() -> _Offsets | None:
    """Found by looking for known values, and then tried. With a torch that is laid out otherwise, there are none."""

    def probe() -> Tensor:
        return torch.zeros(400, dtype=torch.float32, device="cpu").as_strided((3, 3), (17, 19), 23).detach()

    def find(address: int, *values: int, within: int = 22) -> int:
        found = [_word(address + 8 * place) for place in range(within)]
        return 8 * next(
            place for place in range(within) if found[place : place + len(values)] == list(values)
        )

    tensor, plain = probe().requires_grad_(), probe()
    own, storage = tensor._cdata, tensor.untyped_storage()
    try:
        found = [
            find(id(tensor), own, within=4),
            find(own, storage._cdata),
            find(own, 2, 3, 3),
            find(own, 23, 9),
        ]
        found.append(find(storage._cdata, storage.data_ptr(), within=6))
        autograd = _word(own + found[1] + 8)
        if find(own, 17, 19) != found[2] + 48 or _word(plain._cdata + found[1] + 8) or not autograd:
            return None
        before = [_word(autograd + 8 * place) for place in range(24)]
        tensor.requires_grad_(False)
        found.append(next(8 * i for i, word in enumerate(before) if _word(autograd + 8 * i) != word))
        at = _Offsets(*found)
    except StopIteration:
        return None
    changes: list[Callable[[Tensor], object]] = [
        Tensor.t_,
        Tensor.requires_grad_,
        lambda tensor: tensor.untyped_storage().resize_(4096),
        lambda tensor: setattr(tensor, "data", tensor.view(torch.int32)),
        lambda tensor: setattr(tensor, "data", tensor[:2]),
    ]
    for change in changes:
        unchanged = _watching(at, [tensor := probe()], [tensor])
        change(tensor)
        if unchanged():
            return None
    return at
