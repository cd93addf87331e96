"""The global random streams of a worker process, from which users' envs may draw."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from canter.core import snapshot
from canter.core.seeding import derive_seed


def fresh_seeds(count: int) -> list[int]:
    """Seeds for new workers, which `torch.manual_seed` controls."""
    return torch.randint(2**62, (count,), device="cpu").tolist()


def seed_process(seed: int) -> None:
    random.seed(derive_seed(seed, "random"))
    np.random.seed(derive_seed(seed, "numpy"))
    torch.manual_seed(derive_seed(seed, "torch"))


def save_process() -> list[Any]:
    return snapshot.freeze([random.getstate(), np.random.get_state(), torch.get_rng_state()])


def load_process(saved: Sequence[Any]) -> None:
    python, numpy, tensor = snapshot.thaw(list(saved))
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(tensor)
