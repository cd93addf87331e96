import copy
import warnings

import numpy as np
import pytest
import torch
import torchrl.modules
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from canter.collectors import Collector
from canter.collectors.batches import TrajectoryIds
from canter.collectors.flat import EpisodesRestartedWarning
from canter.core.errors import UsageError
from canter.data import LazyTensorStorage, TensorDictReplayBuffer
from canter.envs import ExplorationType, GymEnv, GymWrapper, SerialEnv, StepCounter
from canter.modules import GRUModule
from tests.collectors.common import IDS, gaussian_actor, reloaded, take
from tests.toy_envs import ArrayCounter, Counter, GymCounter, assert_same, copy_observation, values


def pendulum():
    return GymEnv("Pendulum-v1")


def constant(value):
    policy = nn.Linear(1, 1)
    nn.init.zeros_(policy.weight)
    nn.init.constant_(policy.bias, value)
    return policy


@pytest.mark.parametrize("envs", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"max_frames_per_traj": 3}, {"max_frames_per_traj": 3, "split_trajs": True}]
)
def test_batches_equal_torchrls(envs, options):
    their_envs = pytest.importorskip("torchrl.envs")
    their_collectors = pytest.importorskip("torchrl.collectors")
    policy = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])

    def batches(collector, gym_env, serial_env):
        def make():
            env = gym_env("Pendulum-v1")
            # Every episode starts alike, however often a library resets.
            env.unwrapped.reset = lambda **_: type(env.unwrapped).reset(env.unwrapped, seed=1)
            return env

        env = serial_env(envs, make) if envs else make()
        return list(collector(env, policy, frames_per_batch=10, total_frames=25, **options))

    with warnings.catch_warnings(action="ignore"):
        theirs = batches(their_collectors.Collector, their_envs.GymEnv, their_envs.SerialEnv)
    ours = batches(Collector, GymEnv, SerialEnv)
    assert len(ours) == len(theirs) == 3
    for our_batch, their_batch in zip(ours, theirs, strict=True):
        assert_same(our_batch, their_batch, rtol=1e-4, atol=1e-5)
        assert our_batch.device == their_batch.device
        assert "split_trajs" in options or our_batch.names == their_batch.names


@pytest.mark.parametrize("make", [Counter, lambda: GymWrapper(GymCounter())])
@pytest.mark.parametrize("frames", [1, 2, 5])
def test_the_policy_sees_the_first_observation_after_an_end(make, frames):
    data = torch.cat(list(Collector(make, copy_observation, frames_per_batch=frames, total_frames=5)))[:5]
    assert values(data, "action") == [1, 2, 1, 2, 1]
    assert values(data, ("next", "observation")) == [2, 3, 2, 3, 2]
    assert data[IDS].tolist() == [0, 0, 1, 1, 2]


