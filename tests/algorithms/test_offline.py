import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.core.errors import UsageError
from tests.toy_datasets import minari, random_steps, write  # noqa: F401
from tests.toy_tasks import Forbidden, Match, play

# ruff: noqa: F811
both = pytest.mark.parametrize("algorithm", ["cql", "iql"])
SMALL = {"threads": 1, "hidden": (32,), "batch_size": 64, "lr": 0.01}


def same_weights(first, second):
    ours, theirs = first.policy.state_dict(), second.policy.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


@both
@pytest.mark.parametrize(("observe", "act"), [("badly scaled", "box"), ("tuple", "discrete")])
def test_learns_the_best_actions_from_random_ones(train, algorithm, observe, act):
    """Cloning this data returns 0.6 with continuous actions, and a third with discrete ones."""
    env = Match(observe, act)
    assert play(train(algorithm, random_steps(env, 600), updates=250, **SMALL), env) > 0.8


@both
def test_keeps_to_the_masks_of_the_dataset(train, algorithm):
    agent = train(algorithm, random_steps(Forbidden(), 300), updates=80, **SMALL)
    assert play(agent, Forbidden()) > 2.5


@both
def test_joins_parts_of_different_episodes(train, algorithm):
    """Action 1 leads from state 0 to state 1, where action 1 pays. No episode does both."""

    def episode(states, actions, rewards):
        ends = np.arange(len(actions)) == len(actions) - 1
        columns = {"observations": states, "actions": actions, "rewards": rewards}
        return {name: np.array(c) for name, c in columns.items()} | {
            "terminations": ends,
            "truncations": ends & False,
        }

    episodes = [
        episode([0, 2], [0], [0.2]),
        episode([0, 1, 2], [1, 0], [0.0, 0.0]),
        episode([1, 2], [1], [1.0]),
    ]
    name = write(episodes, observation_space=spaces.Discrete(3), action_space=spaces.Discrete(2))
    assert train(algorithm, name, updates=150, tau=0.1, **SMALL).act([0, 1]).tolist() == [1, 1]


def test_the_penalty_keeps_cql_from_actions_that_the_data_lacks(train):
    steps = {"observations": np.zeros(2, int), "actions": np.array([2]), "rewards": np.array([-1.0])}
    flags = {"terminations": np.array([True]), "truncations": np.array([False])}
    name = write([steps | flags], observation_space=spaces.Discrete(1), action_space=spaces.Discrete(4))
    assert train("cql", name, updates=40, **SMALL).act(0) == 2
    assert train("cql", name, updates=40, min_q_weight=0, **SMALL).act(0) != 2


@pytest.mark.parametrize(
    ("algorithm", "observe", "act", "settings"),
    [
        ("cql", "vector", "box", {"lagrange_thresh": 1.0, "cloning_updates": 7}),
        ("cql", "image", "discrete", {"fixed_alpha": True}),
        ("iql", "image and vector", "dict", {"n_step": 2}),
        ("iql", "vector", "multi", {}),
    ],
)
def test_resuming_is_bit_exact(train, algorithm, observe, act, settings):
    name, settings = random_steps(Match(observe, act), 30), settings | SMALL | {"updates": 10}
    stopped = train(algorithm, name, callback=lambda row: row["updates"] < 4, **settings)
    assert stopped.summary["updates"] == 4
    assert same_weights(canter.resume(stopped.run, progress=False), train(algorithm, name, **settings))


def test_updates_are_the_length_of_the_run(train):
    name = random_steps(Match(), 9)
    agent = train("iql", name, frames=3)
    assert agent.summary["updates"] == agent.config.settings.updates == 3
    assert same_weights(agent, train("iql", name, config=agent.run / "config.toml"))
    assert canter.resume(agent.run, frames=5, progress=False).summary["updates"] == 5
    assert canter.load(agent.run).config.settings.updates == 5
    for mistake in ({"frames": 3, "updates": 4}, {"num_envs": 4}, {"workers": 2}):
        with pytest.raises(UsageError, match="leave out"):
            train("iql", name, **mistake)


def test_a_changed_dataset_is_not_resumed_on(train, minari):
    agent = train("iql", random_steps(Match(), 9), updates=2)
    minari.delete_dataset("toy/data-v0")
    random_steps(Match(), 10)
    with pytest.raises(UsageError, match="dataset has changed"):
        canter.resume(agent.run, frames=4, progress=False)


def test_evaluates_in_the_env_that_the_dataset_names(train):
    steps = {"observations": np.zeros((2, 4), np.float32), "actions": np.array([1]), "rewards": np.ones(1)}
    flags = {"terminations": np.array([True]), "truncations": np.array([False])}
    name = write(
        [steps | flags], env="CartPole-v1", eval_env=gymnasium.make("CartPole-v1", max_episode_steps=3)
    )
    agent = train("cql", name, updates=2, eval_every=1)
    assert agent.summary["return"] == canter.evaluate(agent.run, best=True, episodes=2)["return"] == 3


@pytest.mark.slow
@both
def test_the_compile_backend_learns_in_one_compilation(train, algorithm):
    env = Match("vector", "box")
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        agent = train(algorithm, random_steps(env, 600), updates=250, backend="compile", **SMALL)
    assert play(agent, env) > 0.8
