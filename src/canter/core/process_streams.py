"""The global random streams of a process, from which torch modules and users' envs draw."""

import contextlib
import random
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from canter.core import snapshot
from canter.core.seeding import derive_seed

_OF_A_WORKER = ("python", "numpy", "torch")
# The streams serve one thread at a time. The next one waits inside the gate, so that it cannot be overtaken.
_gate, _in_use = threading.Lock(), threading.Lock()
_devices: dict[str, Any] = {}  # torch's module for each kind that a run has used.


class _Turn(threading.local):
    is_ours = False


_turn = _Turn()


def fresh_seeds(count: int) -> list[int]:
    """Seeds for new workers, which `torch.manual_seed` controls."""
    return torch.randint(2**62, (count,), device="cpu").tolist()


def seed_process(seed: int) -> None:
    """For a worker, whose streams are nobody else's."""
    _seed(seed, "random")
    torch.manual_seed(derive_seed(seed, "torch"))


def include_device(device: Any) -> None:
    """From now on, that kind of device's generator is seeded, saved and put back with the others."""
    kind = torch.device(device).type
    if kind != "cpu" and hasattr(module := torch.get_device_module(kind), "get_rng_state"):
        _devices[kind] = module


def _seed(seed: int, python_label: str) -> None:
    """Not by `torch.manual_seed`, which would also replace the seeds of devices that we do not put back."""
    random.seed(derive_seed(seed, python_label))
    np.random.seed(derive_seed(seed, "numpy"))
    torch.default_generator.manual_seed(derive_seed(seed, "torch"))
    for module in _devices_in_use().values():
        getattr(module, "manual_seed_all", getattr(module, "manual_seed", int))(derive_seed(seed, "torch"))


def _devices_in_use() -> dict[str, Any]:
    return _devices | ({"cuda": torch.cuda} if torch.cuda.is_initialized() else {})


def save_streams() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    } | {
        kind: module.get_rng_state_all() if kind == "cuda" else module.get_rng_state()
        for kind, module in _devices_in_use().items()
    }


def load_streams(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state.get("cuda") and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    for kind in (state.keys() & _devices.keys()) - {"cuda"}:
        _devices[kind].set_rng_state(state[kind])


@contextlib.contextmanager
def private_streams(seed: int | None = None) -> Iterator[None]:
    """Within the block the streams start from `seed`, if given. After it they are as they were before.

    Such a block in another thread waits for this one to end, or to lend the streams.
    """
    with _having_the_turn(True):
        outer = save_streams()
        try:
            if seed is not None:
                _seed(seed, "python")
            yield
        finally:
            load_streams(outer)


@contextlib.contextmanager
def lent_streams() -> Iterator[None]:
    """Inside `private_streams`: within the block other threads may have the streams, and nothing moves them."""
    with private_streams() if _turn.is_ours else contextlib.nullcontext(), _having_the_turn(False):
        yield


@contextlib.contextmanager
def _having_the_turn(wanted: bool) -> Iterator[None]:
    before = _turn.is_ours
    _set_turn(wanted)
    try:
        yield
    finally:
        _set_turn(before)


def _set_turn(wanted: bool) -> None:
    if wanted and not _turn.is_ours:
        with _gate:
            _in_use.acquire()
    elif _turn.is_ours and not wanted:
        _in_use.release()
    _turn.is_ours = wanted


def save_process() -> list[Any]:
    """A worker's streams, frozen."""
    return snapshot.freeze([*map(save_streams().get, _OF_A_WORKER)])


def load_process(saved: Sequence[Any]) -> None:
    load_streams(dict(zip(_OF_A_WORKER, snapshot.thaw(list(saved)), strict=True)))
