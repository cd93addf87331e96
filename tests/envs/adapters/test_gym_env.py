import copy
import re

import gymnasium
import numpy as np
import pytest
import torch
import torchrl.envs
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from canter.core.errors import EnvOutputError, UsageError
from canter.core.spaces import SpaceCodec
from canter.envs import GymEnv, GymWrapper, SerialEnv, check_env_specs
from tests.envs.adapters.helpers import assert_equals_torchrl, assert_resumes_exactly
from tests.toy_envs import GymCounter, assert_same, copy_observation, values

BOX = spaces.Box(-1, 2, (2, 3))
SPACES = {
    "box": BOX,
    "float64 box": spaces.Box(-1, 1, (2,), np.float64),
    "integer box": spaces.Box(-3, 3, (2,), np.int32),
    "scalar box": spaces.Box(0, 1, ()),
    "half-open box": spaces.Box(np.float32([0, -np.inf, -np.inf]), np.float32([np.inf, 0, np.inf])),
    "discrete": spaces.Discrete(4),
    "offset discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "offset multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[-1, 5], [0, 1]]),
    "multi-binary": spaces.MultiBinary(3),
    "multi-binary grid": spaces.MultiBinary((2, 2)),
    "tuple": spaces.Tuple([BOX, spaces.Discrete(2, start=7)]),
    "dict": spaces.Dict(arm=BOX, grip=spaces.Discrete(2)),
    "nested": spaces.Dict(arm=spaces.Dict(joints=spaces.Tuple([BOX, spaces.MultiBinary(2)])), grip=BOX),
}
each_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
each_encoding = pytest.mark.parametrize("categorical", [False, True], ids=["one-hot", "categorical"])


class Echo(gymnasium.Env):
    """Observes the action that it was given, under `echo`."""

    def __init__(self, space):
        self.action_space = copy.deepcopy(space)
        self.observation_space = spaces.Dict(echo=self.action_space)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.actions.append(action)
        return {"echo": action}, 0.0, False, False, {}


@each_space
@each_encoding
@pytest.mark.parametrize("batched", [False, True], ids=["single", "vector"])
def test_values_of_every_space_reach_the_env_and_come_back(space, categorical, batched):
    vector = lambda: gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([lambda: Echo(space)] * 2))  # noqa: E731
    env = GymWrapper(vector() if batched else Echo(space), categorical)
    check_env_specs(env, steps=2)
    data = env.rollout(10)
    for action, echo in zip(env.action_keys, env.observation_keys, strict=True):
        torch.testing.assert_close(data["next"][echo], data[action], rtol=0, atol=0)


@each_space
@each_encoding
def test_the_codec_returns_what_it_was_given(space, categorical):
    space.seed(0)
    codec, samples = SpaceCodec(space, "action", categorical), [space.sample() for _ in range(8)]
    for sample, decoded in zip(samples, codec.decode(codec.encode(samples)), strict=True):
        assert data_equivalence(spaces.flatten(space, sample), spaces.flatten(space, decoded), exact=True)


@each_encoding
def test_an_offset_is_added_for_the_env_and_hidden_from_the_policy(categorical):
    env = GymWrapper(Echo(spaces.Discrete(3, start=-1)), categorical)
    choices = torch.arange(3) if categorical else torch.eye(3, dtype=torch.int64)
    pending = iter(choices)
    data = env.rollout(3, lambda tensordict: tensordict.set("action", next(pending)))
    assert env.actions == [-1, 0, 1]
    assert torch.equal(data["next", "echo"], choices)


def test_draws_from_infinite_bounds_are_finite_and_varied():
    actions = GymWrapper(Echo(SPACES["half-open box"])).rollout(1000)["action"]
    assert actions.isfinite().all()
    assert actions[:, 0].min() >= 0 >= actions[:, 1].max()
    assert (actions.std(0) > 0.1).all()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Pendulum-v1", {}),
        ("Pendulum-v1", {"frame_skip": 4, "max_episode_steps": 30}),
        ("CartPole-v1", {}),
        ("CartPole-v1", {"categorical_action_encoding": True}),
        ("FrozenLake-v1", {}),
        ("FrozenLake-v1", {"categorical_action_encoding": True}),
        pytest.param("CartPole-v1", {"from_pixels": True}, marks=pytest.mark.slow),
        pytest.param("CartPole-v1", {"from_pixels": True, "pixels_only": False}, marks=pytest.mark.slow),
        pytest.param("Hopper-v5", {}, marks=pytest.mark.slow),
        pytest.param("LunarLander-v3", {}, marks=pytest.mark.slow),
    ],
)
def test_rollouts_equal_torchrl(name, arguments):
    skip_without_extras(name, arguments)
    arguments = {"max_episode_steps": 15, **arguments}
    data = assert_equals_torchrl(GymEnv(name, **arguments), torchrl.envs.GymEnv(name, **arguments), 20)
    assert data["next", "done"].any()


