"""The global random streams, which torch modules and users' envs draw from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from canter.core.seeding import derive_seed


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
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])


@contextlib.contextmanager
def private_streams(seed: int | None = None) -> Iterator[None]:
    """Within the block the streams start from `seed`, if given. After it they are as they were before."""
    outer = save_streams()
    try:
        if seed is not None:
            random.seed(derive_seed(seed, "python"))
            np.random.seed(derive_seed(seed, "numpy"))
            torch.manual_seed(derive_seed(seed, "torch"))
        yield
    finally:
        load_streams(outer)
