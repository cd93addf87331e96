import runpy
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("error:.*cannot be captured")
EXAMPLES = Path(__file__).parent.parent / "examples"
# The arguments of a brief run, its optimiser steps, and the least return of a whole run.
RUNS = {
    "ppo": ({"frames": 1024}, 32, 300),
    "dqn": ({"frames": 120, "warmup_frames": 80}, 20, 200),
    "sac": ({"frames": 60, "warmup_frames": 40}, 40, -400),
}


def main_of(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


@pytest.mark.parametrize("name", RUNS)
def test_a_brief_run_trains_and_scores(name, monkeypatch):
    arguments, updates, _ = RUNS[name]
    optimizers, adam = [], torch.optim.Adam
    monkeypatch.setattr(
        torch.optim,
        "Adam",
        lambda *args, **options: optimizers.append(adam(*args, **options)) or optimizers[0],
    )
    score = main_of(name)(**arguments)
    assert {state["step"].item() for state in optimizers[0].state.values()} == {updates}
    assert -3300 < score <= 500


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_whole_run_learns(name):
    assert main_of(name)() >= RUNS[name][2]
