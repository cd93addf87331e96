"""Transforms as users write them."""

import pytest
import torch
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.core.specs import Bounded, Unbounded
from canter.envs import Compose, ObservationNorm, SerialEnv, Transform, TransformedEnv, step_mdp
from tests.envs.transforms.scenes import assert_specs_hold, fixed_policy, run, scene
from tests.toy_envs import ArrayCounter, Counter, assert_same, values

ACT = fixed_policy([0.0])
BATCHES = {
    "batched": lambda: Counter([2, 3]),
    "arrays": lambda: ArrayCounter([2, 3]),
    "serial": lambda: SerialEnv(2, [lambda: Counter(2), lambda: Counter(3)]),
}


class ByKey(Transform):
    def __init__(self):
        super().__init__(in_keys=["observation"])

    def _apply_transform(self, value):
        return value.mul_(10)  # In place, which must not reach the env's own tensor.


class ByCall(Transform):
    def _call(self, data):
        return data.set("observation", 10 * data["observation"]).set("reward", -data["reward"])


class ByStep(Transform):
    def _step(self, before, after):
        return after.set("observation", 10 * after["observation"] + before["action"])


def by_function(data):
    return data.set("observation", 10 * data["observation"])


class RunningTotal(Transform):
    """Keeps its state in a plain attribute."""

    total = None

    def _call(self, data):
        self.total = self.total + data["observation"]
        return data.set("total", self.total)

    def _reset(self, request, fresh):
        partial = request is not None and "_reset" in request
        first = fresh["observation"]
        self.total = torch.where(request["_reset"], first, self.total) if partial else first
        return fresh.set("total", self.total)

    def transform_observation_spec(self, spec):
        spec["total"] = spec["observation"].clone()
        return spec


@pytest.mark.parametrize("make_env", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("make", [ByKey, ByCall, ByStep, lambda: by_function])
def test_a_transform_that_defines_only_its_step_changes_first_observations_too(make, make_env):
    data = run(TransformedEnv(make_env(), make()), ACT, 5)
    assert values(data, "observation") == [[10, 20, 10, 20, 10], [10, 20, 30, 10, 20]]
    assert values(data, ("next", "observation")) == [[20, 30, 20, 30, 20], [20, 30, 40, 20, 30]]
    assert "reward" not in data


def test_a_reset_of_its_own_is_all_that_the_first_observation_gets():
    class Later(ByKey):
        def _reset(self, request, fresh):
            return fresh

    assert values(run(TransformedEnv(Counter(2), Later()), ACT, 3), "observation") == [1, 20, 1]


@pytest.mark.parametrize("make_env", BATCHES.values(), ids=BATCHES)
def test_state_survives_the_resets_of_other_rows(make_env):
    env = TransformedEnv(make_env(), RunningTotal())
    data = run(env, ACT, 6)
    assert values(data, ("next", "total")) == [[3, 6, 3, 6, 3, 6], [3, 6, 10, 3, 6, 10]]
    assert_specs_hold(env, data)


def test_plain_attributes_are_saved_with_the_env():
    env, fresh = (TransformedEnv(Counter(9), RunningTotal()) for _ in range(2))
    start = step_mdp(run(env, ACT, 2)[-1])
    assert fresh.load_state_dict(env.state_dict())
    assert fresh.step(ACT(start))["next", "total"].item() == 10
    env.transform.socket = object()
    assert not fresh.load_state_dict(env.state_dict())


def test_the_inverse_reaches_the_env_and_not_the_data():
    class Halve(Transform):
        def _inv_apply_transform(self, value):
            return value.div_(2)

    halved = run(TransformedEnv(scene(), Halve(in_keys_inv=["action"])), fixed_policy([1.0, 0.5]))
    assert_same(halved["next"], run(scene(), fixed_policy([0.5, 0.25]))["next"])
    assert halved["action"][0].tolist() == [1.0, 0.5]


@pytest.mark.parametrize(("flag", "terminated"), [("done", True), ("terminated", True), ("truncated", False)])
def test_one_flag_is_enough_to_end_an_episode(flag, terminated):
    def end(data):
        return data.set(flag, data["observation"][..., 0] > 2)  # Without its last dimension.

    data = run(TransformedEnv(Counter([9, 9]), end), ACT, 3)
    assert values(data, ("next", "done")) == [[False, True, False]] * 2
    assert values(data, ("next", "terminated")) == [[False, terminated, False]] * 2


def test_the_stand_in_reward_of_a_first_observation_ends_nothing():
    env = TransformedEnv(Counter(9), lambda data: data.set("terminated", data["reward"] < 1))
    assert not env.reset()["terminated"]


def test_changing_a_spec_in_place_leaves_the_base_env_alone():
    class Widen(Transform):
        def transform_observation_spec(self, spec):
            spec["observation"].space.high.mul_(2)
            return spec

    env = TransformedEnv(scene(), Widen()).append_transform(ByKey())
    assert env.observation_spec["observation"] == Bounded(-1, 2, (3,))
    assert env.base_env.observation_spec["observation"] == Bounded(-1, 1, (3,))


def test_the_parent_has_the_earlier_transforms_and_the_envs_attributes():
    env = TransformedEnv(Counter(4), Compose(RunningTotal(), ByKey()))
    assert env.transform[1].parent.observation_spec["total"] == Unbounded(1)
    assert env.transform[1].parent.lengths.item() == 4


def test_on_stored_data():
    data = TensorDict(observation=torch.ones(2), batch_size=[2])
    assert ByKey()(data.clone())["observation"].tolist() == [10, 10]
    assert Compose(by_function)(data.clone())["observation"].tolist() == [10, 10]
    with pytest.raises(UsageError, match="no meaning on stored data"):
        ByStep()(data)
    with pytest.raises(UsageError, match="reads 'observation'"):
        ByKey()(TensorDict(other=torch.ones(2)))


def test_the_inverse_on_stored_data_keeps_text_and_leaves_its_input_alone():
    data = TensorDict(action=torch.tensor([5.0]), note="kept")
    inverted = ObservationNorm(1, 2, in_keys_inv="action").inv(data)
    assert (inverted["action"].item(), inverted["note"], data["action"].item()) == (2, "kept", 5)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (Transform(in_keys=["observatoin"]), "Did you mean observation"),
        (Transform(in_keys_inv=["acton"]), "Did you mean action"),
        (Transform(in_keys=[("next", "reward")]), "takes 'reward' in place of"),
    ],
)
def test_keys_that_the_env_lacks_are_refused(transform, message):
    with pytest.raises(UsageError, match=message):
        TransformedEnv(Counter(), transform)


def test_methods_that_would_be_ignored_are_refused():
    with pytest.raises(TypeError, match="transform_action_spec"):
        type("Mine", (Transform,), {"transform_input_spec": None})
    with pytest.raises(TypeError, match="subclass Transform"):
        type("Mine", (ObservationNorm,), {"_apply_transform": None})
    with pytest.raises(TypeError, match="must return the TensorDict"):
        TransformedEnv(Counter(), lambda data: None).reset()
