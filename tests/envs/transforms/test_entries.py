import pytest
import torch
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.envs import CatTensors, Compose, DoubleToFloat, RenameTransform, StepCounter, TransformedEnv
from tests.envs.transforms.scenes import assert_specs_hold, fixed_policy, parts, run, scene
from tests.toy_envs import Counter, assert_same


def test_all_observations_are_joined_by_default():
    chain = Compose(RenameTransform("observation", "twin", create_copy=True), CatTensors(), StepCounter())
    env = TransformedEnv(Counter(3), chain)
    assert run(env, fixed_policy([0.0]), 2)["observation_vector"].tolist() == [[1, 1], [2, 2]]
    assert env.observation_keys == ["observation_vector", "step_count"]


@pytest.mark.parametrize(
    "make",
    [lambda envs: envs.DoubleToFloat(), lambda envs: envs.RenameTransform([], [], ["push"], ["action"])],
)
def test_both_directions_on_stored_data_equal_torchrls(make):
    raw = run(scene())
    ours, theirs = (make(parts(library)[0]) for library in ("canter", "torchrl"))
    assert_same(ours(raw.clone()), theirs(raw.clone()))
    assert_same(ours.inv(raw.clone()), theirs.inv(raw.clone()))


def test_a_flag_can_be_copied():
    env = TransformedEnv(scene(), RenameTransform("terminated", "over", create_copy=True))
    data = run(env)
    assert torch.equal(data["next", "over"], data["next", "terminated"])
    assert_specs_hold(env, data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CatTensors(dim=0), "from the end"),
        (lambda: CatTensors()(TensorDict(x=[1])), "give it in_keys"),
        (lambda: TransformedEnv(scene(), CatTensors(["observation", "pixels"])), "cannot join the shapes"),
        (lambda: TransformedEnv(scene(), CatTensors(["observation", "scalar"])), "'scalar'"),
        (lambda: TransformedEnv(scene(), RenameTransform("done", "over")), "create_copy"),
        (lambda: RenameTransform(["a", "b"], ["c"]), "one output key"),
        (lambda: DoubleToFloat(out_keys="x"), "in_keys"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()
