"""The global random streams of a process, from which torch modules and users' envs draw."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from canter.core import snapshot
from canter.core.seeding import derive_seed

_OF_A_WORKER = ("python", "numpy", "torch")


def fresh_seeds(count: int) -> list[int]:
    """Seeds for new workers, which `torch.manual_seed` controls."""
    return torch.randint(2**62, (count,), device="cpu").tolist()


def seed_process(seed: int, python_label: str = "random") -> None:
    random.seed(derive_seed(seed, python_label))
    np.random.seed(derive_seed(seed, "numpy"))
    torch.manual_seed(derive_seed(seed, "torch"))


def save_streams() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def load_streams(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state.get("cuda") and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


@contextlib.contextmanager
def private_streams(seed: int | None = None) -> Iterator[None]:
    """Within the block the streams start from `seed`, if given. After it they are as they were before."""
    outer = save_streams()
    try:
        if seed is not None:
            seed_process(seed, python_label="python")
        yield
    finally:
        load_streams(outer)


def save_process() -> list[Any]:
    """A worker's streams, frozen."""
    return snapshot.freeze([*map(save_streams().get, _OF_A_WORKER)])


def load_process(saved: Sequence[Any]) -> None:
    load_streams(dict(zip(_OF_A_WORKER, snapshot.thaw(list(saved)), strict=True)))
