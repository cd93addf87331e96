import pytest
import torch
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.core.specs import Bounded, Categorical, OneHot
from canter.envs import (
    ActionDiscretizer,
    ActionMask,
    CatTensors,
    Compose,
    FrameSkipTransform,
    RenameTransform,
    RewardClipping,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from tests.envs.transforms.scenes import assert_specs_hold, fixed_policy, parts, run, scene
from tests.toy_envs import ArrayCounter, Counter, assert_same, values

ACT = fixed_policy([0.0])


def with_action(spec, env=None):
    env = env or scene(9, action_dtype=spec.dtype)
    env.action_spec = spec
    return env


@pytest.mark.parametrize("spec", [Categorical(4), Categorical(4, (1,)), OneHot(4)], ids=str)
@pytest.mark.parametrize("place", ["alone", "inside", "outside", "renamed"])
def test_random_actions_are_all_the_legal_ones(spec, place):
    def masked(env=None):
        return TransformedEnv(env or with_action(spec), ActionMask())

    env = {
        "alone": masked,
        "inside": lambda: SerialEnv(2, masked),
        "outside": lambda: masked(SerialEnv(2, lambda: with_action(spec))),
        "renamed": lambda: masked().append_transform(
            RenameTransform("action_mask", "legal", "action", "move")
        ),
    }[place]()
    data = env.rollout(120, break_when_any_done=False).reshape(-1)
    action = data[env.action_key]
    choices = action.int().argmax(-1) if isinstance(spec, OneHot) else action.flatten()
    drawn = set(zip((data["level"].flatten() % 4).tolist(), choices.tolist(), strict=True))
    assert drawn == {(barred, choice) for barred in range(4) for choice in range(4) if choice != barred}


@pytest.mark.parametrize("categorical", [True, False])
def test_a_scalar_action_becomes_one_choice(categorical):
    env = TransformedEnv(
        with_action(Bounded(0, 4, ())), ActionDiscretizer(4, "action", "bin", None, categorical)
    )
    assert_specs_hold(env, env.rollout(3))
    choices = torch.arange(4) if categorical else torch.eye(4).bool()
    assert env.transform.inv(TensorDict(bin=choices))["action"].tolist() == [0.5, 1.5, 2.5, 3.5]


def test_random_points_fill_the_interval_and_follow_the_seed():
    def points():
        env = TransformedEnv(
            scene(), ActionDiscretizer(4, sampling=ActionDiscretizer.SamplingStrategy.RANDOM)
        )
        env.set_seed(0)
        return env.transform.inv(TensorDict(action=torch.tensor([[0, 3]] * 500)))["action"]

    drawn = points()
    torch.testing.assert_close(
        torch.stack(drawn.aminmax(dim=0)), torch.tensor([[-2, 0.75], [-1, 1]]), atol=0.02, rtol=0
    )
    assert torch.equal(drawn, points())


def test_each_env_of_a_batch_keeps_its_own_bounds():
    makers = [lambda high=high: with_action(Bounded(0, high, (2,))) for high in (1, 8)]
    outside = TransformedEnv(SerialEnv(2, makers), ActionDiscretizer(4))
    inside = SerialEnv(2, [lambda make=make: TransformedEnv(make(), ActionDiscretizer(4)) for make in makers])
    assert_same(run(outside, fixed_policy([1, 3])), run(inside, fixed_policy([1, 3])))


@pytest.mark.parametrize("make_env", [lambda: Counter(5), lambda: ArrayCounter([5])])
def test_skipping_stops_at_an_episodes_end_and_inner_transforms_see_every_frame(make_env):
    inner = [StepCounter(), RewardSum(), RewardClipping(0.5, 1)]
    env = TransformedEnv(
        make_env(), Compose(*inner, FrameSkipTransform(3), StepCounter(step_count_key="acts"))
    )
    data = run(env, ACT, 3)
    assert_specs_hold(env, data)
    after = data.reshape(-1)["next"]
    assert (values(after, "observation"), values(after, "reward")) == ([4, 6, 4], [3, 2, 3])
    assert values(after, "step_count") == values(after, "episode_reward") == [3, 5, 3]
    assert values(after, "acts") == [1, 2, 1]


def test_skipping_equals_torchrls_within_an_episode():
    def rollout(library):
        envs = parts(library)[0]
        return run(envs.TransformedEnv(scene(6, library), envs.FrameSkipTransform(3)), steps=4)

    assert_same(rollout("canter"), rollout("torchrl"))


def test_skipping_inside_a_batch():
    env = SerialEnv(2, [lambda n=n: TransformedEnv(Counter(n), FrameSkipTransform(2)) for n in (3, 4)])
    assert values(run(env, ACT, 3), ("next", "reward")) == [[2, 1, 2], [2, 2, 2]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TransformedEnv(Counter([2, 3]), FrameSkipTransform(2)), "inside the batch"),
        (lambda: FrameSkipTransform(0), "at least 1"),
        (lambda: FrameSkipTransform(2)(TensorDict()), "stored data"),
        (lambda: ActionMask()(TensorDict()), "stored data"),
        (lambda: TransformedEnv(scene(), ActionMask()), "Categorical or OneHot"),
        (lambda: TransformedEnv(with_action(Categorical(5)), ActionMask()), r"shape \[5\]"),
        (
            lambda: TransformedEnv(
                with_action(Categorical(4)), Compose(ActionMask(), CatTensors("action_mask"))
            ),
            "which ActionMask needs",
        ),
        (lambda: ActionDiscretizer(0), "at least 1"),
        (lambda: ActionDiscretizer(3).inv(TensorDict(action=[0])), "running env"),
        (lambda: TransformedEnv(Counter(), ActionDiscretizer(3)), "finite bounds"),
        (lambda: TransformedEnv(scene(), ActionDiscretizer([3, 3, 3])), "has shape"),
        (
            lambda: run(TransformedEnv(scene(), ActionDiscretizer(3)), fixed_policy([0, 3])),
            "whole numbers below",
        ),
        (lambda: run(TransformedEnv(scene(), ActionDiscretizer(3))), "whole numbers below"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()