def skip_without_extras(name, arguments=()):
    if "from_pixels" in arguments:
        pytest.importorskip("pygame")
    if module := {"Hopper-v5": "mujoco", "LunarLander-v3": "Box2D"}.get(name):
        pytest.importorskip(module)


@pytest.mark.parametrize(
    "name",
    ["Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("Hopper-v5", "LunarLander-v3")],
)
def test_a_saved_episode_goes_on_exactly(name):
    skip_without_extras(name)
    assert_resumes_exactly(lambda: GymEnv(name, max_episode_steps=20), 27, 30)
    assert_resumes_exactly(lambda: SerialEnv(2, lambda: GymEnv(name, max_episode_steps=20)), 27, 30)


def test_an_episode_that_began_with_a_seed_and_options_is_restored():
    env, other = GymEnv("CartPole-v1"), GymEnv("CartPole-v1")
    state = env.reset(seed=4, options={"low": 0.1, "high": 0.15})
    assert (state["observation"] >= 0.1).all()
    assert other.load_state_dict(env.state_dict())
    assert np.array_equal(other.state, env.state)


def test_an_episode_that_cannot_be_restored_says_so():
    make = lambda: GymWrapper(gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1")))  # noqa: E731
    env = make()
    env.rollout(205, break_when_any_done=False)
    assert make().load_state_dict(env.state_dict()) is False


def test_truncation_keeps_the_last_observation_and_does_not_terminate():
    data = GymWrapper(GymCounter(2, truncate=True)).rollout(4, copy_observation, break_when_any_done=False)
    assert values(data, "observation") == values(data, "action") == [1, 2, 1, 2]
    assert values(data, ("next", "observation")) == [2, 3, 2, 3]
    assert values(data, ("next", "truncated")) == values(data, ("next", "done")) == [0, 1, 0, 1]
    assert not data["next", "terminated"].any()


def test_a_failure_on_the_last_allowed_step_sets_both_flags():
    last = GymWrapper(gymnasium.wrappers.TimeLimit(GymCounter(2), 2)).rollout(5)[-1]["next"]
    assert (last["terminated"].item(), last["truncated"].item()) == (True, True)


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    data = GymWrapper(GymCounter(5), frame_skip=3).rollout(9)
    assert values(data, ("next", "reward")) == [3, 2]
    assert values(data, ("next", "observation")) == [4, 6]


def test_an_env_that_changes_its_action_does_not_change_ours():
    def zero(action):
        action[:] = 0
        return action

    data = GymWrapper(gymnasium.wrappers.TransformAction(GymCounter(3), zero, None)).rollout(
        3, copy_observation
    )
    assert values(data, "action") == [1, 2, 3]


def test_envs_of_a_batch_get_their_own_seeds():
    env = SerialEnv(4, lambda: GymEnv("Pendulum-v1"))
    assert len(env.reset(seed=np.int64(0))["observation"].unique(dim=0)) == 4
    env.set_seed(0)
    first = env.rollout(3)
    assert len(first["observation"][:, 0].unique(dim=0)) == 4
    env.set_seed(0)
    assert_same(env.rollout(3), first)


@pytest.mark.parametrize("action", [-1, 2, 0.5, [0, 1]])
def test_a_wrong_choice_is_refused(action):
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    with pytest.raises(UsageError, match="The env takes 'action' as"):
        env.step(env.reset().set("action", torch.tensor(action)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GymEnv("CartPol-v1"), "Did you mean CartPole-v1"),
        (lambda: GymEnv("CartPole-v1").rand_step(), "Reset the env"),
        (lambda: GymEnv("CartPole-v1", frame_skip=0), "at least 1"),
        (lambda: GymWrapper(GymCounter(), from_pixels=True), "rgb_array"),
        (lambda: GymWrapper(Echo(spaces.Text(3))), "'echo' is a Text space"),
        (lambda: GymWrapper(Echo(spaces.Dict(done=BOX))), "already has the key 'done'"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (
            ({"echo": np.zeros(2)}, 0, False, False, {}),
            "'echo' the shape [2], but its space has shape [2, 3]",
        ),
        (({}, 0, False, False, {}), "lacks 'echo'"),
        (({"echo": BOX.low}, [1, 2], False, False, {}), "'reward' as [1, 2]"),
        (({"echo": BOX.low}, 0, False, {}), "must return (observation, reward, terminated, truncated, info)"),
    ],
)
def test_a_wrong_result_is_named(result, message):
    env = Echo(BOX)
    env.step = lambda action: result
    with pytest.raises(EnvOutputError, match=re.escape(message)):
        GymWrapper(env).rollout(1)
