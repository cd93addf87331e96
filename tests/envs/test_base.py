import copy
import io

import pytest
import torch
import torchrl.envs
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import canter.envs
from canter.core.errors import EnvOutputError, UsageError
from canter.core.policy import RandomPolicy
from canter.core.specs import Bounded, Categorical, Composite, Unbounded
from canter.envs import EnvBase, GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv, VecNorm
from canter.envs.twins import CartPole
from tests.toy_envs import ArrayCounter, Counter, GymCounter, assert_same, copy_observation, values

SINGLE = {"gym": lambda length: GymWrapper(GymCounter(length)), "tensordict": Counter}
BATCHED = {
    "serial gym": lambda lengths: SerialEnv(
        2, SINGLE["gym"], create_env_kwargs=[{"length": n} for n in lengths]
    ),
    "serial tensordict": lambda lengths: SerialEnv(2, [lambda n=n: Counter(n) for n in lengths]),
    "tensordict": Counter,
    "arrays": ArrayCounter,
}


@pytest.mark.parametrize("make", SINGLE.values(), ids=SINGLE)
def test_the_true_last_observation_is_kept_and_the_policy_sees_the_first(make):
    data = make(2).rollout(5, copy_observation, break_when_any_done=False)
    assert values(data, "observation") == values(data, "action") == [1, 2, 1, 2, 1]
    assert values(data, ("next", "observation")) == [2, 3, 2, 3, 2]
    assert values(data, ("next", "terminated")) == values(data, ("next", "done")) == [0, 1, 0, 1, 0]
    assert not data["done"].any()
    assert data.names == ["time"]


@pytest.mark.parametrize("make", BATCHED.values(), ids=BATCHED)
def test_rows_restart_on_their_own(make):
    data = TransformedEnv(make([2, 3]), StepCounter()).rollout(6, break_when_any_done=False)
    assert values(data, ("next", "step_count")) == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]
    assert values(data, "observation") == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]
    assert make([2, 3]).rollout(6).batch_size == (2, 2)


def test_a_counter_inside_the_batch_restarts_with_its_row():
    env = SerialEnv(2, [lambda n=n: Counter(n).append_transform(StepCounter()) for n in (2, 3)])
    data = env.rollout(6, break_when_any_done=False)
    assert values(data, ("next", "step_count")) == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]


@pytest.mark.parametrize("make", BATCHED.values(), ids=BATCHED)
def test_stepping_by_hand_equals_a_rollout(make):
    env, steps = make([2, 3]), []
    state = env.reset()
    for _ in range(7):
        step, state = env.step_and_maybe_reset(copy_observation(state))
        steps.append(step)
    assert_same(torch.stack(steps, 1), make([2, 3]).rollout(7, copy_observation, break_when_any_done=False))


@pytest.mark.parametrize("make", BATCHED.values(), ids=BATCHED)
def test_a_partial_reset_leaves_the_other_rows(make):
    env = make([5, 5])
    state = env.rand_step(env.reset())["next"].exclude("reward")
    state = env.reset(state.set("_reset", torch.tensor([[False], [True]])))
    assert values(state, "observation") == [2, 1]
    assert "_reset" not in state
    assert values(env.rand_step(state), ("next", "observation")) == [3, 2]


def test_a_batch_of_batches():
    data = SerialEnv(2, lambda: Counter([1, 2, 3])).rollout(4, break_when_any_done=False)
    assert data.batch_size == (2, 3, 4)
    assert values(data, "observation") == [[[1, 1, 1, 1], [1, 2, 1, 2], [1, 2, 3, 1]]] * 2


def test_a_long_rollout_grows_and_a_huge_limit_costs_nothing():
    data = ArrayCounter([1500]).rollout(10**12)
    assert values(data, "observation") == [list(range(1, 1501))]
    assert data["observation"].is_contiguous()