@given(st.integers(0, 999), st.integers(1, 4), st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_trajectory_ids_equal_counting_step_by_step(seed, rows, lengths):
    rng, ids = np.random.default_rng(seed), TrajectoryIds()
    running = list(range(rows))
    for steps in lengths:
        done = rng.random((rows, steps, 1)) < 0.4
        labels = ids.label({("next", "done"): done})
        for time in range(steps):
            assert labels[:, time].tolist() == running
            for row in np.flatnonzero(done[:, time]):
                running[row] = max(running) + 1


def test_frames_are_rounded_up_and_counted():
    with pytest.warns(UserWarning, match="so a batch has 6 frames"):
        collector = Collector(ArrayCounter((2, 3)), frames_per_batch=5, total_frames=13)
    assert len(collector) == 3
    assert [batch.shape for batch in collector] == [(2, 3)] * 3
    assert (collector.frames, list(collector)) == (18, [])


def test_warm_up_batches_are_random_and_have_the_policys_keys():
    policy = TensorDictModule(lambda x: (x * 0 + 7, x), ["observation"], ["action", "extra"])
    batches = list(Collector(Counter, policy, frames_per_batch=4, total_frames=12, init_random_frames=5))
    assert [bool((batch["action"] == 7).any()) for batch in batches] == [False, False, True]
    assert [values(batch, "extra") for batch in batches] == [[0] * 4, [0] * 4, [1, 2, 1, 2]]


def test_a_captured_policy_writes_what_the_module_does():
    policy = gaussian_actor()
    mode = ExplorationType.DETERMINISTIC
    captured = Collector(pendulum, policy, frames_per_batch=6, exploration_type=mode)
    plain = Collector(pendulum, lambda data: policy(data), frames_per_batch=6, exploration_type=mode)
    captured.set_seed(0)
    plain.set_seed(0)
    batch = take(captured)
    assert_same(batch, take(plain), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(batch["action"], batch["loc"].tanh())


def test_a_policy_that_writes_no_action_is_named():
    policy = TensorDictModule(nn.Linear(1, 1), ["observation"], ["act"])
    with pytest.raises(UsageError, match="wrote no 'action'"):
        take(Collector(Counter, policy, frames_per_batch=2))


def test_recurrent_state_crosses_batches_and_stops_at_an_end():
    gru = GRUModule(input_size=1, hidden_size=2, in_key="observation", out_key="features")
    policy = TensorDictSequential(gru, TensorDictModule(nn.Linear(2, 1), ["features"], ["action"]))
    data = torch.cat(list(Collector(Counter(3), policy, frames_per_batch=2, total_frames=6)))
    expected, _ = gru.gru(torch.tensor([[[1.0], [2.0], [3.0]]]))
    torch.testing.assert_close(data["features"], expected[0].repeat(2, 1))


def test_a_seed_fixes_the_policys_draws_and_leaves_the_users_stream_alone():
    collector = Collector(pendulum, gaussian_actor(), frames_per_batch=4)
    before = torch.get_rng_state()
    batches = []
    for seed in (1, 1, 2):
        collector.set_seed(seed)
        batches.append(take(collector))
    assert_same(batches[0].exclude(IDS), batches[1].exclude(IDS))
    assert not torch.equal(batches[0]["action"], batches[2]["action"])
    assert [batch[IDS][0] for batch in batches] == [0, 1, 2]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict, TensorDict.from_module])
def test_given_weights_stay_until_the_next_update_and_never_reach_the_users_policy(form):
    policy = constant(1)
    collector = Collector(Counter, policy, frames_per_batch=1)
    nn.init.constant_(policy.bias, 2)
    assert take(collector)["action"] == 2
    collector.update_policy_weights_(form(constant(3)))
    assert (take(collector)["action"], take(collector)["action"], policy.bias) == (3, 3, 2)
    collector.update_policy_weights_()
    nn.init.constant_(policy.bias, 4)
    assert take(collector)["action"] == 4
    with pytest.raises(UsageError, match=r"'weight' has shape \[1, 1\] in the policy"):
        collector.update_policy_weights_(form(nn.Linear(2, 1)))


def test_a_factory_makes_the_policy():
    assert take(Collector(Counter, policy_factory=lambda: constant(5), frames_per_batch=1))["action"] == 5
    both = Collector(Counter, constant(6), policy_factory=lambda: constant(5), frames_per_batch=1)
    assert take(both)["action"] == 6


def test_devices_move_the_batch_and_a_copy_of_the_policy():
    policy = constant(1)
    assert take(Collector(Counter, policy, frames_per_batch=2, storing_device="meta"))["action"].is_meta
    assert take(Collector(Counter, policy, frames_per_batch=2, device="cpu")).device == torch.device("cpu")
    assert Collector(Counter, policy, frames_per_batch=2, policy_device="meta")._rollouts.policy.bias.is_meta
    assert policy.bias.is_cpu


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_policy_acts_on_a_gpu():
    policy = constant(1)
    batch = take(Collector(Counter, policy, frames_per_batch=2, policy_device="cuda", storing_device="cpu"))
    assert (values(batch, "action"), policy.bias.is_cpu) == ([1, 1], True)


@pytest.mark.parametrize("make_policy", [gaussian_actor, lambda: None])
@pytest.mark.parametrize("warm_up", [0, 20])
def test_a_loaded_collector_goes_on_exactly(make_policy, warm_up):
    def make():
        options = {"frames_per_batch": 10, "max_frames_per_traj": 7, "init_random_frames": warm_up}
        return Collector(SerialEnv(2, pendulum), make_policy(), total_frames=40, **options)

    unbroken, loaded = make(), make()
    take(unbroken)
    loaded.load_state_dict(reloaded(unbroken.state_dict()))
    for expected, batch in zip(unbroken, loaded, strict=True):
        assert_same(batch, expected)


def test_an_env_that_cannot_be_restored_begins_a_new_trajectory():
    def make():
        env = Counter(5)
        env.handle = object()
        return Collector(env, frames_per_batch=2)

    saved, loaded = make(), make()
    take(saved)
    with pytest.warns(EpisodesRestartedWarning):
        loaded.load_state_dict(saved.state_dict())
    batch = take(loaded)
    assert (values(batch, "observation"), batch[IDS].tolist()) == ([1, 2], [1, 1])


