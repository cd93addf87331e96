"""A user's `KernelEnv` in the commands."""

import gymnasium
import pytest
import torch

import canter
from canter.cli import main
from canter.envs.kernel.batch import KernelBatch
from examples import inventory
from examples.inventory import Inventory


@pytest.fixture
def batches(monkeypatch):
    """The copies of each compiled batch that is made."""
    made, build = [], KernelBatch.__init__
    monkeypatch.setattr(
        KernelBatch, "__init__", lambda self, envs: made.append(len(envs)) or build(self, envs)
    )
    return made


def test_it_is_checked_trained_compiled_and_resumed_exactly(train, batches, capsys):
    assert not main(["check", "examples.inventory:Inventory"])
    settings = {"num_envs": 3, "rollout_steps": 70, "lr_schedule": "constant", "eval_episodes": 2}
    whole = train("ppo", "examples.inventory:Inventory", frames=630, **settings)
    half = train("ppo", "examples.inventory:Inventory", frames=210, **settings)
    resumed = canter.resume(half.summary["run"], frames=630, progress=False)
    assert batches.count(3) == 3
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)


def test_the_limit_of_gymnasium_make_is_kept_when_compiled(train, batches):
    spec, rows = gymnasium.envs.registration.EnvSpec("Shop-v0", Inventory, max_episode_steps=7), []
    train("ppo", lambda: gymnasium.make(spec), frames=128, num_envs=2, rollout_steps=64, callback=rows.append)
    assert 2 in batches
    assert rows[0]["length"] == 7


def test_a_wrapper_is_never_left_out(train, batches, capsys):
    rows = []
    settings = {"frames": 256, "num_envs": 2, "rollout_steps": 128, "callback": rows.append, "progress": True}
    train("ppo", lambda: gymnasium.wrappers.TransformReward(Inventory(), lambda _: 1.0), **settings)
    assert rows[0]["return"] == 100
    assert "TransformReward" in capsys.readouterr().err
    assert not batches


@pytest.mark.slow
def test_the_inventory_example_earns_most_of_what_is_possible(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert inventory.main() > 140  # Selling all demand with no stock would earn 200.
