import re

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from canter.core.errors import EnvOutputError, UsageError
from canter.core.specs import Bounded, Composite, Unbounded
from canter.envs import GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv, check_env_specs
from tests.toy_envs import ArrayCounter, Counter, GymCounter


class Spoiled(Counter):
    """A counter whose steps, or resets, pass through a function that spoils them."""

    def __init__(self, on_step=None, on_reset=None, length=(3, 4)):
        super().__init__(length)
        self.on_step, self.on_reset = on_step or (lambda data: data), on_reset or (lambda data: data)

    def _reset(self, tensordict):
        return self.on_reset(super()._reset(tensordict).clone())

    def _step(self, tensordict):
        return self.on_step(super()._step(tensordict).clone())


class HandsBack(Counter):
    def _step(self, tensordict):
        return tensordict.update(super()._step(tensordict))


def setting(**entries):
    return lambda data: data.update({key: torch.as_tensor(value) for key, value in entries.items()})


def raises(message):
    return pytest.raises(AssertionError, match=re.escape(message))


@pytest.mark.parametrize(
    "make",
    [
        Counter,
        HandsBack,
        lambda: Counter([2, 3]),
        lambda: ArrayCounter([2, 3], max_steps=2),
        lambda: GymEnv("CartPole-v1"),
        lambda: GymEnv("Blackjack-v1"),
        lambda: TransformedEnv(SerialEnv(2, lambda: GymEnv("Pendulum-v1")), StepCounter(5)),
        lambda: SerialEnv(2, lambda: Counter([1, 2, 3])),
    ],
)
def test_sound_envs_pass_and_are_left_as_they_were(make):
    env = make()
    attributes = set(vars(env))
    check_env_specs(env, seed=0, steps=20)
    assert set(vars(env)) == attributes


NO, YES = [[False], [False]], [[False], [True]]
FAULTS = {
    "At step 1: 'observation' holds nan at index [1, 0]": setting(observation=[[0.0], [np.nan]]),
    "At step 1: 'reward' holds -inf at index [0, 0]": setting(reward=[[-np.inf], [0.0]]),
    "'observation' has dtype torch.float64, not torch.float32": setting(observation=np.zeros((2, 1))),
    "'reward' has dtype torch.int64, not torch.float32": setting(reward=[[1], [1]]),
    "'observation' the shape [2, 2], not [2, 1]": setting(observation=torch.zeros(2, 2)),
    "gave no 'observation'": lambda data: data.exclude("observation"),
    "gave no 'reward'": lambda data: data.exclude("reward"),
    "gave 'extra', which no spec lists": setting(extra=[1, 2]),
    "index [1, 0] has done=False, terminated=True": setting(done=NO, terminated=YES),
    "has done=True, terminated=False, truncated=False": setting(done=YES, terminated=NO, truncated=NO),
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.parametrize("wrap", [lambda env: env, TransformedEnv], ids=["plain", "transformed"])
def test_a_faulty_step_is_named(message, wrap):
    with raises(message) as caught:
        check_env_specs(wrap(Spoiled(FAULTS[message])))
    assert isinstance(caught.value, EnvOutputError)


def test_a_faulty_reset_is_named():
    with raises("At the first reset: The env gave 'extra'"):
        check_env_specs(Spoiled(on_reset=setting(extra=[1, 2])))
    with raises("'done' is true at index [1, 0], but the episode has just begun"):
        check_env_specs(Spoiled(on_reset=setting(done=YES)))
    firsts = iter([0.0, np.inf])
    with raises("At the reset after step 3: 'observation' holds inf at index [0, 0]"):
        check_env_specs(Spoiled(on_reset=lambda data: data.fill_("observation", next(firsts))))


def test_a_value_outside_its_bounds_is_named_with_its_spec():
    env = Counter([2, 5])
    env.observation_spec = Bounded(0, 4, (2, 1))
    with raises("At step 4: 'observation' holds 5.0 at index [1, 0]. Its spec is Bounded(low=0, high=4"):
        check_env_specs(env)


def test_nested_keys_are_named():
    fill = lambda data: data.set(("arm", "angle"), torch.full((2, 1), 9.0))  # noqa: E731
    env = Spoiled(fill, fill)
    env.observation_spec = Composite(
        {"observation": Unbounded((2, 1)), ("arm", "angle"): Bounded(-1, 1, (2, 1))}, shape=2
    )
    with raises("('arm', 'angle') holds 9.0 at index [0, 0]"):
        check_env_specs(env)


def test_dtypes_can_be_ignored_and_a_tensordict_reaches_the_reset():
    env = Spoiled(setting(observation=np.zeros((2, 1))))
    check_env_specs(env, check_dtype=False, tensordict=TensorDict(goal=torch.ones(2), batch_size=2), steps=5)
    with raises("has dtype"):
        check_env_specs(env)


def test_fractions_in_a_space_of_whole_numbers_are_found():
    env = gymnasium.wrappers.TransformObservation(
        GymCounter(), lambda value: value / 2, gymnasium.spaces.Box(0, 255, (1,), np.uint8)
    )
    with raises("'observation' holds 0.5 at index [0], which the dtype of its space, uint8, cannot hold"):
        check_env_specs(GymWrapper(env))


def test_bad_arguments():
    with pytest.raises(TypeError, match="GymWrapper"):
        check_env_specs(GymCounter())
    with pytest.raises(UsageError, match="at least 1"):
        check_env_specs(Counter(), steps=0)
