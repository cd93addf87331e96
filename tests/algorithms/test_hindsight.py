"""`--her`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter import UsageError
from tests.algorithms.building import built
from tests.runs.applied import REPLAY, assert_same_run, until
from tests.toy_applied import BitFlipping, Bonus

BITS = "tests.toy_applied:BitFlipping"


class Clock(gymnasium.Env):
    """What it achieves is its episode's number and the step, so a goal tells where it came from. Step 5 crashes."""

    goal = spaces.Box(-1e9, 1e9, (2,), np.float64)
    observation_space, action_space = spaces.Dict(desired_goal=goal, achieved_goal=goal), spaces.Discrete(2)

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) * 2.0

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now, self.last = np.array([self.np_random.integers(10**6), 0.0]), self.np_random.integers(1, 6)
        return {"achieved_goal": self.now, "desired_goal": -np.ones(2)}, {}

    def step(self, action):
        self.now = self.now + np.array([0, 1])
        return (
            {"achieved_goal": self.now, "desired_goal": -np.ones(2)},
            0,
            self.now[1] == 5,
            self.now[1] == self.last,
            {},
        )


def test_goals_are_later_outcomes_of_the_same_episode_judged_by_the_env():
    settings = {
        "her": True,
        "num_envs": 3,
        "buffer_size": 50,
        "batch_size": 40,
        "warmup_frames": 6,
        "updates_per_frame": 1,
    }
    with built("dqn", Clock, **settings, normalize_observations=False) as dqn:
        goals, gaps = dqn.experience._goals, []
        for _ in range(60):  # The buffer wraps around.
            dqn.replay.collect()
            for batch in dqn.replay.due():
                achieved, goal = (
                    batch["next", "observation"][:, goals.achieved],
                    batch["observation"][:, goals.desired],
                )
                assert (goal == batch["next", "observation"][:, goals.desired]).all()
                assert (goal[32:] == -1).all()
                assert (goal[:32, 0] == achieved[:32, 0]).all()
                gaps += (goal - achieved)[:32, 1].tolist()
                reached = (achieved == goal).all(1)
                assert (batch["next", "reward"][:, 0] == 2 * reached).all()
                assert (batch["next", "terminated"][:, 0] == (reached | (achieved[:, 1] == 5))).all()
    assert set(gaps) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("algorithm", "arguments"),
    [
        ("dqn", {}),
        pytest.param("dqn", {"vectorized": False, "fixed_goal": True}, marks=pytest.mark.slow),
        pytest.param("auto", {"as_choices": True}, marks=pytest.mark.slow),
    ],
)
def test_it_learns_bit_flipping(train, algorithm, arguments):
    settings = {"frames": 20_000, "env_args": {"bits": 12} | arguments, "hidden": [128, 128], "num_envs": 4}
    assert train(algorithm, BITS, her=True, **settings).summary["success_rate"] >= 0.8


@pytest.mark.parametrize(
    "settings", [{"prioritized": True}, pytest.param({"workers": 1}, marks=pytest.mark.slow)]
)
def test_it_resumes_exactly(train, settings):
    settings = REPLAY | settings | {"her": True, "normalize_observations": True}
    part = train("sac", BITS, **settings, callback=until(48))
    assert_same_run(canter.resume(part.run, progress=False).run, train("sac", BITS, **settings).run)


def test_a_vector_of_goal_envs_is_asked_through_its_first(train):
    agent = train("dqn", lambda: gymnasium.vector.SyncVectorEnv([BitFlipping] * 2), her=True, **REPLAY)
    assert agent.summary["updates"] == 16


class Ruleless(Clock):
    compute_reward = property()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "needs a Dict observation with an achieved_goal"),
        (Ruleless, {}, "needs the env's method compute_reward"),
        (BitFlipping, {"n_step": 3}, "neither --n-step"),
    ],
)
def test_what_it_cannot_relabel_is_refused(train, tmp_path, env, settings, message):
    with pytest.raises(UsageError, match=message):
        train("dqn", env, her=True, **REPLAY, **settings)
    assert not any(tmp_path.iterdir())


def test_a_reward_that_compute_reward_does_not_know_is_named(train):
    with pytest.warns(UserWarning, match="two different rewards"):
        train("dqn", BitFlipping, her=True, wrappers=[Bonus], **REPLAY)
