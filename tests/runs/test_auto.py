"""`canter train auto` says what it chooses, goes by no name, and honours what it is given."""

import functools
import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.cli import main
from canter.core.errors import UsageError
from canter.runs.choosing import choose_algorithm, choose_settings
from canter.runs.given import Given
from canter.search.games.in_a_row import TicTacToe
from canter.sources.envs.naming import env_source
from tests.toy_datasets import minari, random_steps  # noqa: F401
from tests.toy_tasks import Match
from tests.toy_teams import Counters

BRIEF = {"frames": 24, "hidden": (8,), "eval_episodes": 1}


class Takes(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, "f"), {}

    def step(self, action):
        assert action in self.action_space
        return np.zeros(2, "f"), 1.0, True, False, {}


@pytest.mark.parametrize(
    ("space", "algorithm"),
    [
        (spaces.Discrete(3, start=-1), "stride"),
        (spaces.MultiDiscrete([2, 3]), "stride"),
        (spaces.Dict(a=spaces.Box(0, 5, (2,)), b=spaces.Box(-1, 0, ())), "stride"),
        (spaces.Discrete(500), "ppo"),
        (spaces.MultiBinary(40), "ppo"),
        (spaces.Box(-np.inf, np.inf, (2,)), "ppo"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]), "ppo"),
    ],
    ids=str,
)
def test_every_space_of_actions_trains(train, space, algorithm):
    agent = canter.load(train("auto", functools.partial(Takes, space), rollout_steps=4, **BRIEF).run)
    assert agent.config.algorithm == algorithm
    assert agent.act(np.zeros(2, "f")) in space


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        ("connect_four", "alphazero"),
        ("tests.search.toy_games:Nim", "alphazero"),
        (TicTacToe(), "alphazero"),
        ("pettingzoo:simple_spread", "mappo"),
        (Counters, "mappo"),
        ("prompts.jsonl", "grpo"),
    ],
)
def test_other_kinds_of_env_get_their_algorithm(env, algorithm):
    assert choose_algorithm(Given(env), {}, None).algorithm == algorithm


@pytest.mark.usefixtures("minari")
def test_a_dataset_a_team_and_a_game_train(train):
    dataset = random_steps(Match("vector", "box"), 20)
    assert train("auto", dataset, updates=3, hidden=(8,)).config.algorithm == "iql"
    assert train("auto", Counters, num_envs=2, rollout_steps=4, **BRIEF).summary["updates"]
    game = train("auto", "tic_tac_toe", num_envs=4, rollout_steps=4, simulations=2, workers=0, **BRIEF)
    assert game.move([], simulations=2) in range(9)


def test_the_command_says_why_and_the_run_records_it(tmp_path, capsys):
    flags = [
        "--frames",
        "24",
        "--hidden",
        "8",
        "--no-action-mask",
        "--rollout-steps",
        "none",
        "--backend",
        "torch",
        "--eval-episodes",
        "1",
    ]
    for name in "a", "b":
        assert not main(["train", "auto", "gym:Pendulum-v1", "--out", str(tmp_path / name), "--json", *flags])
    output = capsys.readouterr()
    assert "auto chose stride, since an action is a bounded vector of length 1" in output.err
    assert json.loads(output.out.splitlines()[-1])["updates"] == 40
    first, second = (canter.load(tmp_path / name) for name in "ab")
    assert first.config.objects["auto"] in output.err
    again = canter.train("auto", "gym:Pendulum-v1", config=first.run / "config.toml", out=tmp_path / "c")
    for other in second, again:
        torch.testing.assert_close(other.policy.state_dict(), first.policy.state_dict(), rtol=0, atol=0)
    assert canter.resume(first.run, frames=30, progress=False).summary["frames"] == 30


def test_a_name_changes_nothing(train):
    settings = {"recurrent": True, "rollout_steps": 4} | BRIEF  # So ppo, which has a preset for this name.
    named = train("auto", "gym:Pendulum-v1", **settings)
    unnamed = train("auto", lambda: gymnasium.make("Pendulum-v1"), **settings)
    assert named.config.settings == unnamed.config.settings
    assert "ppo, since stride has no --recurrent" in named.config.objects["auto"]


def test_a_free_env_gets_frames_and_a_dear_one_updates():
    free, dear = (env_source(name, {}) for name in ("Pendulum-v1", "gym:Pendulum-v1"))
    spent, kept = (choose_settings("stride", source, {}) for source in (free, dear))
    assert spent["frames"] > 3 * kept["frames"]
    assert spent["frames"] * spent["updates_per_frame"] < kept["frames"] * kept["updates_per_frame"] / 3
    assert spent["num_envs"] > kept["num_envs"] == 1
    few = choose_settings("stride", free, {"frames": 5000})
    assert (few["num_envs"], few["updates_per_frame"]) == (1, 2 * kept["updates_per_frame"])
    assert choose_settings("stride", dear, {"workers": 3})["num_envs"] == 3


def test_what_is_given_is_honoured_or_refused(train, tmp_path):
    (file := tmp_path / "mine.toml").write_text("algorithm = 'auto'\nnum-envs = 3\nupdates-per-frame = 0.5")
    agent = train("auto", "CartPole-v1", config=file, backend="torch", **BRIEF)
    assert (agent.config.settings.num_envs, agent.summary["updates"]) == (3, 10)
    first = train("dqn", "CartPole-v1", **BRIEF)
    assert train("auto", "CartPole-v1", init_from=first.run, **BRIEF).config.algorithm == "dqn"
    with pytest.raises(UsageError, match=r"stride has no setting --learning-rate\. Did you mean --lr"):
        train("auto", "CartPole-v1", learning_rate=1)
    with pytest.raises(UsageError, match="auto chose stride, since"):
        train("auto", "CartPole-v1", recurrent=True, n_step=3)
    with pytest.raises(UsageError, match="CartPole-v1"):
        train("auto", "Cartpole-v1")
