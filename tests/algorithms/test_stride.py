"""What stride has beyond the tests that all off-policy algorithms share."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter.core.errors import UsageError
from tests.algorithms import building
from tests.algorithms.building import run_to
from tests.algorithms.off_policy_tasks import Delayed

built = functools.partial(building.built, "stride", hidden=(16, 16), batch_size=16)


@pytest.mark.parametrize("discrete", [False, True])
def test_noise_lasts_k_steps_or_more_with_the_chance_1_over_k(discrete):
    with built(lambda: Delayed(discrete), noise_hold=8) as algorithm:
        head, step, noises = algorithm.actor.head, {}, []
    output = torch.zeros(2000, head[-1].out_features)
    for _ in range(10):
        step |= {kind: torch.rand(2000, count) for kind, count in head._noise().items()}
        step["noise"] = head._draw(output, step)["next", "noise"]
        noises.append(step["noise"][:, 0])
    lasting = [(noise == noises[0]).float().mean() for noise in noises]
    assert lasting == pytest.approx([1 / k if k <= 8 else 0 for k in range(1, 11)], abs=0.03)


def test_the_share_of_random_actions_is_epsilon_and_they_come_in_runs():
    with built("Acrobot-v1", num_envs=500, rollout_steps=400, frames=10**6) as algorithm:
        algorithm.actor.head[-1].bias.data[47] = 50  # The top bin of action 0.
        actions = algorithm.experience.collect(epsilon=0.3)["action"]
    assert (actions != 0).mean() == pytest.approx(0.3 * 2 / 3, abs=0.02)
    runs = [len(list(run)) for row in actions for action, run in itertools.groupby(row) if action]
    assert np.mean(runs) > 4


@pytest.mark.parametrize("discrete", [False, True])
def test_hidden_units_keep_weights_of_length_one(discrete):
    with built(lambda: Delayed(discrete), warmup_frames=16, lr=0.1) as algorithm:
        run_to(algorithm, 40)
    *hidden, last = (layer.weight.T for layer in algorithm.actor.head[::3])
    hidden += [] if discrete else list(algorithm.critics.ensemble.weights)[:-1]
    lengths = torch.cat([weight.norm(dim=-2).flatten() for weight in hidden])
    torch.testing.assert_close(lengths, torch.ones(32 if discrete else 96))
    assert (last.norm(dim=0) - 1).abs().max() > 0.1


def test_the_scale_of_rewards_changes_nothing(train):
    def make(scale):
        return lambda: gymnasium.wrappers.TransformReward(Delayed(False), lambda reward: scale * reward)

    settings = {"frames": 40, "warmup_frames": 20, "hidden": (8,), "batch_size": 8, "eval_episodes": 1}
    small, large = (train("stride", make(2.0**power), **settings) for power in (-20, 20))
    torch.testing.assert_close(small.policy.state_dict(), large.policy.state_dict(), rtol=0, atol=0)


def test_rewards_are_divided_by_the_peak_of_their_discounted_sum():
    with built("MountainCar-v0", gamma=0.5, n_step=1, rollout_steps=1) as algorithm:
        run_to(algorithm, 3)
        rewards = algorithm.replay._buffer.draw(algorithm.experience)["next", "reward"]
    np.testing.assert_allclose(rewards, -1 / 1.75)


def test_values_that_look_past_a_short_time_limit_fit_the_bins():
    with built(lambda: gymnasium.make("MountainCar-v0", max_episode_steps=5), n_step=1) as algorithm:
        run_to(algorithm, 8)
        rewards = algorithm.replay._buffer.draw(algorithm.experience)["next", "reward"]
    np.testing.assert_allclose(rewards / (1 - algorithm.settings.gamma), -1, rtol=1e-5)


@pytest.mark.parametrize(("env", "first_fall"), [("CartPole-v1", 120), ("MountainCar-v0", 200)])
def test_actions_are_random_in_the_warm_up_and_until_they_can_be_told_apart(env, first_fall):
    with built(env, frames=400, warmup_frames=120, rollout_steps=4, updates_per_frame=0.01) as algorithm:
        epsilons = [figures["epsilon"] for figures in run_to(algorithm, 400)]
    assert 4 * epsilons.count(1) == pytest.approx(first_fall, abs=8)
    assert epsilons[-1] == pytest.approx(0.02)


def test_weights_are_not_read_against_other_bins(train):
    settings = {"frames": 8, "hidden": (8,), "eval_episodes": 1}
    first = train("stride", "CartPole-v1", value_limit=15, **settings)
    with pytest.raises(UsageError, match="add --value-limit 15"):
        train("auto", "CartPole-v1", init_from=first.run, value_limit=1.5, **settings)
    assert train("auto", "CartPole-v1", init_from=first.run, **settings).config.settings.value_limit == 15


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"alpha": 1}, "--alpha is not for this env's discrete actions"),
        ("CartPole-v1", {"n_step_updates": 1}, "--n-step-updates is not for this env's discrete actions"),
        ("Pendulum-v1", {"n_step_updates": 1, "n_step": 1}, "--n-step-updates needs an --n-step above 1"),
        ("Pendulum-v1", {"final_epsilon": 0.1}, "--final-epsilon is not for this env's continuous actions"),
        ("Pendulum-v1", {"loss_function": "smooth_l1"}, "no use for --loss-function"),
        ("Pendulum-v1", {"normalize_rewards": False}, "set --value-limit"),
    ],
)
def test_a_setting_that_would_do_nothing_or_harm_is_refused(env, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        canter.train("stride", env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "frames", "least"), [("Pendulum-v1", 5000, -300), ("Acrobot-v1", 30_000, -130)]
)
def test_it_learns_classic_control(train, env, frames, least):
    assert train("stride", env, frames=frames, threads=1).summary["return"] > least


class Treadmill(gymnasium.Env):
    """Its episodes last five steps, and only the first one may terminate."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, falls):
        self.falls = falls

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.steps += 1
        fell = self.falls and self.steps == 5
        self.falls &= not fell
        return np.zeros(1, "f"), 1.0, fell, self.steps == 5, {}


def longest_returns(algorithm, frames):
    longest = []
    while algorithm.experience.frames < frames:
        algorithm.replay.collect(at_random=True)
        longest += [int(batch["steps_to_next_obs"].max()) for batch in algorithm.replay.due()]
    return longest


@pytest.mark.parametrize(("falls", "later"), [(False, 1), (True, 3)])
def test_returns_shorten_unless_an_episode_has_terminated_even_before_a_resume(falls, later):
    settings = {"warmup_frames": 20, "n_step_updates": 4, "frames": 40}
    with (
        built(lambda: Treadmill(falls), **settings) as first,
        built(lambda: Treadmill(False), **settings) as second,
    ):
        assert longest_returns(first, 30) == [3] * 4 + [later] * 6
        longest_returns(second, 30)
        second.replay.load_state_dict(first.replay.state_dict())
        assert longest_returns(second, 40) == [later] * 10
