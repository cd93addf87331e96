import gymnasium
import numpy as np
import pytest
import torch
import torchrl.envs

from canter.collectors import Collector
from canter.core import streaming
from canter.core.errors import UsageError
from canter.envs import GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv, check_env_specs
from canter.envs.adapters.atari import make_atari
from tests.envs.adapters.helpers import assert_equals_torchrl, assert_resumes_exactly, replaying
from tests.toy_envs import assert_same

pytestmark = pytest.mark.slow
ale_py = pytest.importorskip("ale_py")


@pytest.fixture(autouse=True)
def _own_metadata(monkeypatch):
    monkeypatch.setattr(gymnasium.vector.VectorEnv, "metadata", {})


def fire(tensordict):
    return tensordict.set("action", torch.ones(tensordict.batch_size, dtype=torch.int64))


@pytest.mark.parametrize("arguments", [{}, {"frame_skip": 4}])
def test_rollouts_equal_torchrl(arguments):
    assert_equals_torchrl(
        GymEnv("ALE/Pong-v5", **arguments), torchrl.envs.GymEnv("ALE/Pong-v5", **arguments), 70
    )


@pytest.mark.parametrize(
    ("name", "arguments", "frames"),
    [("ALE/Pong-v5", {}, 1), ("ALE/Pong-v5", {"frameskip": 3}, 3), ("Pong-v4", {"frame_skip": 2}, 2)],
)
def test_frames_in_a_step(name, arguments, frames):
    env = GymEnv(name, **arguments)
    env.rollout(5)
    assert env.ale.getEpisodeFrameNumber() == 5 * frames


@pytest.mark.parametrize("before", [7, 150])
def test_a_saved_game_goes_on_exactly_with_its_sticky_action(before):
    arguments = {"frame_skip": 2, "repeat_action_probability": 0.9, "max_num_frames_per_episode": 200}
    assert_resumes_exactly(lambda: GymEnv("ALE/Breakout-v5", **arguments), before, 130)


def test_the_usual_preprocessing():
    env = make_atari("ALE/Pong-v5", 2, training=True)
    assert env.single_observation_space == gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert env.single_action_space == gymnasium.spaces.Discrete(6)
    check_env_specs(env, seed=0, steps=3)
    data = env.rollout(3)
    assert (data["observation"].shape, data["action"].shape) == ((2, 3, 4, 84, 84), (2, 3))
    assert gymnasium.vector.VectorEnv.metadata == {}


def test_both_autoreset_modes_give_the_same_true_transitions():
    envs = [
        GymWrapper(ale_py.AtariVectorEnv("breakout", 2, autoreset_mode=mode), True)
        for mode in ("NextStep", "SameStep")  # The second changes what the first's metadata says.
    ]
    for env in envs:
        env.set_seed(0)
    data = envs[0].rollout(300, break_when_any_done=False)
    assert_same(envs[1].rollout(300, replaying(data), break_when_any_done=False), data)
    assert (data["next", "done"].sum((0, 2)) == 1).any()
    assert torch.equal(data["next", "observation"][:, :, :3], data["observation"][:, :, 1:])


def test_the_frame_limit_and_an_outer_limit_truncate():
    env = make_atari("ALE/Pong-v5", 2, training=False, max_num_frames_per_episode=100)
    env.set_seed(0)
    data = env.rollout(40, break_when_any_done=False)
    assert data["next", "truncated"].any(1).all()
    assert not data["next", "terminated"].any()
    assert torch.equal(data["next", "observation"][:, :, :3], data["observation"][:, :, 1:])
    data = TransformedEnv(env, StepCounter(3)).rollout(4, break_when_any_done=False)
    assert not torch.equal(data["observation"][:, 3], data["next", "observation"][:, 2])


@pytest.mark.parametrize(("training", "largest"), [(False, 5), (True, 1)])
def test_rewards_are_scores_unless_clipped_for_training(training, largest):
    env = make_atari("ALE/SpaceInvaders-v5", 1, training=training, reward_clipping=True)
    env.set_seed(0)
    rewards = env.rollout(150, fire)["next", "reward"]
    assert rewards[rewards > 0].min().clamp(max=5) == largest


def test_a_lost_life_ends_a_training_episode_but_not_the_game():
    runs = []
    for training in (False, True):
        env = make_atari("ALE/Breakout-v5", 2, training=training, episodic_life=True)
        env.set_seed(0)
        runs.append(env.rollout(200, fire, break_when_any_done=False))
    games, lives = runs
    assert_same(*(run.exclude(("next", "done"), ("next", "terminated")) for run in runs))
    for row in range(2):
        end = games["next", "done"][row, :, 0].nonzero()[0, 0]
        assert lives["next", "terminated"][row, : end + 1].sum() == 5


def test_seeds_give_each_game_its_own_stream():
    env = make_atari("ALE/Pong-v5", 2, training=True)
    runs = []
    for seed in (0, 1, 0):
        env.set_seed(seed)
        up_and_down = iter(torch.tensor([[2, 2], [3, 3]] * 20))
        data = env.rollout(40, lambda step, actions=up_and_down: step.set("action", next(actions)))
        runs.append([row.numpy().tobytes() for row in data["observation"]])
    assert runs[0] == runs[2]
    assert len({*runs[0], *runs[1]}) == 4
    assert env.load_state_dict(env.state_dict()) is False


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="Did you mean ALE/Pong-v5"):
        make_atari("ALE/Pongg-v5", 1, training=True)
    with pytest.raises(UsageError, match="without batch_size"):
        make_atari("ALE/Pong-v5", 2, training=True, batch_size=1)
    with pytest.raises(TypeError, match="colour"):
        make_atari("ALE/Pong-v5", 1, training=True, colour=True)


@pytest.mark.parametrize("rows", [1, 2])
def test_screens_that_are_streamed_equal_copied_ones_and_are_the_users_to_change(rows, monkeypatch):
    def batches(least_bytes):
        monkeypatch.setattr(streaming, "_LEAST_BATCH", least_bytes)

        def make():
            return GymWrapper(gymnasium.make("ALE/Pong-v5", disable_env_checker=True, max_episode_steps=30))

        env = make() if rows == 1 else SerialEnv(rows, make)
        collector = Collector(env, None, frames_per_batch=24 * rows, total_frames=48 * rows)
        collector.set_seed(0)
        kept = []
        for batch in collector:
            kept.append(batch.clone())
            batch.zero_()
        assert env.load_state_dict(env.state_dict())
        return torch.cat(kept, -1)

    assert_same(batches(0), batches(2**40))
