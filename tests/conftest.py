import itertools
import math
import os

import numpy as np
import pytest
import torch
from hypothesis import settings

import canter

# Seeded and without deadlines: a first call may compile a kernel.
settings.register_profile("canter", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("canter")

# No tracker may reach the network, nor report its own use.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
torch.set_num_threads(1)
_BRIEF = 2048  # Frames, or updates.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture
def train(tmp_path):
    """`canter.train`, silent and into a new temporary folder.

    Capturing an update takes longer than a brief run does, so those take the torch backend unless they name another.
    """
    numbers = itertools.count()

    def call(algorithm, env, **settings):
        if (
            settings.get("frames") or settings.get("updates") or math.inf
        ) <= _BRIEF and "config" not in settings:
            settings = {"backend": "torch"} | settings
        return canter.train(
            algorithm, env, **{"out": tmp_path / f"run-{next(numbers)}", "progress": False} | settings
        )

    return call
