"""Runs that are killed without warning, in real processes."""

import random
import subprocess
import sys
import time

import pytest

import canter
from canter.runs.folder import RunFolder
from tests.runs.test_training import rows, weights

ON_POLICY = {"frames": 60_000, "num_envs": 4, "rollout_steps": 32, "checkpoint_every": 1000}
OFF_POLICY = {"frames": 2500, "warmup_frames": 100, "batch_size": 32, "hidden": 16, "checkpoint_every": 50}
OFFLINE = {"updates": 400, "batch_size": 32, "hidden": 16, "checkpoint_every": 320}
RUNS = {
    "ppo": ("gym:CartPole-v1", ON_POLICY),
    "a2c": ("Pendulum-v1", ON_POLICY),
    "reinforce": ("Acrobot-v1", ON_POLICY),
    "dqn": ("gym:CartPole-v1", OFF_POLICY | {"prioritized": True, "n_step": 3, "updates_per_frame": 1}),
    "ddpg": ("Pendulum-v1", OFF_POLICY),
    "td3": ("gym:Pendulum-v1", OFF_POLICY),
    "sac": ("Pendulum-v1", OFF_POLICY),
    "redq": ("Pendulum-v1", OFF_POLICY | {"updates_per_frame": 1}),
    "alphazero": (
        "connect_four",
        {"frames": 6000, "num_envs": 16, "hidden": 16, "simulations": 8, "checkpoint_every": 500},
    ),
    "cql": ("minari:tests/pendulum-v0", OFFLINE),
    "iql": ("minari:tests/pendulum-v0", OFFLINE),
}


def kill_past(frames, arguments, run):
    """Run the command, and kill it at a random moment soon after it has logged that many frames."""
    with subprocess.Popen(
        [sys.executable, "-m", "canter", *map(str, arguments)], stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None and not any(
                row["frames"] > frames for row in RunFolder(run).read_metrics()
            ):
                time.sleep(0.005)
            time.sleep(random.uniform(0, 0.02))
        finally:
            process.kill()
    assert RunFolder(run).read_metrics()[-1]["frames"] > frames


@pytest.mark.parametrize(
    "algorithm", [pytest.param(name, marks=[pytest.mark.slow] * (name != "a2c")) for name in RUNS]
)
def test_a_run_that_is_killed_twice_ends_as_an_unbroken_one(algorithm, train, tmp_path, monkeypatch):
    env, settings = RUNS[algorithm]
    if env.startswith("minari:"):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
        canter.evaluate(train("ppo", "Pendulum-v1", frames=1), episodes=3, record=env.removeprefix("minari:"))
    whole, run = train(algorithm, env, eval_episodes=1, **settings), tmp_path / "killed"
    total = whole.summary["frames"]
    kill_past(
        0.2 * total, ["train", algorithm, env, "--config", whole.run / "config.toml", "--out", run], run
    )
    kill_past(0.5 * total, ["resume", run], run)
    canter.resume(run, progress=False)
    assert weights(run) == weights(whole.run)
    assert rows(run) == rows(whole.run)
