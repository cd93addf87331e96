"""Buffers and collectors behave as TorchRL's."""

import copy
import functools
import time

import pytest
import torch
from tensordict import TensorDict, tensorclass

import canter
from canter.torchrl import collectors, data, envs
from tests.compat.oracle import agrees, ours, steady, walker


@tensorclass
class Picture:
    image: torch.Tensor
    label: torch.Tensor


def rows(*values):
    return TensorDict(a=torch.tensor(values, dtype=torch.float32), batch_size=[len(values)])


@agrees
def test_tensor_storage_is_full_and_writes_through(rl):
    given = rows(0, 1, 2, 3)
    buffer = rl.data.ReplayBuffer(storage=rl.data.TensorStorage(given))
    return len(buffer), buffer.add(rows(9)[0]), given, buffer[1:3]


@pytest.mark.parametrize(
    "sampler", [lambda: data.PrioritizedSampler(4, 1, 1), lambda: data.SliceSampler(slice_len=2)]
)
def test_samplers_see_the_rows_that_a_storage_came_with(sampler):
    given = rows(0, 1, 2, 3).set("episode", torch.tensor([0, 0, 1, 1]))
    buffer = data.ReplayBuffer(storage=data.TensorStorage(given), sampler=sampler())
    assert set(buffer.sample(64)["a"].tolist()) == {0, 1, 2, 3}


@agrees
def test_storages_are_set_and_read(rl):
    tensors, items = rl.data.LazyTensorStorage(9), rl.data.ListStorage(9)
    tensors.set(range(3), rows(1, 2, 3))
    tensors.set(1, rows(7)[0])
    tensors.set(3, rows(8)[0])
    items.set(0, 5)
    items.set([1, 2], [6, 7])
    return (
        tensors[:4],
        tensors.get(torch.tensor([3, 0])),
        tensors[1],
        items.get([0, 2]),
        items[1],
    )


def test_set_leaves_no_gap():
    storage = data.LazyTensorStorage(9)
    with pytest.raises(IndexError, match="follow them"):
        storage.set(4, rows(1)[0])
    assert len(storage) == 0


@agrees
def test_max_value_writer(rl):
    writer = rl.data.TensorDictMaxValueWriter(rank_key="a")
    buffer = rl.data.TensorDictReplayBuffer(storage=rl.data.LazyTensorStorage(3), writer=writer)
    first, second = buffer.extend(rows(3, 1)), buffer.extend(rows(2, 5, 0, 2.5, 4))
    return first, second, buffer.add(rows(3)[0]), buffer.add(rows(7)[0]), buffer[:]["a"]


@pytest.mark.parametrize("storage", [data.LazyTensorStorage, data.ListStorage])
def test_max_value_writer_keeps_the_highest_with_their_priorities(storage):
    writer = data.TensorDictMaxValueWriter("a", "mean")
    buffer = data.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage(5), writer=writer)
    values = torch.rand(40, 2)
    for part in values.split(7):
        buffer.extend(TensorDict(a=part, td_error=part[:, 0], batch_size=[len(part)]))
    assert sorted(buffer[:]["a"].mean(1).tolist()) == values.mean(1).sort().values[-5:].tolist()
    sample = buffer.sample(50)
    assert torch.allclose(sample["priority_weight"], buffer[:]["a"][:, 0].min() / sample["a"][:, 0])


@agrees
def test_collate_fn(rl):
    listed = rl.data.ReplayBuffer(storage=rl.data.ListStorage(4), collate_fn=sum, pin_memory=False)
    stacked = rl.data.ReplayBuffer(
        storage=rl.data.LazyTensorStorage(4, compilable=False), collate_fn=torch.neg
    )
    listed.extend([torch.ones(2)] * 3)
    stacked.extend(torch.ones(3, 2))
    return listed.sample(5), listed[:2], stacked.sample(5), stacked[:2]


def test_tensorclasses_and_numbered_keys_come_back_also_from_a_dump(tmp_path):
    buffer, loaded = (canter.data.ReplayBuffer(storage=canter.data.LazyTensorStorage(4)) for _ in range(2))
    picture = Picture(torch.rand(3, 2), torch.arange(3), batch_size=[3])
    buffer.extend({7: picture, "b": torch.ones(3)})
    buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    found = loaded[1:]
    assert list(found) == [7, "b"]
    assert isinstance(found[7], Picture)
    assert (found[7] == picture[1:]).all()


def test_what_a_buffer_cannot_do_is_refused():
    with pytest.raises(canter.UsageError, match="one process"):
        copy.deepcopy(data.ReplayBuffer(shared=True))
    with pytest.raises(canter.UsageError, match="on the CPU"):
        data.LazyMemmapStorage(4, device="cuda")
    with pytest.raises(canter.UsageError, match="span=True"):
        data.SliceSampler(slice_len=2, cache_values=True, span=True)


