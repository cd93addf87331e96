"""What an agent offers to someone who looks into it."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter import UsageError
from tests.runs.applied import CORRIDOR, REPLAY, TINY, until
from tests.toy_applied import Corridor
from tests.toy_tasks import Match

ZERO = np.zeros(1, np.float32)


class Levers(gymnasium.Env):
    """Episodes of one step, which pay 100 for the second lever and 60 for the first; or 100 for any force."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return ZERO, {}

    def step(self, action):
        return ZERO, 100.0 if np.ndim(action) else 60.0 + 40 * action, True, False, {}


@pytest.mark.parametrize(
    "algorithm", ["dqn", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sac", "stride"))]
)
def test_q_values_are_in_the_envs_own_rewards(train, algorithm):
    trained = train(
        algorithm,
        Levers,
        frames=600,
        warmup_frames=100,
        updates_per_frame=1,
        lr=0.01,
        hidden=[16],
        batch_size=32,
    )
    for agent in trained, canter.load(trained.run):
        np.testing.assert_allclose(agent.q_values(ZERO), [60, 100], rtol=0.15)
        assert agent.q_values(np.stack([ZERO] * 3), mask=[True, False])[:, 1].tolist() == [-np.inf] * 3
        assert agent.value(ZERO, mask=[True, False]) == pytest.approx(agent.q_values(ZERO)[0])


@pytest.mark.parametrize(
    "algorithm", ["a2c", "ddpg", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sac", "stride"))]
)
def test_value_is_in_the_envs_own_rewards_also_from_a_checkpoint_alone(train, algorithm):
    settings = (
        {"frames": 2000, "num_envs": 2, "rollout_steps": 4}
        if algorithm == "a2c"
        else {"frames": 300, "warmup_frames": 50}
    )
    agent = train(algorithm, Levers, env_args={"continuous": True}, lr=0.02, hidden=[16], **settings)
    assert agent.value(ZERO) == pytest.approx(100, rel=0.1)
    (agent.run / "critics.safetensors").unlink()
    assert canter.load(agent.run).value(ZERO) == agent.value(ZERO)
    for method in agent.q_values, agent.probabilities:
        with pytest.raises(UsageError, match=f"This {algorithm} agent, whose actions are continuous, has no"):
            method(ZERO)
    shutil.rmtree(agent.run / "checkpoint")
    with pytest.raises(UsageError, match="holds no critics"):
        canter.load(agent.run).value(ZERO)


def test_probabilities_are_those_by_which_it_draws(train):
    agent, seen = train("a2c", Corridor, **TINY, lr=0.01), np.float32([1, 3])
    chances = agent.probabilities(seen)
    assert agent.act(np.tile(seen, (4000, 1)), deterministic=False).mean() == pytest.approx(
        chances[1], abs=0.03
    )
    assert agent.probabilities(seen, mask=[True, False]).tolist() == [1, 0]
    with pytest.raises(UsageError, match="no probability for each action"):
        train("dqn", Corridor, **REPLAY).probabilities(seen)


def test_each_part_of_an_action_has_its_own_probabilities(train):
    agent, env = train("a2c", Match, env_args={"act": "multi"}, **TINY), Match(act="multi")
    parts = np.split(agent.probabilities(env.reset(seed=0)[0]), env.action_space.nvec.cumsum()[:-1])
    assert [part.sum() for part in parts] == pytest.approx([1] * len(env.action_space.nvec))


def test_looking_leaves_a_memory_as_it_is(train):
    agent, seen = train("a2c", Corridor, **TINY, recurrent=True, memory_size=4), np.float32([1, 3])
    first = agent.value(seen)
    assert agent.value(seen) == first
    agent.act(seen)
    assert agent.value(seen) != first


def test_the_best_policy_has_its_own_critic(train):
    values = {}

    def note(row, run):
        values[row["frames"]] = run.agent.value(np.float32([1, 3]))

    best = canter.load(train("a2c", Corridor, **TINY, eval_every=32, callback=note).run, best=True)
    assert best._frames < 256
    assert best.value(np.float32([1, 3])) == values[best._frames]


def test_save_writes_the_agent_as_it_is_now(train, tmp_path):
    agent = train("a2c", CORRIDOR, **TINY)
    with torch.no_grad():
        agent.policy.actor.head[-1].bias[:] = torch.tensor([0, 99])
    agent.save(tmp_path / "saved")
    assert canter.evaluate(tmp_path / "saved", episodes=5)["success_rate"] == 1
    assert train("a2c", CORRIDOR, frames=32, init_from=tmp_path / "saved").summary["success_rate"] == 1
    for taken in tmp_path / "saved", agent.run:
        with pytest.raises(UsageError, match="save writes over nothing"):
            agent.save(taken)


def test_an_agent_resumes_with_its_callables_from_anywhere(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torso = torch.nn.Linear(2, 4)
    agent = train("a2c", lambda: Corridor(4), **TINY, network=torso, out="here", callback=until(64))
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(UsageError, match="give frames=, not updates="):
        canter.resume(agent, updates=300)
    assert canter.resume(agent, frames=320, progress=False).summary["frames"] == 320


def test_an_agent_prints_as_a_summary(train):
    agent = train("a2c", CORRIDOR, **TINY)
    assert repr(agent) == repr(canter.load(agent.run))
    for part in (
        "a2c agent for tests.toy_applied:Corridor, after 256 frames",
        "a choice among 2",
        "42 weights",
        "% success",
    ):
        assert part in repr(agent)


@pytest.mark.slow
def test_progress_is_one_output_of_a_notebooks_cell(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cell = nbformat.v4.new_code_cell("import canter\ncanter.train('ppo', 'CartPole-v1', eval_every=20_000)")
    folder = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=[cell]), timeout=200, resources=folder).execute()
    assert [(each.output_type, each.get("name")) for each in cell.outputs] == [
        ("stream", "stdout"),
        ("display_data", None),
        ("execute_result", None),
    ]
    assert "100%" in cell.outputs[1].data["text/plain"]
    assert "eval 500.0" in cell.outputs[1].data["text/html"]


@pytest.mark.parametrize("name", ["a2c", "sac", "dqn-torch", "ddpg", "sac-discrete"])
def test_a_run_of_the_first_release_has_values_too(name, tmp_path):
    run = shutil.copytree(Path(__file__).parent / "fixtures" / "format-1" / name, tmp_path / name)
    agent = canter.load(run)
    seen = agent.policy.interface.observation_space.sample()
    canter.load(run).save(tmp_path / "copy")
    assert canter.load(tmp_path / "copy").value(seen) == agent.value(seen)
    again = canter.resume(run, frames=agent._frames, progress=False)
    assert agent.value(seen) == pytest.approx(again.value(seen))
