"""Envs and transforms behave as TorchRL's, and canter's own as they did."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

import canter
from canter.torchrl import data, envs
from tests.compat.oracle import agrees, ours, steady, walker


def through(rl, *transforms, steps=6):
    env = rl.envs.TransformedEnv(walker(rl), rl.envs.Compose(*transforms))
    return env, env.rollout(steps, steady, break_when_any_done=False)


@agrees
def test_clip_and_sign(rl):
    clip = rl.envs.ClipTransform(["observation"], in_keys_inv=["action"], low=-1.25, high=0.5)
    env, steps = through(rl, clip, rl.envs.SignTransform(["reward"]))
    spaces = env.observation_spec["observation"].space, env.reward_spec.space, env.action_spec.space
    return steps, env.base_env.last_action, [(space.low, space.high) for space in spaces]


@agrees
def test_unsqueeze_and_exclude(rl):
    lift = rl.envs.UnsqueezeTransform(-2, in_keys=["observation"], out_keys=["lifted"])
    env, steps = through(rl, lift, rl.envs.ExcludeTransform("observation"))
    stored = rl.envs.ExcludeTransform("lifted", ("next", "reward"), "absent")(steps)
    return steps, stored, env.fake_tensordict()


@agrees
def test_batch_size_transform(rl):
    batch = rl.envs.SerialEnv(4, [lambda n=n: walker(rl, n) for n in (2, 3, 4, 5)])
    env = rl.envs.TransformedEnv(
        batch, rl.envs.BatchSizeTransform(reshape_fn=lambda step: step.reshape(2, 2))
    )
    return env.rollout(2, steady), list(env.action_spec.shape), env.fake_tensordict()


def test_a_reshaped_batch_resets_the_right_rows():
    def counts(*reshape):
        batch = envs.SerialEnv(4, [lambda n=n: walker(ours, n) for n in (2, 3, 4, 5)])
        env = envs.TransformedEnv(batch, envs.Compose(*reshape, envs.StepCounter()))
        return env.rollout(7, break_when_any_done=False)["step_count"]

    reshaped = counts(envs.BatchSizeTransform(reshape_fn=lambda step: step.reshape(2, 2)))
    assert_close(reshaped, counts().reshape(2, 2, 7, 1))
    with pytest.raises(canter.UsageError, match="in order"):
        counts(envs.BatchSizeTransform(reshape_fn=lambda step: step.reshape(2, 2).permute(1, 0)))


@agrees
def test_noop_reset(rl):
    env, steps = through(rl, rl.envs.StepCounter(), rl.envs.NoopResetEnv(2, random=False))
    return steps, env.reset()


def test_noops_vary_with_the_seed_and_fail_clearly():
    env = envs.TransformedEnv(walker(ours), envs.NoopResetEnv(3))
    env.set_seed(0)
    assert {int(env.reset()["observation"][0]) for _ in range(40)} == {0, 1, 2}
    with pytest.raises(canter.UsageError, match="Lower noops"):
        envs.TransformedEnv(walker(ours), envs.NoopResetEnv(9, random=False)).reset()
    with pytest.raises(canter.UsageError, match="inside each env"):
        envs.TransformedEnv(envs.SerialEnv(2, lambda: walker(ours)), envs.NoopResetEnv())


def test_end_of_life_marks_lost_lives_and_ends():
    batch = envs.SerialEnv(2, [lambda: walker(ours, 5), lambda: walker(ours, 3)])
    env = envs.TransformedEnv(batch, envs.EndOfLifeTransform(eol_attribute="lives"))
    steps = env.rollout(5, break_when_any_done=False)
    assert steps["next", "end-of-life"][..., 0].int().tolist() == [[0, 1, 0, 1, 1], [0, 1, 1, 0, 1]]
    assert steps["lives"].tolist() == [[9, 9, 8, 8, 7], [9, 9, 8, 9, 9]]
    envs.check_env_specs(env)
    with pytest.raises(canter.UsageError, match="eol_attribute"):
        envs.TransformedEnv(walker(ours), envs.EndOfLifeTransform())


@agrees
def test_specs_and_attributes(rl):
    env = rl.envs.TransformedEnv(rl.envs.ParallelEnv(1, lambda: walker(rl), serial_for_single=True))
    env.append_transform(rl.envs.RewardSum())
    env.reset()
    visited, was_closed = [], env.is_closed
    env.apply(lambda part: visited.append(isinstance(part, rl.envs.RewardSum)))
    shapes = [
        env.specs["input_spec", "full_action_spec", "action"].shape,
        env.output_spec["full_reward_spec", "reward"].shape,
        env.full_action_spec_unbatched["action"].shape,
        env.full_done_spec_unbatched["done"].shape,
        env.transform[0].parent.output_spec["full_observation_spec"].zero()["observation"].shape,
    ]
    fake = env.fake_tensordict()
    env.close()
    return (
        shapes,
        fake,
        sum(visited),
        was_closed,
        env.is_closed,
        isinstance(env.observation_spec, rl.data.Composite),
    )


@agrees
def test_vecnorm_learns_in_evaluation_mode(rl):
    env = rl.envs.TransformedEnv(walker(rl), rl.envs.VecNorm(["observation"], decay=1.0)).eval()
    return env.rollout(4, steady), env.transform.loc


@agrees
def test_vecnorms_eps_is_the_least_variance(rl):
    return through(rl, rl.envs.VecNorm(["observation"], eps=0.81))[1]


def test_canters_own_vecnorm_stands_still_and_warns_if_it_knows_nothing():
    env = canter.envs.TransformedEnv(walker(canter), canter.envs.VecNorm(["observation"])).eval()
    with pytest.warns(UserWarning, match="no statistics"):
        assert env.rollout(3)["observation"][:, 0].tolist() == [0, 1, 2]


def test_an_env_creator_shares_statistics():
    def make():
        return envs.TransformedEnv(walker(ours), envs.VecNorm(["observation"], decay=1.0))

    for maker, mean in ((envs.EnvCreator(make), 1.2), (make, 0.0)):
        first, second = maker(), maker()
        first.rollout(3)
        second.reset()
        assert second.transform.loc["observation"][0].item() == pytest.approx(mean)


@agrees
def test_reset_and_project_write_in_place(rl):
    env, given = walker(rl), TensorDict(other=torch.ones(1))
    batch = rl.envs.SerialEnv(2, lambda: walker(rl))
    going = batch.step(steady(batch.reset()))["next"].exclude("reward")
    batch.reset(going.set("_reset", torch.tensor([[True], [False]])))
    action = TensorDict(action=torch.tensor([5.0]))
    return env.reset(given) is given, given, going, env.full_action_spec.project(action) is action, action


def test_canters_own_reset_and_project_leave_their_argument():
    env, given = walker(canter), TensorDict(action=torch.tensor([5.0]))
    assert "observation" in env.reset(given)
    assert env.full_action_spec.project(given)["action"] == 2
    assert given.to_dict() == {"action": 5}


@agrees
def test_dropout_is_off_until_train(rl):
    class Dropping(rl.envs.Transform):
        def __init__(self):
            super().__init__(["observation"], ["observation"])
            self.dropout = torch.nn.Dropout(1.0)

        def _apply_transform(self, value):
            return self.dropout(value)

    env, steps = through(rl, Dropping())
    return steps, env.train().rollout(3, steady)


@agrees
def test_a_chain_works_outside_an_env(rl):
    chain = rl.envs.Compose(
        rl.envs.ObservationNorm(1.0, 2.0, in_keys=["a"]),
        rl.envs.RewardScaling(0.0, 3.0),
        rl.envs.UnsqueezeTransform(-2, in_keys=["a"]),
    )
    spec = chain.transform_observation_spec(rl.data.Composite(a=rl.data.Bounded(0, 1, (2,))))["a"]
    return chain._call(TensorDict(a=torch.ones(2), reward=torch.ones(1))), spec.space.low, spec.space.high


def test_a_transform_may_hold_a_chain():
    class Holder(envs.Transform):
        def __init__(self, *parts):
            super().__init__()
            self.chain = envs.Compose(*parts)

        def _call(self, step):
            return self.chain._call(step)

        def transform_observation_spec(self, spec):
            return self.chain.transform_observation_spec(spec)

    def parts():
        return envs.ObservationNorm(1.0, 2.0, ["observation"]), envs.CatTensors(["observation"], "joined")

    (held, steps), (flat, expected) = through(ours, Holder(*parts())), through(ours, *parts())
    assert held.observation_spec == flat.observation_spec
    assert (steps == expected).all()
    with pytest.raises(canter.UsageError, match="running env"):
        envs.Compose(envs.VecNorm(["a"]))._call(TensorDict(a=torch.ones(1)))


def test_an_unlocked_env_takes_any_batch_and_passes_gradients():
    class Drift(envs.EnvBase):
        batch_locked = False

        def __init__(self):
            super().__init__()
            self.observation_spec = self.state_spec = data.Composite(x=data.Unbounded((1,)))
            self.action_spec = data.Unbounded((1,))

        def _reset(self, given):
            return TensorDict(x=torch.ones(*given.shape, 1), batch_size=given.shape)

        def _step(self, step):
            x = step["x"] + step["action"]
            return TensorDict(x=x, reward=x, done=x > 99, batch_size=step.shape)

    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    env = envs.TransformedEnv(Drift(), envs.StepCounter())
    steps = env.rollout(3, TensorDictModule(layer, ["x"], ["action"]), tensordict=TensorDict(batch_size=[5]))
    steps["next", "reward"][:, -1].sum().backward()
    assert steps.shape == (5, 3)
    assert_close(layer.weight.grad, torch.tensor([[5 * 3 * 2.0**2]]))  # Five times the slope of (1 + w)³.


def test_keywords_that_change_results_are_honoured_or_refused():
    env = walker(ours)
    steps = env.rollout(2, set_truncated=True, return_contiguous=True, auto_cast_to_device=True)
    assert steps["next", "truncated"].flatten().tolist() == [False, True]
    with pytest.raises(canter.UsageError, match="break_when_all_done=True"):
        env.rollout(2, break_when_all_done=True)
    with pytest.raises(TypeError, match="max_step"):
        env.rollout(2, max_step=3)
    with pytest.raises(canter.UsageError, match="moves no env"):
        env.to("meta")
    with pytest.raises(canter.UsageError, match="gymnasium"):
        envs.set_gym_backend("jim")


def test_a_spec_put_into_input_spec_reaches_the_env_and_one_put_into_a_copy_does_not():
    env = walker(ours)
    env.input_spec.clone()["full_action_spec"] = data.Composite(lost=data.Unbounded(1))
    assert env.action_keys == ["action"]
    env.input_spec["full_action_spec"] = data.Composite(push=data.Unbounded(1))
    assert env.action_keys == ["push"]
    env.specs["input_spec", "full_action_spec"] = data.Composite(pull=data.Unbounded(1))
    assert env.action_keys == ["pull"]


@agrees
def test_a_loop_of_ones_own_resets_the_rows_that_ended(rl):
    env = rl.envs.SerialEnv(2, [lambda: walker(rl, 2), lambda: walker(rl, 3)])
    state, seen = env.reset(), []
    for _ in range(4):
        state = env.step_mdp(env.step(steady(state)))
        seen += [state.clone(), env.any_done(state)]
        state = env.maybe_reset(state)
    return seen, env.numel(), env.batch_dims, list(env.shape), len(env.state_keys)


@agrees
def test_a_gym_env_made_for_a_policy(rl):
    policies = rl.modules.GRUModule(3, 1, in_key="observation", out_key="action"), torch.nn.Identity()
    return [
        rl.envs.GymEnv("Pendulum-v1", policy=policy).reset().exclude("observation") for policy in policies
    ]


@agrees
def test_a_batch_size_for_an_env_that_takes_any(rl):
    class Counter(rl.envs.EnvBase):
        batch_locked = False

        def __init__(self):
            super().__init__()
            self.observation_spec = rl.data.Composite(count=rl.data.Unbounded((1,)))
            self.state_spec = self.observation_spec.clone()
            self.action_spec = rl.data.Unbounded((1,))

        def _reset(self, tensordict, **kwargs):
            shape = () if tensordict is None else tensordict.shape
            return TensorDict(count=torch.zeros(*shape, 1), batch_size=shape)

        def _step(self, tensordict):
            count = tensordict["count"] + tensordict["action"]
            return TensorDict(count=count, reward=count, done=count > 9, batch_size=tensordict.shape)

        def _set_seed(self, seed):
            pass

    env = rl.envs.TransformedEnv(Counter(), rl.envs.BatchSizeTransform(batch_size=[3]))
    env.set_seed(0)
    steps = env.rollout(4, steady, tensordict=TensorDict(batch_size=[3]))
    return steps["next", "count"], list(env.batch_size), list(env.action_spec.shape)


def test_keywords_that_would_change_results_are_refused():
    with pytest.raises(canter.UsageError, match="batch_locked = False"):
        envs.TransformedEnv(walker(ours), envs.BatchSizeTransform(batch_size=[3]))
    with pytest.raises(canter.UsageError, match="new_api"):
        envs.VecNorm(["observation"], new_api=True)
    with pytest.raises(canter.UsageError, match="mp_start_method"):
        envs.ParallelEnv(2, lambda: walker(ours), mp_start_method="spwan")
