import functools
import random
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space, iterate

import canter
from canter.core.errors import UsageError
from canter.envs import GymEnv
from canter.sources.envs.atari_frames import AtariFrames
from tests.toy_envs import GymCounter
from tests.toy_tasks import Forbidden, Match, Recall, play

TINY = {"frames": 256, "num_envs": 4, "rollout_steps": 16, "eval_episodes": 2}


def test_one_seed_gives_the_same_weights_and_leaves_the_global_streams_alone(train):
    canter.train  # noqa: B018  This imports rich, which draws a number as it loads.
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    files = [
        (train("ppo", "Pendulum-v1", seed=seed, **TINY).run / "policy.safetensors").read_bytes()
        for seed in (0, 0, 1)
    ]
    assert files[0] == files[1] != files[2]
    np.testing.assert_equal(
        (torch.get_rng_state().numpy(), np.random.get_state()[1], random.getstate()),
        (before[0].numpy(), *before[1:]),
    )


@pytest.mark.parametrize(
    ("observe", "act"), [("vector", "box"), ("discrete", "discrete"), ("tuple", "multi"), ("dict", "dict")]
)
def test_a_batch_gets_the_actions_of_its_rows(train, observe, act):
    env = Match(observe, act)
    agent = canter.load(train("ppo", functools.partial(Match, observe, act), **TINY).run)
    observations = batch_space(env.observation_space, 3)
    observations.seed(0)
    batch, actions = observations.sample(), batch_space(env.action_space, 3)
    together = agent.act(batch)
    assert together in actions
    for observation, action in zip(iterate(observations, batch), iterate(actions, together), strict=True):
        alone = agent.act(observation)
        assert alone in env.action_space
        flat = [gymnasium.spaces.flatten(env.action_space, each) for each in (alone, action)]
        np.testing.assert_allclose(*flat, rtol=1e-5, atol=1e-5)


def test_the_policy_is_a_module_from_observation_to_action(train):
    agent = train("ppo", "Pendulum-v1", **TINY)
    data = GymEnv("Pendulum-v1").rollout(5, agent.policy)
    np.testing.assert_allclose(data["action"], agent.act(data["observation"]), atol=1e-6)
    offset = train("ppo", functools.partial(Match, "discrete"), **TINY)
    assert offset.policy(torch.tensor([-1, 0, 1])).tolist() == offset.act(np.array([-1, 0, 1])).tolist()


def test_acting_does_not_move_the_normaliser_and_can_explore(train):
    agent = train("ppo", "Pendulum-v1", **TINY)
    observation = np.float32([1, 0, 5])
    assert len({agent.act(observation).item() for _ in range(20)}) == 1
    assert len({agent.act(observation, deterministic=False).item() for _ in range(20)}) > 5


def test_reset_forgets_the_memory_of_chosen_rows(train):
    agent = train("ppo", "Pendulum-v1", recurrent=True, **TINY)
    batch = np.ones((2, 3), np.float32)
    first = agent.act(batch)
    agent.reset([True, False])
    assert (agent.act(batch) == first).ravel().tolist() == [True, False]
    with pytest.raises(UsageError, match="reset"):
        agent.act(batch[0])


def test_wrong_observations_and_masks_are_refused(train):
    agent = train("ppo", Forbidden, **TINY)
    with pytest.warns(UserWarning, match="mask="):
        agent.act(np.zeros(1))
    for observation, mask, message in [
        (np.zeros(2), None, r"shape \[2\]"),
        ((np.zeros(1), {}), None, "observation alone"),
        ([np.nan], None, "not finite"),
        ([0], [0, 0, 0, 0], "at least one"),
        ([0], [1, 1], "4 flags"),
    ]:
        with pytest.raises(UsageError, match=message):
            agent.act(observation, mask=mask)


def test_a_moved_run_evaluates_as_a_plain_loop_does(train, tmp_path):
    run = shutil.move(train("ppo", "tests.toy_tasks:Recall", **TINY).run, tmp_path / "moved")
    result = canter.evaluate(run, episodes=400)
    assert result["episodes"] == 400
    assert result["return"] == pytest.approx(play(canter.load(run), Recall(), 200), abs=0.15)
    assert result == canter.evaluate(run, episodes=400) != canter.evaluate(run, episodes=400, seed=1)
    with pytest.raises(UsageError, match="observes"):
        canter.evaluate(run, env="CartPole-v1")


class ShortOrLong(GymCounter):
    def reset(self, **options):
        result = super().reset(**options)
        self.length = 1 if self.np_random.random() < 0.5 else 99
        return result


def test_evaluation_does_not_favour_short_episodes(train):
    agent = train("ppo", ShortOrLong, **TINY)
    means = [canter.evaluate(agent, episodes=25, seed=seed)["return"] for seed in range(8)]
    assert np.mean(means) == pytest.approx(50, abs=11)


def test_an_endless_episode_is_cut_off(train, monkeypatch):
    monkeypatch.setattr("canter.sources.envs.evaluation.LONGEST_EPISODE", 30)
    with pytest.warns(UserWarning, match="cut off after 30"):
        assert train("ppo", functools.partial(GymCounter, 10**9), **TINY).summary["return"] == 30


@pytest.mark.slow
def test_raw_atari_screens_become_the_frames_that_ale_makes():
    ale_py = pytest.importorskip("ale_py")
    options = {"noop_max": 0, "use_fire_reset": False, "repeat_action_probability": 0.0}
    native = ale_py.AtariVectorEnv("pong", 1, maxpool=False, **options)
    raw = gymnasium.make("ALE/Pong-v5", repeat_action_probability=0.0)
    frames = AtariFrames(native.single_observation_space)
    theirs, ours = native.reset(seed=0)[0][0], frames.stacked(raw.reset(seed=0)[0])
    for _ in range(20):
        assert np.abs(theirs.astype(int) - ours).max() <= 2
        theirs, ours = native.step(np.array([2]))[0][0], frames.stacked(raw.step(2)[0])


def test_env_args_go_to_the_runs_own_env_under_either_name_and_to_no_other(train):
    agent = train("ppo", "CartPole-v1", frames=1, env_args={"max_episode_steps": 3}, eval_episodes=1)
    assert canter.evaluate(agent, env="gym:CartPole-v1", episodes=1)["return"] == 3
    assert canter.evaluate(agent, env=lambda: gymnasium.make("CartPole-v1"), episodes=1)["return"] > 3


def test_the_best_policy_of_an_agent_is_evaluated_in_the_callable_that_it_trained_on(train):
    agent = train("ppo", Match, frames=1, num_envs=2, rollout_steps=8, eval_every=1)
    assert canter.evaluate(agent, best=True, episodes=20)["return"] == agent.summary["return"]


@pytest.mark.parametrize("rows", [[0, 1, 2], [True]])
def test_reset_refuses_what_is_not_a_flag_for_each_env(train, rows):
    agent = train(
        "ppo", "CartPole-v1", frames=1, num_envs=1, rollout_steps=4, epochs=1, recurrent=True, eval_episodes=1
    )
    agent.act(np.zeros((3, 4), np.float32))
    with pytest.raises(UsageError, match="one flag for each env"):
        agent.reset(rows)
