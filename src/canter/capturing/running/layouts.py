"""A recording after all the work of lowering, which the user's cache folder keeps for the next process."""

import contextlib
import functools
import hashlib
import json
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from canter.capturing.lowering import rules
from canter.capturing.lowering.statements import Failure, InTorch
from canter.capturing.running import machine
from canter.capturing.views import Call, Exact, View
from canter.core.cache import cache_folder


class Written(NamedTuple):
    """A kernel as text, and what it needs when it runs."""

    text: str
    links: Sequence[tuple[int, int]]
    parts: int
    cost: float
    failures: Sequence[Failure]


class Layout(NamedTuple):
    """`starts` pairs buffers with their places in the arena, which ends with the `constants`."""

    steps: Sequence[Written | InTorch]
    starts: Sequence[tuple[int, int]]
    size: int
    constants: str  # In hexadecimal.
    buffers: int


_KINDS = {kind.__name__: kind for kind in (Layout, Written, InTorch, Failure, Call, View, Exact)}
_ERRORS = {kind.__name__: kind for kind in (RuntimeError, ValueError, IndexError, rules.IndexOutOfRange)}


def cached(calls: Sequence[Call], rest: Any, make: Callable[[], Layout]) -> Layout:
    """`make()`, for these `calls` and the `rest` of what it depends on."""
    named = [(str(call.operation).partition(" at 0x")[0], call[1:]) for call in calls]
    text = repr((named, rest, _versions(), torch.get_default_dtype()))
    file = cache_folder() / "programs" / hashlib.sha256(text.encode()).hexdigest()[:40]
    if stored := machine.read_sealed(file):
        return _decoded(json.loads(stored))
    layout = make()
    with contextlib.suppress(TypeError):  # It holds a live object, such as a generator or an optimiser.
        machine.write_sealed(file, json.dumps(_encoded(layout)).encode())
    return layout


@functools.cache
def _versions() -> list[Any]:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return [torch.__version__, hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()]


def _encoded(value: Any) -> Any:
    kind = type(value)
    if kind in (tuple, list):
        return [_encoded(each) for each in value]
    if kind in _KINDS.values():
        return {kind.__name__: [float(value)] if kind is Exact else _encoded(tuple(value))}
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and str(value).startswith(
        "aten."
    ):
        return {"torch": f"ops.{value}"}
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if kind is torch.device:
        return {"device": [str(value)]}
    return {"error": value.__name__} if kind is type and value in _ERRORS.values() else value


def _decoded(value: Any) -> Any:
    if type(value) is list:
        return tuple([_decoded(each) for each in value])
    if type(value) is not dict:
        return value
    ((name, parts),) = value.items()
    if name in ("torch", "error"):
        return operator.attrgetter(parts)(torch) if name == "torch" else _ERRORS[parts]
    return _KINDS.get(name, torch.device)(*_decoded(parts))
