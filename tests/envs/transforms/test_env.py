"""`TransformedEnv` and `Compose`."""

import copy
import pickle

import pytest
import torch
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.envs import (
    CatFrames,
    CatTensors,
    Compose,
    ObservationNorm,
    RenameTransform,
    RewardSum,
    StepCounter,
    TransformedEnv,
    VecNorm,
)
from tests.envs.transforms.scenes import fixed_policy, run
from tests.toy_envs import Counter, assert_same, values

ACT = fixed_policy([0.0])


def add(loc, **keys):
    return ObservationNorm(loc, 1, **keys or {"in_keys": "observation"})


def times(scale, **keys):
    return ObservationNorm(0, scale, **keys or {"in_keys": "observation"})


def first(env):
    return env.reset()["observation"].item()


def test_a_chain_runs_in_order_and_its_inverse_backwards():
    keys = {"in_keys": "x", "in_keys_inv": "x"}
    chain = Compose(add(1, **keys), Compose(times(10, **keys)))
    forward = chain(TensorDict(x=torch.tensor(2.0)))
    assert (forward["x"].item(), chain.inv(forward)["x"].item()) == (30, 2)
    assert (len(chain), len(chain[:1]), type(chain[-1])) == (2, 1, Compose)


def test_append_insert_and_assignment_take_effect_at_once():
    env = TransformedEnv(Counter(), add(1))
    assert env.append_transform(times(10)) is env
    assert first(env) == 20
    assert first(env.insert_transform(0, times(3))) == 40
    env.transform.append(StepCounter())
    assert "step_count" in env.observation_spec
    env.transform = add(5)
    assert (first(env), env.observation_keys) == (6, ["observation"])


def test_a_transform_that_does_not_fit_changes_nothing():
    env, counter = TransformedEnv(Counter(), add(1)), StepCounter()
    with pytest.raises(UsageError, match="missing"):
        env.append_transform(Compose(counter, add(1, in_keys="missing")))
    with pytest.raises(UsageError, match="missing"):
        env.transform = add(1, in_keys="missing")
    assert (first(env), len(env.transform)) == (2, 1)
    assert "step_count" in TransformedEnv(Counter(), counter).observation_spec


@pytest.mark.parametrize("unwrap", [True, False])
def test_wrapping_twice(unwrap):
    base = Counter()
    inner = base.append_transform(add(1))
    outer = TransformedEnv(inner, times(10), auto_unwrap=unwrap)
    assert outer.base_env is (base if unwrap else inner)
    assert (first(outer), first(inner), outer.lengths.item()) == (20, 2, 2)


def test_a_transform_serves_one_env_once():
    transform = add(1)
    TransformedEnv(Counter(), transform)
    twin = transform.clone()
    for chain in (transform, Compose(twin, twin)):
        with pytest.raises(UsageError, match="clone"):
            TransformedEnv(Counter(), chain)
    assert first(TransformedEnv(Counter(), twin)) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_by_itself(duplicate):
    env = TransformedEnv(Counter(5), Compose(VecNorm(), CatFrames(2, -1, "observation"), StepCounter()))
    start = env.reset()
    twin = duplicate(env)
    assert_same(*(each.rollout(3, ACT, auto_reset=False, tensordict=start) for each in (env, twin)))
    assert len(twin.append_transform(RewardSum()).transform) == len(env.transform) + 1


def test_default_keys_follow_a_change_earlier_in_the_chain():
    env = TransformedEnv(Counter(), RewardSum()).insert_transform(0, RenameTransform("reward", "pay"))
    assert values(run(env, ACT, 2), ("next", "episode_pay")) == [1, 2]


@pytest.mark.parametrize("make", [CatTensors, lambda: times(2, in_keys="step_count")])
def test_an_entry_that_an_earlier_transform_reads_back_is_protected(make):
    with pytest.raises(UsageError, match="'step_count', which StepCounter needs"):
        TransformedEnv(Counter(), Compose(StepCounter(), make()))


def test_wrong_things_are_refused():
    with pytest.raises(TypeError, match="GymWrapper"):
        TransformedEnv(object())
    with pytest.raises(TypeError, match="Transform object"):
        TransformedEnv(Counter(), StepCounter)
    with pytest.raises(UsageError, match="other transforms"):
        TransformedEnv(Counter(), lambda data: data).load_state_dict(TransformedEnv(Counter()).state_dict())