def test_a_crop_is_consecutive():
    steps = TensorDict(time=torch.arange(10).expand(50, 10), batch_size=[50, 10])
    times = envs.RandomCropTensorDict(4)(steps)["time"]
    assert (times.diff() == 1).all()
    assert set(times[:, 0].tolist()) == set(range(7))


def two_walkers(rl):
    return rl.envs.SerialEnv(2, [lambda: walker(rl, 2), lambda: walker(rl, 4)])


@agrees
def test_how_a_collector_writes_to_a_buffer(rl):
    stored = []
    for ndim, extend in ((1, True), (1, False), (2, True)):
        buffer = rl.data.ReplayBuffer(storage=rl.data.LazyTensorStorage(40, ndim=ndim))
        options = {"replay_buffer": buffer, "extend_buffer": extend, "trust_policy": True}
        list(rl.collectors.Collector(two_walkers(rl), steady, frames_per_batch=6, total_frames=12, **options))
        stored.append(buffer[:]["next", "observation"])
    return stored


@agrees
def test_reset_at_each_iter(rl):
    options = {"reset_at_each_iter": True, "compile_policy": False, "cudagraph_policy": False}
    batches = list(rl.collectors.Collector(walker(rl), steady, frames_per_batch=3, total_frames=9, **options))
    ids = torch.stack([batch["collector", "traj_ids"] for batch in batches])
    return [batch.exclude("collector") for batch in batches], ids - ids.min()


@agrees
def test_split_trajectories(rl):
    steps = two_walkers(rl).rollout(5, steady, break_when_any_done=False)
    ids = torch.tensor([[4, 4, 4, 9, 9], [5, 6, 6, 6, 6]])
    split = rl.collectors.utils.split_trajectories
    return split(steps.clone()), split(steps.clone().set(("collector", "traj_ids"), ids))


@pytest.mark.parametrize(
    "kind",
    [
        collectors.Collector,
        pytest.param(collectors.AsyncCollector, marks=pytest.mark.slow),
        pytest.param(
            functools.partial(collectors.Collector, num_collectors=1, sync=True), marks=pytest.mark.slow
        ),
    ],
)
def test_a_collector_fills_a_buffer_in_the_background(kind):
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(100), shared=True)
    collector = kind(lambda: walker(ours), frames_per_batch=4, replay_buffer=buffer)
    collector.start()
    deadline = time.monotonic() + 60
    while buffer.write_count < 12 and time.monotonic() < deadline:
        time.sleep(0.01)
    collector.shutdown()
    assert buffer[:]["observation"][:12, 0].tolist() == [0, 1, 2, 3] * 3


@agrees
def test_an_open_slice_fills_an_empty_storage(rl):
    storage = rl.data.LazyTensorStorage(3)
    storage.set(slice(None), rows(1, 2, 3))
    return len(storage), storage[:]


def test_writers_and_compressed_storages_take_compilable():
    for writer in (data.RoundRobinWriter, data.TensorDictRoundRobinWriter):
        storage = data.CompressedListStorage(2, compilable=True)
        buffer = data.ReplayBuffer(storage=storage, writer=writer(compilable=True))
        buffer.extend(rows(1, 2, 3))
        assert buffer[:]["a"].tolist() == [3, 2]


def test_max_value_writer_refuses_objects_before_it_writes():
    writer = data.TensorDictMaxValueWriter("a", compilable=False)
    buffer = data.TensorDictReplayBuffer(storage=data.ListStorage(2), writer=writer)
    with pytest.raises(canter.UsageError, match="tensors alone"):
        buffer.add(TensorDict(a=torch.ones(()), note="text"))
    assert len(buffer) == 0


def test_an_async_collector_has_one_worker():
    with pytest.raises(TypeError, match="use MultiAsyncCollector"):
        canter.collectors.AsyncCollector([envs.GymEnv] * 2, frames_per_batch=2)


@pytest.mark.parametrize(
    "kind", ["ListStorage", "CompressedListStorage", "LazyTensorStorage", "LazyMemmapStorage"]
)
def test_a_storage_is_saved_without_a_buffer(kind, tmp_path):
    saved, loaded = getattr(data, kind)(4), getattr(data, kind)(4)
    saved.set(range(2), rows(5, 6))
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert [loaded.contains(index) for index in (-1, 1, 2)] == [False, True, False]
    assert loaded.get(1)["a"] == 6
    data.PrioritizedReplayBuffer(alpha=1, beta=1, storage=loaded)
    with pytest.raises(canter.UsageError, match="its buffer"):
        loaded.loads(tmp_path)
