import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from canter.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from canter.core.errors import UsageError
from canter.core.pool import WorkerError
from canter.core.specs import Unbounded
from canter.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from canter.envs import ArrayEnv, GymEnv, ParallelEnv, SerialEnv
from canter.envs.twins import Pendulum
from tests.collectors.common import IDS, Sum, gaussian_actor, reloaded, take
from tests.processes import all_end, ctrl_c_after, footprint, named_blocks
from tests.toy_envs import ArrayCounter, Counter, assert_same, values

ROOT = Path(__file__).parents[2]


class Film(ArrayEnv):
    """Episodes of three steps, with large frames of one random value. The action 99 is slow."""

    def __init__(self):
        super().__init__(1, observation_spec=Unbounded(30_000), action_spec=Unbounded(30_000), max_steps=3)

    def reset_arrays(self, mask):
        return np.full((1, 30_000), self.rng.random())

    def step_arrays(self, action):
        time.sleep(0.5 * (action[0, 0] == 99))
        return self.reset_arrays(None), action[:, 0], [False]


def restored(collector, state):
    collector.load_state_dict(state)
    return collector


@pytest.fixture(scope="module")
def sync_workers():
    with MultiSyncCollector([Film, Film], Sum(), frames_per_batch=12) as collector:
        yield collector, collector.state_dict()


@pytest.fixture(scope="module")
def async_workers():
    makers = [lambda: ArrayCounter((3,)), lambda: ArrayCounter((5,))]
    with MultiAsyncCollector(makers, policy_factory=Sum, frames_per_batch=4) as collector:
        yield collector, collector.state_dict()


@pytest.fixture
def sync(sync_workers):
    return restored(*sync_workers)


@pytest.fixture
def asynchronous(async_workers):
    return restored(*async_workers)


def actions(batch):
    return batch["action"].unique().tolist()


def test_sync_workers_equal_one_collector_of_a_serial_env(sync):
    single = Collector(SerialEnv(2, Film), Sum(), frames_per_batch=12)
    assert sync.set_seed(0) == single.set_seed(0)
    for _ in range(3):
        batch = take(sync)
        assert_same(batch, take(single))
    assert (batch.shape, batch.names) == ((2, 1, 6), [None, None, "time"])
    assert not torch.equal(batch["observation"][0], batch["observation"][1])


def test_ids_are_distinct_across_workers_and_batches(sync):
    sync.set_seed(0)
    first, second = (set(take(sync)[IDS].flatten().tolist()) for _ in range(2))
    assert (len(first), len(second), first & second) == (4, 4, set())


def test_every_worker_gets_parameters_and_buffers(sync):
    assert actions(take(sync)) == [1]
    sync.policy.become(2, 3)
    sync.update_policy_weights_()
    assert actions(take(sync)) == [5]
    sync.policy.become(4, 4)
    assert actions(take(sync)) == [8]
    sync.update_policy_weights_(Sum(5, 5))
    assert (actions(take(sync)), sync.policy.buffer) == ([10], 4)


def test_no_batch_is_overwritten_whether_kept_whole_or_as_a_view(sync):
    kept = []
    for index in range(12):
        part = take(sync)["observation"][1, 0, 2:]
        if index % 3:
            kept.append((part, part.clone()))
    assert all(torch.equal(part, copy) for part, copy in kept)
    assert len(sync._teams[0]._blocks) == 4
    assert not named_blocks()


@pytest.mark.parametrize("dimension", [0, -1])
def test_cat_results_joins_the_workers_batches(sync, dimension, monkeypatch):
    state, stacked = sync.state_dict(), take(sync)
    monkeypatch.setattr(sync, "_cat_results", dimension)
    assert_same(take(restored(sync, state)), torch.cat(stacked.unbind(0), dimension))


def test_sync_workers_fill_a_buffer_with_a_lane_each(sync, monkeypatch):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(24, ndim=2))
    state, expected = sync.state_dict(), torch.cat([take(sync), take(sync)], -1)[:, 0]
    monkeypatch.setattr(restored(sync, state), "_replay_buffer", buffer)
    assert [take(sync), take(sync)] == [None, None]
    assert_same(buffer[:].exclude("index"), expected)


def test_after_an_interrupt_new_episodes_begin_and_the_state_can_be_saved(sync):
    seen = take(sync)[IDS].max()
    sync.policy.become(99, 0)
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
        take(sync)
    sync.policy.become(1, 0)
    batch = take(restored(sync, reloaded(sync.state_dict())))
    assert values(batch, ("next", "done")) == [[[False, False, True] * 2]] * 2
    assert (actions(batch), batch[IDS].min() > seen, sync.frames) == ([1], True, 24)


def episodes_of(batches):
    episodes = {}
    for batch in batches:
        for name, observation in zip(batch[IDS][0].tolist(), values(batch, "observation")[0], strict=True):
            episodes.setdefault(name, []).append(observation)
    return list(episodes.values())


def test_async_episodes_are_whole_across_batches_and_a_reload(asynchronous):
    batches = [take(asynchronous) for _ in range(5)]
    state = reloaded(asynchronous.state_dict())
    following = [take(asynchronous), take(asynchronous)]
    asynchronous.load_state_dict(state)
    batches += [take(asynchronous) for _ in range(20)]
    for batch, expected in zip(batches[5:], following, strict=False):
        assert_same(batch, expected)
    episodes = episodes_of(batches)
    assert all(episode == list(range(1, len(episode) + 1)) for episode in episodes)
    assert sum(len(episode) not in (3, 5) for episode in episodes) <= 2


