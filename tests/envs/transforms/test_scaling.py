import pytest
import torch
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.core.specs import Bounded
from canter.envs import ObservationNorm, RewardClipping, RewardScaling, SerialEnv, TransformedEnv
from tests.envs.transforms.scenes import assert_specs_hold, parts, run, scene
from tests.toy_envs import Counter


@pytest.mark.parametrize("standard", [True, False])
@pytest.mark.parametrize(
    ("key", "options", "shape"),
    [
        ("observation", {}, (3,)),
        ("pixels", {"reduce_dim": (0, -2, -3), "cat_dim": 0, "keep_dims": (-2, -3)}, (1, 1, 3)),
    ],
)
def test_init_stats_equals_torchrls(standard, key, options, shape):
    def measured(library):
        envs = parts(library)[0]
        norm = envs.ObservationNorm(in_keys=[key], standard_normal=standard)
        floats = envs.ObservationNorm(0.0, 1.0, ["pixels"])
        # Episodes of one step, so that the random actions leave the frames alone.
        env = envs.TransformedEnv(scene(1, library), envs.Compose(floats, norm))
        env.transform[-1].init_stats(10, **options)
        return norm.loc, norm.scale

    ours = measured("canter")
    assert ours[0].shape == shape
    torch.testing.assert_close(ours, measured("torchrl"), rtol=1e-4, atol=1e-4)


def test_init_stats_on_a_batch_and_the_specs_after_it():
    env = TransformedEnv(SerialEnv(2, scene), ObservationNorm(in_keys="observation", standard_normal=True))
    with pytest.raises(UsageError, match=r"Try reduce_dim=\(0, 1\)"):
        env.transform.init_stats(12)
    with pytest.raises(UsageError, match="call init_stats"):
        env.reset()
    env.transform.init_stats(12, reduce_dim=(0, 1), cat_dim=1)
    assert isinstance(env.observation_spec["observation"], Bounded)
    assert_specs_hold(env, run(env))
    with pytest.raises(UsageError, match="already"):
        env.transform.init_stats(12, (0, 1))


def test_measured_statistics_load_into_a_blank_one():
    env, blank = (TransformedEnv(scene(), ObservationNorm(in_keys="observation")) for _ in range(2))
    env.transform.init_stats(9)
    blank.load_state_dict(env.state_dict())
    assert blank.observation_spec == env.observation_spec
    assert torch.equal(blank.reset()["observation"], env.reset()["observation"])


def test_a_saved_norm_maps_14_to_2_and_follows_edits():
    norm = ObservationNorm(in_keys="x", standard_normal=True)
    norm.load_state_dict(ObservationNorm(10, 2, "x", standard_normal=True).state_dict())
    assert norm(TensorDict(x=14))["x"].item() == 2
    norm.loc.fill_(0)
    assert norm(TensorDict(x=14))["x"].item() == 7


def test_a_scale_of_zero_is_raised_and_a_negative_one_is_kept():
    assert ObservationNorm(0, 0, "x", standard_normal=True, eps=0.5)(TensorDict(x=1.0))["x"].item() == 2
    assert RewardScaling(0, -2)(TensorDict(reward=1.0))["reward"].item() == -2


def test_the_action_spec_is_what_the_inverse_maps_onto_the_envs():
    env = TransformedEnv(scene(), ObservationNorm(1, 2, in_keys_inv="action", out_keys_inv="push"))
    assert (env.action_key, env.action_spec) == ("push", Bounded([-3, 1], [5, 3]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ObservationNorm(0, 1), "in_keys"),
        (lambda: ObservationNorm(0, None, "x"), "both loc and scale"),
        (lambda: ObservationNorm(float("nan"), 1, "x"), "finite"),
        (lambda: ObservationNorm(in_keys="x").init_stats(9), "add this ObservationNorm"),
        (lambda: TransformedEnv(Counter(), ObservationNorm([0, 0], 1, "observation")), "does not fit"),
        (lambda: RewardClipping(1, -1), "at most"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()
