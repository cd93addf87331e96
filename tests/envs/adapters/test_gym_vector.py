import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from canter.core.errors import EnvOutputError, UsageError
from canter.envs import GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv, check_env_specs
from tests.envs.adapters.helpers import assert_resumes_exactly, replaying, through_a_file
from tests.toy_envs import GymCounter, assert_same, copy_observation, values

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class FreshCounter(GymCounter):
    def step(self, action):
        count, *rest = super().step(action)
        return count.copy(), *rest


# Importing torchrl makes spawning the default, and a spawned worker takes seconds to import these tests.
CONTEXT = "fork" if sys.platform == "linux" else None
KINDS = {
    "sync": SyncVectorEnv,
    "wrapped sync": lambda makers, **mode: VectorWrapper(SyncVectorEnv(makers, copy=False, **mode)),
    "listed info": lambda makers, **mode: wrappers.DictInfoToList(SyncVectorEnv(makers, **mode)),
    "async": partial(AsyncVectorEnv, context=CONTEXT, copy=False),
    "async through pipes": partial(AsyncVectorEnv, context=CONTEXT, shared_memory=False),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_mode = pytest.mark.parametrize("mode", AutoresetMode)


def counters(kind, mode, lengths=(2, 3)):
    counter = FreshCounter if "async" in kind and mode is AutoresetMode.SAME_STEP else GymCounter
    return KINDS[kind]([partial(counter, length) for length in lengths], autoreset_mode=mode)


@each_kind
@each_mode
def test_every_row_is_a_transition(kind, mode):
    with GymWrapper(counters(kind, mode)) as env:
        for _ in range(2):  # The first rollout stops on an episode's end.
            data = env.rollout(8, copy_observation, break_when_any_done=False)
            assert values(data, "observation") == [[1, 2, 1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3, 1, 2]]
            assert torch.equal(data["next", "observation"], data["observation"] + 1)
            assert values(data, ("next", "terminated")) == [
                [0, 1, 0, 1, 0, 1, 0, 1],
                [0, 0, 1, 0, 0, 1, 0, 0],
            ]
            assert (data["next", "reward"] == 1).all()
        check_env_specs(env, steps=7)


@each_kind
@each_mode
def test_an_outer_limit_restarts_rows_that_have_not_ended(kind, mode):
    with TransformedEnv(GymWrapper(counters(kind, mode, (2, 9, 3))), StepCounter(3)) as env:
        data = env.rollout(7, break_when_any_done=False)
    expected = [[1, 2, 1, 2, 1, 2, 1], [1, 2, 3, 1, 2, 3, 1], [1, 2, 3, 1, 2, 3, 1]]
    assert values(data, "observation") == values(data, ("next", "step_count")) == expected


@pytest.mark.parametrize("kind", ["sync", "wrapped sync", "async"])
@each_mode
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1"])
def test_a_vector_env_equals_a_serial_env(kind, mode, name):
    serial = SerialEnv(3, lambda: GymEnv(name))
    following = serial.set_seed(0)
    expected = serial.rollout(40, break_when_any_done=False)
    with GymWrapper(KINDS[kind]([partial(gymnasium.make, name)] * 3, autoreset_mode=mode)) as env:
        assert env.set_seed(0) == following
        assert_same(env.rollout(40, replaying(expected), break_when_any_done=False), expected)


@each_mode
def test_stateful_wrappers_keep_the_rows_that_go_on(mode):
    statistics = wrappers.RecordEpisodeStatistics(counters("sync", mode))
    normalizer = wrappers.NormalizeReward(statistics, gamma=1.0)
    GymWrapper(normalizer).rollout(5, break_when_any_done=False)
    assert list(statistics.return_queue) == [2, 3, 2]
    assert normalizer.accumulated_reward.tolist() == [1, 2]


@each_mode
def test_observation_wrappers_apply_to_first_and_last_observations(mode):
    vector = counters("sync", mode)
    if mode is AutoresetMode.SAME_STEP:
        vector.metadata = {}  # Gymnasium's base class refuses this mode, though the wrapper handles it.
        with pytest.warns(UserWarning, match="autoreset_mode"):
            vector = wrappers.VectorizeTransformObservation(
                vector, gymnasium.wrappers.TransformObservation, func=np.negative, observation_space=None
            )
        vector.autoreset_mode = mode
    else:
        vector = wrappers.TransformObservation(vector, np.negative)
    data = GymWrapper(vector).rollout(4, break_when_any_done=False)
    assert values(data, "observation") == [[-1, -2, -1, -2], [-1, -2, -3, -1]]
    assert values(data, ("next", "observation")) == [[-2, -3, -2, -3], [-2, -3, -4, -2]]


def assert_cartpole_transitions(data, limit):
    """Each row follows from Gymnasium's single env, and each episode starts near rest."""
    single = gymnasium.make("CartPole-v1").unwrapped
    for row in data.unbind(0):
        elapsed = 0
        for step in row.unbind(0):
            assert elapsed or step["observation"].abs().max() <= 0.05
            single.reset()
            single.state = step["observation"].double().numpy()
            observation, reward, terminated, _, _ = single.step(step["action"].item())
            np.testing.assert_allclose(step["next", "observation"], observation, atol=1e-5)
            elapsed += 1
            ours = [step["next", key].item() for key in ("reward", "terminated", "truncated")]
            assert ours == [reward, terminated, elapsed == limit]
            elapsed *= not step["next", "done"].item()
    assert data["next", "terminated"].any()
    assert data["next", "truncated"].any()


def assert_seeds_are_independent(env):
    firsts = []
    for seed in (0, 1, 0):
        env.set_seed(seed)
        firsts.append(env.reset()["observation"])
    assert torch.equal(firsts[0], firsts[2])
    assert len(torch.cat(firsts[:2]).unique(dim=0)) == 2 * env._batch_rows


@pytest.mark.parametrize(
    "wrap", [lambda env: env, wrappers.RecordEpisodeStatistics], ids=["plain", "wrapped"]
)
def test_the_native_cartpole(wrap):
    env = GymWrapper(wrap(gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=20)), True)
    assert_seeds_are_independent(env)
    assert_cartpole_transitions(env.rollout(70, break_when_any_done=False), 20)
    assert env.single_action_space.n == 2
    assert env.gravity == 9.8


