import runpy
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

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
def test_a_brief_run_trains_and_scores(name):
    arguments, updates, _ = RUNS[name]
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        score = main_of(name)(**arguments)
    assert len(steps) == updates
    assert -3300 < score <= 500


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_whole_run_learns(name):
    assert main_of(name)() >= RUNS[name][2]
