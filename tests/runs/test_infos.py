"""The numbers in an env's `info` reach the metrics, the evaluations and the progress bar."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import canter
from canter.runs.progress import Reporter
from tests.runs.applied import CORRIDOR, REPLAY, TINY, assert_same_run, rows_of, until
from tests.toy_applied import Corridor


def vector(mode):
    envs = SyncVectorEnv([Corridor] * 2, autoreset_mode=mode)
    return gymnasium.wrappers.vector.ClipReward(envs, -5, 5)  # So that it is stepped as a whole.


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Corridor, {}),
        (functools.partial(vector, AutoresetMode.NEXT_STEP), {}),
        (functools.partial(vector, AutoresetMode.SAME_STEP), {}),
        pytest.param(CORRIDOR, {"workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_they_are_the_means_over_the_last_steps(train, env, settings):
    """The corridor pays 1 for a success and counts its steps, so canter's own sums are the oracle."""
    agent = train("a2c", env, **TINY, **settings, eval_every=128)
    rows = [row for row in rows_of(agent.run) if "return" in row]
    assert len({row["success_rate"] for row in rows}) > 1
    for row in rows:
        assert row["success_rate"] == pytest.approx(row["return"])
        assert (row["info/steps"], row["info/costs/end"]) == (pytest.approx(row["length"]), 3)
        assert not {"info/name", "info/is_success"} & row.keys()
    assert rows[-1]["eval_success_rate"] == rows[-1]["eval_return"] == agent.summary["success_rate"]
    result = canter.evaluate(agent, episodes=37, stochastic=True)
    assert 0 < result["success_rate"] == pytest.approx(result["return"])
    assert result["info/costs/end"] == 3


class Quiet(gymnasium.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, {"is_success": np.True_, "steps": np.array(info["steps"])} if outcome[2] else {
            "steps": np.nan,
            "space": self.action_space,
        }


def test_an_episode_that_says_nothing_of_success_has_failed(train):
    agent = train("a2c", Corridor, **TINY, wrappers=[Quiet])
    result = canter.evaluate(agent, episodes=60, stochastic=True)
    assert 0 < result["success_rate"] == pytest.approx(result["return"]) != 1
    assert 1 <= result["info/steps"] <= 8


def test_a_checkpoint_between_two_rows_keeps_them(train):
    settings = REPLAY | {"log_every": 48, "checkpoint_every": 10}
    whole, part = train("dqn", CORRIDOR, **settings), train("dqn", CORRIDOR, **settings, callback=until(48))
    max((part.run / "checkpoint").iterdir()).unlink()
    assert_same_run(canter.resume(part.run, progress=False).run, whole.run)


def test_the_bar_shows_the_last_evaluation(capsys):
    Reporter(True).draw(10, 20, 1.0, {"return": 1.25, "eval_return": 7.0, "eval_success_rate": 0.5})
    assert "return 1.2  eval 7.0 (50% success)" in capsys.readouterr().err


def test_stochastic_evaluation_draws_by_its_seed(train):
    agent = train("a2c", "Pendulum-v1", **TINY | {"frames": 32, "eval_episodes": 1})
    scores = [canter.evaluate(agent, episodes=1, stochastic=drawn)["return"] for drawn in (True, True, False)]
    assert scores[0] == scores[1] != scores[2]
