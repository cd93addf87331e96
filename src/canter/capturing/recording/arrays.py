"""NumPy's arrays as arguments and results. What NumPy computes from them cannot be recorded, so it is noticed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.capturing.recording.tape import Tape

IN_NUMPY = "computes with NumPy", "Turn the array into a tensor first, with torch.as_tensor."


def as_tensor(value: Any) -> Tensor:
    if type(value) is not np.ndarray:
        return value
    return torch.from_numpy(
        value if value.flags.writeable and min(value.strides, default=0) >= 0 else value.copy()
    )


class Watched(np.ndarray):
    """An array whose numbers differ from call to call. Views of it are fine, and any read refuses the tape."""

    tape: Tape

    def __array_finalize__(self, source: Any) -> None:
        self.tape = getattr(source, "tape", None)  # type: ignore[assignment]
        if (
            self.tape
            and self.size
            and not np.may_share_memory(self.view(np.ndarray), source.view(np.ndarray))
        ):
            self.tape.refuse(*IN_NUMPY)

    def _read(self) -> np.ndarray:
        self.tape.refuse(*IN_NUMPY)
        return self.view(np.ndarray)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_plain(args), **{key: _plain(each) for key, each in kwargs.items()})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self._read()
        return function._implementation(*_plain(args), **kwargs)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return part if isinstance(part, np.ndarray) else self._read()[index]


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value._read() if isinstance(value, Watched) else value


for _name in """__setitem__ __bool__ __float__ __int__ __index__ __repr__ __str__ __format__
    __contains__ item tolist tobytes argmax argmin nonzero searchsorted dot sort fill put
    take""".split():
    setattr(
        Watched,
        _name,
        lambda self, *args, _name=_name, **kwargs: getattr(self._read(), _name)(*args, **kwargs),
    )


def watched(array: np.ndarray, tape: Tape) -> Watched:
    view = array.view(Watched)
    view.tape = tape
    return view
