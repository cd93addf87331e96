import numpy as np
import pytest
import torch
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.envs import CatFrames, SerialEnv, TransformedEnv, VecNorm
from tests.envs.transforms.scenes import assert_specs_hold, fixed_policy, parts, run, scene
from tests.toy_envs import Counter, assert_same

ACT = fixed_policy([0.0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decay", [1.0, 0.9])
def test_equals_torchrl(decay):
    def rollout(library):
        envs = parts(library)[0]
        transform = envs.VecNorm(["observation", "reward"], decay=decay, eps=1e-3)
        env = envs.TransformedEnv(scene(library=library), transform)
        env.observation_spec  # noqa: B018
        return run(env, steps=12)[3:]  # Its float32 sums of squares are rough while the spread is small.

    assert_same(rollout("canter"), rollout("torchrl"), rtol=1e-3, atol=1e-3)


def test_a_batch_counts_each_observation_once():
    def make():
        return SerialEnv(2, [lambda: scene(2), lambda: scene(5)])

    raw, env = run(make()), TransformedEnv(make(), VecNorm(["observation", "pixels"], decay=1))
    data = run(env)
    firsts = raw["observation"][raw["level"][..., 0] == 0]
    seen = np.concatenate([firsts, raw["next", "observation"].flatten(0, 1)]).astype(float)
    np.testing.assert_allclose(env.transform.loc["observation"], seen.mean(0))
    np.testing.assert_allclose(env.transform.scale["observation"], seen.std(0))
    last = (raw["next", "observation"][:, -1].numpy() - seen.mean(0)) / seen.std(0)
    np.testing.assert_allclose(data["next", "observation"][:, -1], last, rtol=1e-5)
    assert_specs_hold(env, data)


@pytest.mark.parametrize("stop", [lambda env: env.eval(), lambda env: env.transform.freeze()])
def test_a_saved_normaliser_maps_14_to_2_and_stands_still(stop):
    class Shifted(Counter):
        def _reset(self, tensordict):
            return super()._reset(tensordict).set("observation", self.lengths.float())

    trained = TransformedEnv(Shifted([8, 12]), VecNorm("observation"))
    trained.reset()
    env = TransformedEnv(Shifted(14), VecNorm("observation"))
    env.transform.load_state_dict(trained.transform.state_dict())
    stop(env)
    assert run(env, ACT, 5)["observation"][0].item() == 2
    assert (env.transform.loc["observation"].item(), env.transform.scale["observation"].item()) == (10, 2)
    alone = VecNorm("observation")
    alone.load_state_dict(trained.transform.state_dict())
    assert alone(TensorDict(observation=[14.0]))["observation"].item() == 2


def test_a_frozen_one_is_the_same_live_and_on_stored_data():
    keys = ["observation", ("next", "observation"), "reward"]
    env = TransformedEnv(Counter(4), VecNorm(keys, clip=1.0))
    run(env, ACT)
    live = run(env.eval(), ACT)
    assert_same(env.transform(run(Counter(4), ACT)), live)
    assert live["observation"].min() == -1


def test_statistics_follow_the_shape_until_they_have_data():
    env = TransformedEnv(Counter(), VecNorm("observation")).insert_transform(
        0, CatFrames(2, -1, "observation")
    )
    assert env.reset()["observation"].shape == (2,)
    with pytest.raises(UsageError, match="new VecNorm"):
        env.insert_transform(0, CatFrames(2, -1, "observation"))


def test_stored_data_needs_statistics():
    with pytest.raises(UsageError, match="no statistics"):
        VecNorm("observation")(TensorDict(observation=torch.ones(1)))