def test_a_plain_sync_env_is_restored_exactly():
    assert_resumes_exactly(lambda: GymWrapper(gymnasium.make_vec("CartPole-v1", 3, "sync")), 30, 30)


def test_other_envs_say_that_episodes_are_lost_and_do_not_repeat_them():
    env, *others = (GymWrapper(gymnasium.make_vec("CartPole-v1", 3)) for _ in range(3))
    env.set_seed(0)
    assert others[0].load_state_dict(env.state_dict())
    first = env.rollout(5)
    assert_same(others[0].rollout(5), first)
    assert [other.load_state_dict(through_a_file(env.state_dict())) for other in others] == [False, False]
    with pytest.raises(UsageError, match="Reset the env"):
        others[0].step(first[:, 0].clone())
    resumed = others[0].rollout(5)
    assert_same(others[1].rollout(5), resumed)
    assert not torch.equal(resumed["observation"][:, 0], first["observation"][:, 0])


class NativeCounter(VectorEnv):
    single_observation_space = single_action_space = GymCounter.observation_space
    num_envs = 2

    def __init__(self, mode=None, masks=False):
        self.masks, self.count = masks, np.ones((2, 1), np.float32)
        if mode:
            self.metadata = {"autoreset_mode": mode}

    def reset(self, *, seed=None, options=None):
        self.count[options["reset_mask"] if options and self.masks else ...] = 1
        return self.count, {}

    def step(self, actions):
        self.count += 1
        return self.count, np.ones(2), self.count[:, 0] > [2, 3], np.zeros(2, bool), {}


def test_a_native_env_that_takes_a_mask():
    data = GymWrapper(NativeCounter("Disabled", masks=True)).rollout(5, break_when_any_done=False)
    assert values(data, ("next", "observation")) == [[2, 3, 2, 3, 2], [2, 3, 4, 2, 3]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NativeCounter("NextStep"), "changed rows that reset_mask told it to leave"),
        (lambda: NativeCounter("SameStep"), "final_obs"),
        (NativeCounter, "does not say how it resets"),
        (lambda: wrappers.NormalizeObservation(counters("sync", AutoresetMode.NEXT_STEP)), "VecNorm"),
    ],
)
def test_an_env_that_cannot_give_true_transitions_is_refused(make, message, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.DISABLED)  # As ALE leaves it.
    with pytest.raises((UsageError, EnvOutputError), match=message):
        GymWrapper(make()).rollout(5, break_when_any_done=False)


def test_workers_that_would_lose_the_last_observation_are_refused():
    vector = AsyncVectorEnv([GymCounter] * 2, context=CONTEXT, autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.raises(UsageError, match="Return a new array"):
        GymWrapper(vector)
    vector.close()


@each_mode
def test_stepping_a_row_that_ended_is_refused(mode):
    env = GymWrapper(counters("wrapped sync", mode))
    env.rollout(2)
    with pytest.raises(UsageError, match=r"The rows \[0\] have ended"):
        env.rand_step()


def test_frame_skip_needs_single_envs():
    data = GymWrapper(counters("sync", AutoresetMode.NEXT_STEP), frame_skip=2).rollout(
        3, break_when_any_done=False
    )
    assert values(data, ("next", "reward")) == [[2, 2, 2], [2, 1, 2]]
    with pytest.raises(UsageError, match="sync"):
        GymWrapper(gymnasium.make_vec("CartPole-v1", 2), frame_skip=2)


@pytest.fixture
def pool():
    return partial(pytest.importorskip("envpool").make, env_type="gymnasium", num_envs=3)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda env: env, VectorWrapper], ids=["plain", "wrapped"])
def test_envpool(pool, wrap):
    env = GymWrapper(wrap(pool("CartPole-v1", max_episode_steps=14)), True)
    assert env.observation_spec["observation"].shape == (3, 4)
    assert_seeds_are_independent(env)
    data = env.rollout(200, break_when_any_done=False)
    assert_cartpole_transitions(data, 14)
    assert (data["next", "terminated"] & data["next", "truncated"]).any()
    assert env.load_state_dict(env.state_dict()) is False


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HalfCheetah-v4", "CheetahRun-v1", "Pong-v5", "FrozenLake-v1"])
def test_envpool_families_keep_their_specs_and_limits(pool, name):
    env = GymWrapper(pool(name, max_episode_steps=2))
    check_env_specs(env, seed=0, steps=3)
    assert values(env.rollout(4, break_when_any_done=False), ("next", "truncated")) == [[0, 1, 0, 1]] * 3


@pytest.mark.slow
def test_an_asynchronous_pool_is_refused(pool):
    with pytest.raises(UsageError, match="without batch_size"):
        GymWrapper(pool("CartPole-v1", batch_size=2))