def test_a_state_of_other_envs_is_refused():
    state = Collector(Counter([2, 2]), frames_per_batch=2).state_dict()
    with pytest.raises(UsageError, match=r"envs \[2\], but this is a Collector of envs \[\]"):
        Collector(Counter, frames_per_batch=2).load_state_dict(state)


def test_postproc_and_maker_arguments_are_used_and_batches_are_kept():
    options = {"create_env_kwargs": {"length": 3}, "postproc": lambda batch: batch.select("observation")}
    collector = Collector(Counter, frames_per_batch=2, **options)
    first = take(collector)
    kept = copy.deepcopy(first)
    assert values(take(collector), "observation") == [3, 1]
    assert_same(first, kept)
    assert list(first.keys()) == ["observation"]


@pytest.mark.parametrize(
    ("lengths", "ndim", "expected"),
    [
        (3, 1, [1, 2, 3, 1, 2, 3, 1, 2]),
        (3, 2, [[1, 2, 3, 1, 2, 3, 1, 2]]),
        ([2, 3], 1, [1, 2, 1, 2, 1, 2, 3, 1]),
        ([2, 3], 2, [[1, 2, 1, 2], [1, 2, 3, 1]]),
    ],
)
def test_batches_go_into_a_replay_buffer(lengths, ndim, expected):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100, ndim=ndim))
    collector = Collector(Counter(lengths), frames_per_batch=4, total_frames=8, replay_buffer=buffer)
    assert list(collector) == [None, None]
    assert values(buffer[:], "observation") == expected


def test_leaving_the_block_closes_the_env_once():
    env, closed = Counter(), []
    env.close = lambda: closed.append(True)
    with Collector(env, frames_per_batch=1) as collector:
        take(collector)
    collector.shutdown()
    assert closed == [True]
    with pytest.raises(UsageError, match="shut down"):
        take(collector)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frames_per_batch": 0}, UsageError, "frames_per_batch"),
        ({"frames_per_batch": 2.5}, UsageError, "frames_per_batch"),
        ({"total_frames": 0}, UsageError, "total_frames"),
        ({"trajs_per_batch": 2}, TypeError, "trajs_per_batch"),
        ({"policy": 3}, TypeError, "policy must be callable"),
        ({"max_frames_per_traj": 3}, UsageError, "already counts"),
        ({"create_env_kwargs": {"length": 3}}, UsageError, "not the env itself"),
        ({"split_trajs": True, "replay_buffer": []}, UsageError, "padding"),
        (
            {"policy": nn.LazyLinear(1), "policy_factory": lambda: nn.LazyLinear(1)},
            UsageError,
            "Run the policy",
        ),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Collector(Counter().append_transform(StepCounter()), **{"frames_per_batch": 2} | options)


@pytest.mark.parametrize("limit", [None, 100])
@pytest.mark.parametrize(
    "use",
    [
        lambda env: env.rollout(7),
        lambda env: env.reset(),
        lambda env: env.set_seed(0),
        lambda env: take(Collector(env, frames_per_batch=7)),
    ],
    ids=["rollout", "reset", "seed", "collector"],
)
def test_using_the_env_between_batches_makes_no_false_transition(use, limit):
    env = GymWrapper(GymCounter(50))
    collector = Collector(env, frames_per_batch=2, max_frames_per_traj=limit)
    take(collector)
    use(env)
    with pytest.warns(EpisodesRestartedWarning, match="used elsewhere"):
        batch = take(collector)
    assert values(batch, "observation") == [1, 2]
    assert values(batch, ("next", "observation")) == [2, 3]
    assert batch[IDS].tolist() == [1, 1]
    assert values(take(collector), "observation") == [3, 4]


def test_warm_up_batches_have_the_keys_of_a_policy_with_state_but_no_primer_of_ours():
    memory = torchrl.modules.LSTMModule(input_size=3, hidden_size=1, in_key="observation", out_key="action")
    collector = Collector(pendulum, memory, frames_per_batch=3, total_frames=6, init_random_frames=3)
    warm_up, later = collector
    assert set(warm_up.keys(True, True)) == set(later.keys(True, True))
    assert not warm_up["next", "recurrent_state_h"].any()
    assert later["next", "recurrent_state_h"].all()