def test_an_async_batch_has_one_whole_version_of_the_weights(asynchronous):
    versions = []
    for version in range(1, 200):
        asynchronous.policy.become(version, 1000 * version)
        (action,) = actions(take(asynchronous))
        assert action % 1001 == 0
        versions.append(action // 1001)
    assert max(versions) >= 197


def test_async_workers_collect_no_more_than_is_wanted(asynchronous, monkeypatch):
    monkeypatch.setattr(asynchronous, "total_frames", 18)
    monkeypatch.setattr(asynchronous, "_init_random_frames", 7)
    assert sorted(actions(batch) == [1] for batch in asynchronous) == [False] * 2 + [True] * 3
    assert asynchronous.state_dict()["sources"]["batches"] == []


def test_async_workers_fill_a_buffer_whose_slices_stay_in_one_episode(asynchronous, monkeypatch):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(200), sampler=SliceSampler(slice_len=2))
    monkeypatch.setattr(asynchronous, "_replay_buffer", buffer)
    assert [take(asynchronous) for _ in range(30)] == [None] * 30
    assert (buffer.sample(400)["observation"].reshape(-1, 2).diff() == 1).all()


def test_a_state_of_another_kind_is_refused(sync, asynchronous):
    with pytest.raises(UsageError, match="that of a MultiSyncCollector of 2 workers"):
        asynchronous.load_state_dict(sync.state_dict())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"create_env_fn": Counter}, TypeError, "a list of functions"),
        ({"create_env_kwargs": [{}]}, UsageError, "2 workers there are 1 sets"),
        ({"cat_results": 1}, UsageError, "cat_results"),
        ({"timeout": 0}, UsageError, "timeout"),
        ({"policy": nn.LazyLinear(1)}, UsageError, "Run the policy once"),
        ({"preemptive_threshold": 0.5}, TypeError, "preemptive_threshold"),
    ],
)
def test_bad_arguments_are_named_before_any_worker_starts(options, error, message):
    with pytest.raises(error, match=message):
        MultiSyncCollector(**{"create_env_fn": [Counter] * 2, "frames_per_batch": 2} | options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MultiSyncCollector", {}),
        ("MultiSyncCollector", {"cat_results": 0}),
        ("MultiSyncCollector", {"split_trajs": True}),
        ("MultiAsyncCollector", {}),
    ],
)
def test_keys_shapes_and_dtypes_equal_torchrls(name, options):
    def forms(library):
        gym_env = pytest.importorskip(f"{library}.envs").GymEnv
        kind = getattr(pytest.importorskip(f"{library}.collectors"), name)
        policy = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])
        sizes = {"frames_per_batch": 10, "total_frames": 20, "max_frames_per_traj": 5}
        collector = kind([lambda: gym_env("Pendulum-v1")] * 2, policy, **sizes, **options)
        batches = [(b.shape, {key: (v.shape, v.dtype) for key, v in b.items(True, True)}) for b in collector]
        collector.shutdown()
        return batches

    assert forms("canter") == forms("torchrl")


def pendulum_collector(name):
    def make():
        return GymEnv("Pendulum-v1")

    options = {"frames_per_batch": 10, "max_frames_per_traj": 7}
    if name == "single":
        return Collector(ParallelEnv(2, make, num_processes=1), gaussian_actor(), **options)
    return MultiSyncCollector([make, make], gaussian_actor(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single", "sync"])
def test_a_collector_goes_on_exactly_in_a_new_process(name, tmp_path):
    with pendulum_collector(name) as collector:
        take(collector)
        torch.save(collector.state_dict(), tmp_path / "state")
        expected = take(collector)
    source = f"""
import sys, torch
from tests.collectors.test_multi import pendulum_collector
with pendulum_collector({name!r}) as collector:
    collector.load_state_dict(torch.load(sys.argv[1], weights_only=True))
    torch.save(next(iter(collector)), sys.argv[1])"""
    subprocess.run([sys.executable, "-c", source, tmp_path / "state"], cwd=ROOT, check=True)
    assert_same(torch.load(tmp_path / "state", weights_only=True), expected)


@pytest.mark.slow
def test_a_worker_may_run_a_parallel_env_and_its_failure_comes_through():
    policy = Sum()
    with MultiSyncCollector([lambda: ParallelEnv(1, Counter)], policy, frames_per_batch=3) as collector:
        assert values(take(collector), "observation") == [[[1, 2, 1]]]
        policy.parameter = nn.Parameter(torch.ones(2))
        with pytest.raises(UsageError, match=r"In worker 0: 'parameter' has shape"):
            take(collector)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_a_killed_worker_is_named_and_nothing_is_left(kind):
    collector = kind([Counter, Counter], frames_per_batch=2)
    take(collector)
    os.kill(collector._pool.pids[1], signal.SIGTERM)
    with pytest.raises(WorkerError, match="Worker 1 died with exit code"):
        list(collector)
    assert all_end(collector._pool.pids, 0)
    assert not named_blocks()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", [Collector, MultiSyncCollector, MultiAsyncCollector])
def test_memory_and_descriptors_are_flat_over_a_million_steps(kind):
    def make():
        return Pendulum().batched(100)

    with kind(
        make if kind is Collector else [make] * 2, gaussian_actor(), frames_per_batch=1000
    ) as collector:
        footprints = []
        for batches in (50, 1000):
            for _ in range(batches):
                take(collector)
            footprints.append(footprint([] if kind is Collector else collector._pool.pids))
    (memory_before, descriptors_before), (memory, descriptors) = footprints
    assert descriptors == descriptors_before
    assert np.subtract(memory, memory_before).max() < 5