def test_going_on_from_a_given_step_and_the_callback():
    env, seen = Counter(9), []
    state = env.rollout(2)[-1]["next"]
    data = env.rollout(
        3, None, lambda _, step: seen.append(step["observation"].item()), auto_reset=False, tensordict=state
    )
    assert values(data, "observation") == [3, 4, 5]
    assert seen == [4, 5]


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("categorical", [False, True])
def test_rollouts_equal_torchrls(env_id, categorical):
    def roll(envs):
        base = envs.GymEnv(env_id, categorical_action_encoding=categorical)
        env = envs.TransformedEnv(
            base, envs.Compose(envs.StepCounter(12), envs.RewardSum(), envs.InitTracker())
        )
        env.set_seed(4)
        remaining = iter(actions)
        policy = lambda td: td.set("action", next(remaining))  # noqa: E731
        return torch.cat([env.rollout(30, policy, break_when_any_done=False), env.rollout(30, policy)])

    actions = GymEnv(env_id, categorical_action_encoding=categorical).action_spec.rand((60,))
    assert_same(roll(canter.envs), roll(torchrl.envs))


def test_a_seed_fixes_everything_and_gives_each_env_its_own_stream():
    def roll(seed, policy=None):
        env = SerialEnv(4, lambda: GymEnv("Pendulum-v1"))
        env.set_seed(seed)
        return env.append_transform(StepCounter()).rollout(3, policy and policy(env.action_spec))

    assert_same(roll(0), roll(0))
    assert_same(roll(0), roll(0, RandomPolicy))
    firsts = torch.cat([roll(0), roll(1)])[:, 0]
    assert len(firsts["observation"].unique(dim=0)) == len(firsts["action"].unique(dim=0)) == 8


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize("policy", [Doubling(), TensorDictModule(Doubling(), ["observation"], ["action"])])
def test_modules_are_policies(policy):
    assert values(Counter(3).rollout(5, policy), "action") == [2, 4, 6]


def test_what_a_policy_writes_under_next_is_carried_on():
    def remember(step):
        step["next", "memory"] = step.get("memory", torch.zeros(1)) + 10
        return copy_observation(step)

    data = Counter(9).rollout(3, remember)
    assert values(data, "memory") == [0, 10, 20]
    assert values(data, ("next", "memory")) == [10, 20, 30]


def test_a_policy_cannot_reach_the_envs_own_arrays():
    def meddle(step):
        step["observation"] *= 0
        return copy_observation(step)

    assert values(ArrayCounter([9]).rollout(3, meddle), ("next", "observation")) == [[2, 3, 4]]


def test_a_value_that_changes_dtype_is_not_rounded():
    actions = iter([torch.tensor([1]), torch.tensor([0.5])])
    assert values(Counter(9).rollout(2, lambda step: step.set("action", next(actions))), "action") == [1, 0.5]


class Team(EnvBase):
    """Two agents under a nested key, who finish after one and two steps, with no flags at the root."""

    def __init__(self):
        super().__init__()
        group = lambda **specs: Composite(agents=Composite(specs, shape=(2,)))  # noqa: E731
        self.observation_spec = group(clock=Unbounded((2, 1)))
        self.action_spec = group(action=Bounded(-1, 1, (2, 3)))
        self.reward_spec = group(reward=Unbounded((2, 1)))
        self.done_spec = group(done=Categorical(2, (2, 1), dtype=torch.bool))

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        clock = tensordict["agents", "clock"] + 1
        done = clock >= torch.tensor([[1], [2]])
        return TensorDict(
            agents={"clock": clock, "reward": tensordict["agents", "action"].sum(-1), "done": done}
        )


def test_nested_keys_keep_their_own_batch_size():
    data = SerialEnv(3, Team).rollout(4, break_when_any_done=False)
    assert data["agents"].batch_size == data["next", "agents"].batch_size == (3, 4, 2)
    assert values(data[0], ("next", "terminated")) == [0, 1, 0, 1]
    assert values(data[0], ("next", "agents", "terminated")) == [[1, 0], [1, 1]] * 2
    assert torch.equal(data["next", "agents", "reward"][..., 0], data["agents", "action"].sum(-1))


def test_step_keeps_gradients():
    action = torch.ones(2, 3, requires_grad=True)
    env = Team()
    env.step(env.reset().set(("agents", "action"), action))["next", "agents", "reward"].sum().backward()
    assert torch.equal(action.grad, torch.ones(2, 3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda step: step.exclude("observation"), "gave no 'observation'"),
        (lambda step: step.exclude("reward"), "gave no 'reward'"),
        (lambda step: step.exclude("done"), "none of done"),
        (lambda step: step.set("observation", torch.zeros(())), r"'observation' the shape \[\], not \[1\]"),
        (lambda step: step.set("reward", torch.zeros(2)), r"'reward' the shape \[2\]"),
        (lambda step: step.to_dict(), "must return a TensorDict"),
    ],
)
def test_a_broken_step_is_named(damage, message):
    class Broken(Counter):
        def _step(self, tensordict):
            return damage(super()._step(tensordict))

    with pytest.raises(EnvOutputError, match=message):
        Broken().rollout(2)


def test_mistakes_get_clear_errors():
    with pytest.raises(UsageError, match="wrote no 'action'"):
        Counter().rollout(2, lambda step: step)
    with pytest.raises(UsageError, match="Did you mean CartPole-v1"):
        GymEnv("Cartpole-v1")
    with pytest.raises(ValueError, match="must match"):
        SerialEnv(2, [Counter, lambda: GymEnv("Pendulum-v1")])
    with pytest.raises(TypeError, match="function that makes an env"):
        SerialEnv(2, Counter())
    with pytest.raises(UsageError, match="categorical_action_encoding"):
        GymEnv("CartPole-v1").rollout(2, lambda step: step.set("action", torch.tensor(1)))


RESUMABLE = {
    "twin": lambda: CartPole().batched(3),
    "gym": lambda: GymEnv("CartPole-v1"),
    "stochastic gym": lambda: SerialEnv(3, lambda: GymEnv("FrozenLake-v1")),
    "transformed": lambda: SerialEnv(2, lambda: GymEnv("CartPole-v1").append_transform(VecNorm())),
    "tensordict": lambda: Counter([4, 5]),
}


@pytest.mark.parametrize("make", RESUMABLE.values(), ids=RESUMABLE)
def test_a_saved_env_goes_on_exactly(make):
    env = make()
    env.set_seed(0)
    last = env.rollout(31, break_when_any_done=False)[..., -1]["next"]
    for _ in range(2):  # A restored env can be saved again.
        file = io.BytesIO()
        torch.save(env.state_dict(), file)
        twin = copy.deepcopy(env)
        env = make()
        assert env.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        rest = [
            each.rollout(2, auto_reset=False, tensordict=last, break_when_any_done=False)
            for each in (env, twin)
        ]
        assert_same(*rest)
        last = rest[0][..., -1]["next"]


def test_unbatched_specs_are_those_of_one_env():
    single = GymEnv("Pendulum-v1")
    batch = SerialEnv(2, lambda: SerialEnv(3, lambda: GymEnv("Pendulum-v1")))
    for env in (single, batch, TransformedEnv(batch)):
        assert env.action_spec_unbatched == single.action_spec
        assert env.observation_spec_unbatched == single.observation_spec
        assert env.reward_spec_unbatched == single.reward_spec
    batch.action_spec_unbatched = Categorical(4)
    assert batch.action_spec == Categorical(4, (2, 3))


def test_the_batch_size_may_be_assigned_after_init():
    class Late(EnvBase):
        def __init__(self):
            super().__init__()
            self.batch_size = [3]
            self.observation_spec = Unbounded((3, 1))
            self.action_spec = Unbounded((3, 1))

        def _reset(self, tensordict):
            return self.observation_spec.zero()

        def _step(self, tensordict):
            return self.observation_spec.zero().update({"reward": torch.ones(3), "done": torch.zeros(3)})

    data = Late().rollout(2)
    assert data["next", "reward"].shape == data["next", "done"].shape == (3, 2, 1)


@pytest.mark.parametrize("method", ["reset", "step", "rand_step"])
def test_data_with_more_batch_dimensions_than_the_env_is_refused(method):
    env = Counter(5)
    with pytest.raises(UsageError, match=r"batch size \[\], not \[10\]"):
        getattr(env, method)(env.rand_action(env.reset()).expand(10))


def test_a_transform_of_torchrls_is_refused():
    with pytest.raises(TypeError, match=r"canter\.envs"):
        Counter(5).append_transform(torchrl.envs.UnsqueezeTransform(dim=-1, in_keys=["observation"]))


@pytest.mark.parametrize(
    ("base", "method"), [(EnvBase, "step"), (EnvBase, "reset"), (GymEnv, "_step"), (GymWrapper, "_reset")]
)
def test_an_override_that_rollouts_would_skip_is_refused(base, method):
    with pytest.raises(TypeError, match="never"):
        type("Mine", (base,), {method: lambda self, tensordict: tensordict})
