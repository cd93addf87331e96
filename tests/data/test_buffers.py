import copy
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from canter import data
from canter.core.errors import UsageError
from canter.core.record import flatten
from canter.envs.transforms import CatFrames, Compose, ToTensorImage, Transform
from tests.data.steps import SAMPLERS, STORAGES, assert_same, make_buffer, steps
from tests.peaks import result_and_peak


@pytest.mark.parametrize("storage", STORAGES)
def test_indexing_sees_only_what_was_written(storage):
    buffer = data.ReplayBuffer(storage=STORAGES[storage](10))
    buffer.extend(torch.tensor([5, 6, 7]))
    assert buffer[1:].tolist() == [6, 7]
    assert buffer[-1] == 7
    assert buffer[::-1].tolist() == [7, 6, 5]
    assert buffer[torch.tensor([[0], [-1]])].tolist() == [[5], [7]]
    assert buffer[torch.tensor([True, False, True])].tolist() == [5, 7]
    assert buffer[5:].tolist() == buffer[[]].tolist() == []
    for index in (3, -4, [0, 3], 0.5, (0, 0)):
        with pytest.raises(IndexError):
            buffer[index]


@pytest.mark.parametrize("storage", STORAGES)
def test_assignment_replaces_stored_rows(storage):
    buffer = make_buffer(storage)
    buffer.extend(steps(range(4)))
    buffer[-1] = steps(9)
    buffer[:2] = buffer[[2, 0]]
    assert buffer["number"].tolist() == [2, 0, 2, 9]
    with pytest.raises(IndexError):
        buffer[4] = steps(9)
    with pytest.raises(UsageError, match="picks 2 rows"):
        buffer[:2] = steps([1])


@pytest.mark.parametrize("storage", STORAGES)
def test_nothing_is_shared_with_the_caller(storage):
    buffer, written = make_buffer(storage, size=4), steps(range(4))
    buffer.extend(written)
    assert "index" not in written
    written.zero_()
    buffer[:].zero_()
    buffer[0].zero_()
    handed = [buffer[:], buffer[1], buffer.sample(8)]
    kept = [batch.clone() for batch in handed]
    assert_same(handed[0].exclude("index"), steps(range(4)))
    buffer.extend(steps(range(10, 14)))
    buffer.sample(8)
    for pair in zip(handed, kept, strict=True):
        assert_same(*pair)


def test_a_key_is_read_without_the_others():
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(8, ndim=2))
    batch = steps(torch.arange(8).view(2, 4))
    buffer.extend(batch.set("pixels", torch.zeros(2, 4, 100_000)))
    (reward, following), peak = result_and_peak(lambda: (buffer["next", "reward"], buffer["next"]))
    assert peak < batch["pixels"].nbytes / 4
    assert torch.equal(reward, batch["next", "reward"])
    assert_same(following, batch["next"])
    assert buffer["index"].shape == (2, 4, 2)
    with pytest.raises(KeyError):
        buffer["missing"]
    with pytest.raises(UsageError, match="whole rows"):
        buffer["number"] = batch["number"]


def test_two_dimensions_are_indexed_as_env_and_time():
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(9, ndim=2))
    numbers = torch.arange(8).view(2, 4)
    buffer.extend(steps(numbers))
    for index in (0, (1, 2), (slice(None), -1), (..., slice(1, 3)), ([0, 1], [2, 3])):
        assert torch.equal(buffer[index]["number"], numbers[index])
    with pytest.raises(IndexError):
        buffer[0, 4]
    with pytest.raises(UsageError, match=r"2 envs.*has 3"):
        buffer.extend(steps(torch.arange(3)[:, None]))


@pytest.mark.parametrize("storage", STORAGES)
def test_rows_keep_their_own_batch_dimensions(storage):
    buffer, batch = make_buffer(storage, "prioritized"), steps(torch.arange(6).view(2, 3))
    batch["agents"] = TensorDict(action=torch.ones(2, 3, 5), batch_size=[2, 3, 5])
    buffer.extend(batch)
    sample = buffer.sample(40)
    assert sample.shape == sample["index"].shape == sample["priority_weight"].shape == (40, 3)
    assert sample["agents"].shape == (40, 3, 5)
    buffer.update_tensordict_priority(sample.set("td_error", sample["observation"].flip(1)))
    assert buffer.sample(40)["priority_weight"].min() == pytest.approx((2 / 5) ** 0.5)


@pytest.mark.parametrize("shape", [(-1,), (3, 2), (2, 3)])
def test_each_row_gets_its_largest_priority_however_the_sample_is_reshaped(shape):
    buffer = make_buffer(sampler="prioritized")
    buffer.extend(steps([[1, 4, 2], [16, 3, 5]]))
    sample = buffer[:].reshape(shape)
    buffer.update_tensordict_priority(sample.set("td_error", sample["observation"]))
    assert buffer.state_dict()["sampler"]["masses"].tolist() == pytest.approx([2, 4])


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", ["random", "prioritized", "slices", "prioritized slices"])
def test_results_have_torchrls_keys_shapes_and_dtypes(sampler, ndim):
    if "prioritized" in sampler and torch.__version__ < "2.14":
        pytest.skip("TorchRL's priority trees need torch 2.14")

    def describe(library):
        made = {
            "random": library.RandomSampler,
            "prioritized": lambda: library.PrioritizedSampler(20, 0.5, 1.0),
            "slices": lambda: library.SliceSampler(slice_len=2),
            "prioritized slices": lambda: library.PrioritizedSliceSampler(20, 0.5, 1.0, slice_len=2),
        }[sampler]()
        buffer = library.TensorDictReplayBuffer(
            storage=library.LazyTensorStorage(20, ndim=ndim), sampler=made
        )
        batch = steps(torch.arange(8).view(2, 4) if ndim == 2 else range(8))
        index = buffer.extend(batch.set("is_init", batch["observation"] % 4 == 0))
        sample, info = buffer.sample(6, return_info=True)
        entries = {key: (value.shape, value.dtype) for key, value in sample.items(True, True)}
        return (
            index.tolist(),
            len(buffer),
            entries,
            sample.device,
            type(info["index"]),
            set(info) - {"is_init"},
        )

    assert describe(data) == describe(pytest.importorskip("torchrl.data"))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_flat_and_public_methods_agree(sampler):
    public, flat = (make_buffer(sampler=sampler, generator=1) for _ in range(2))
    public.extend(steps(range(13)))
    flat.extend_flat(flatten(steps(range(13))))
    for _ in range(3):
        expected, found = public.sample(4), flat.sample_flat(4)
        assert found.keys() == flatten(expected).keys()
        assert all(np.array_equal(found[key].ravel(), expected[key].ravel()) for key in found)
        public.update_tensordict_priority(expected.set("td_error", expected["observation"]))
        flat.update_priority_flat(found["index"], found["observation"])


def test_seeds_and_generators_fix_the_samples():
    def draw(generator):
        buffer = make_buffer(size=100, generator=generator)
        buffer.extend(steps(range(100)))
        return buffer.sample(20)["number"].tolist()

    generator = torch.Generator()
    assert draw(generator.manual_seed(1)) == draw(generator.manual_seed(1)) != draw(generator)
    assert draw(1) == draw(1) != draw(2)
    torch.manual_seed(1)
    first, second = draw(None), draw(None)
    torch.manual_seed(1)
    assert draw(None) == first != second


class Halved(Transform):
    """Stores half of each observation."""

    def __init__(self, key="observation"):
        super().__init__(in_keys=[key], in_keys_inv=[key])

    def _apply_transform(self, value):
        return value * 2

    def _inv_apply_transform(self, value):
        return value / 2


@pytest.mark.parametrize("storage", ["list", "tensor"])
def test_transforms_run_backwards_on_writing_and_forwards_on_reading(storage):
    buffer, batch = make_buffer(storage, transform=Halved()), steps([6])
    buffer.append_transform(lambda td: td.set("observation", td["observation"] + 10), invert=True)
    buffer.append_transform(lambda td: td.set("seen", td["observation"] + 1))
    buffer.extend(batch)
    buffer.add(batch[0])
    assert_same(batch, steps([6]))
    assert buffer.sample_flat(4)["observation"].tolist() == [[8]] * 4
    assert buffer.sample(4)["seen"].tolist() == [[17]] * 4
    assert buffer[0]["observation"] == 16


BUFFERS = [data.ReplayBuffer, data.TensorDictReplayBuffer]


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("sampler", ["slices", "prioritized slices"])
def test_stacks_and_returns_stop_at_the_end_of_a_slice(kind, sampler):
    keys = ["pixels", ("next", "pixels")]
    stacks = Compose(ToTensorImage(in_keys=keys), CatFrames(2, -3, in_keys=keys, padding="constant"))
    buffer = kind(storage=data.LazyTensorStorage(10), sampler=SAMPLERS[sampler](10), transform=stacks)
    buffer.append_transform(data.MultiStep(0.5, 3))
    pixels = torch.arange(1, 11, dtype=torch.uint8).view(10, 1, 1, 1)
    buffer.extend(steps(range(1, 11), [0] * 10).update({keys[0]: pixels, keys[1]: pixels + 1}))
    sample = buffer.sample(20).view(10, 2)
    found = (sample["pixels"] * 255).round().flatten(1).tolist()
    assert found == [[0, n, n, n + 1] for n in sample["number"][:, 0].tolist()]
    assert sample["steps_to_next_obs"].tolist() == [[2, 1]] * 10


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize("envs", [1, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_frames_are_stacked_only_from_consecutive_steps(kind, envs, shuffle):
    sampler, chain = data.SamplerWithoutReplacement(shuffle=shuffle), Compose()
    buffer = kind(storage=data.LazyTensorStorage(8, ndim=2), sampler=sampler, transform=chain)
    chain.append(CatFrames(2, -1, in_keys=["observation"]))
    buffer.extend(steps(torch.arange(8).view(envs, -1)))
    if envs == 1 and not shuffle:
        assert buffer.sample(3)["observation"].tolist() == [[0, 0], [0, 1], [1, 2]]
    else:
        with pytest.raises(UsageError, match=r"CatFrames would join.*SliceSampler"):
            buffer.sample(3)


def test_a_bare_tensor_is_transformed_as_data():
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(3), transform=Halved("data"))
    buffer.extend(torch.tensor([4.0]))
    assert (buffer.sample_flat(1)["data"], buffer.sample(1)) == (2, 4)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_prefetched_samples_do_not_depend_on_timing(sampler):
    def run(delay):
        def slow(sample):
            time.sleep(delay)
            return sample

        buffer = make_buffer(sampler=sampler, batch_size=4, prefetch=2, generator=0, transform=slow)
        seen = []
        for start in range(0, 24, 4):
            buffer.extend(steps(range(start, start + 4)))
            seen += buffer.sample()["number"].tolist() + buffer.sample(2)["number"].tolist()
        return seen

    assert run(0) == run(0.002)


def test_prefetching_stops_at_the_end_of_a_pass_and_at_emptying():
    buffer = make_buffer(sampler="without replacement", batch_size=4, prefetch=3)
    for start in (0, 10, 20):
        buffer.extend(steps(range(start, start + 10)))
        assert sorted(torch.cat(list(buffer))["number"].tolist()) == list(range(start, start + 10))
    buffer.sample()
    buffer.append_transform(lambda td: td["number"])
    assert isinstance(buffer.sample(), torch.Tensor)
    buffer.empty()
    with pytest.raises(RuntimeError, match="empty"):
        buffer.sample()


def test_an_error_while_prefetching_reaches_the_caller():
    outcomes = iter([1, 0])
    buffer = make_buffer(batch_size=2, prefetch=1, transform=lambda td: 1 / next(outcomes, 1))
    buffer.extend(steps(range(4)))
    buffer.sample()
    with pytest.raises(ZeroDivisionError):
        buffer.sample()
    assert buffer.sample() == 1


@pytest.mark.parametrize(("storage", "prefetch"), [("tensor", None), ("tensor", 2), ("compressed", None)])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_no_row_or_slice_is_torn_by_another_thread(storage, sampler, prefetch):
    buffer = make_buffer(storage, sampler, size=14, batch_size=8, prefetch=prefetch)
    batches = steps(range(600)).set("wide", torch.arange(600)[:, None].expand(600, 500)).split(6)
    buffer.extend(batches[0])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(lambda: [buffer.extend(batch) for batch in batches[1:]])
            samples = torch.cat([buffer.sample() for _ in range(100)])
            writer.result()
    finally:
        sys.setswitchinterval(interval)
    assert (samples["wide"] == samples["next", "reward"]).all()
    assert "slices" not in sampler or (samples["number"].view(-1, 2).diff() == 1).all()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_compiled_function_gets_what_an_eager_one_does(sampler):
    def step(buffer, batch):
        buffer.extend(batch)
        sample = buffer.sample(4)
        buffer.update_priority(sample["index"], sample["observation"] * 2)
        return sample["observation"] + len(buffer)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="eager")
    first, second = (make_buffer(sampler=sampler, generator=0) for _ in range(2))
    for batch in steps(range(48)).split(4):
        assert torch.equal(compiled(first, batch), step(second, batch))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
@pytest.mark.parametrize("storage", STORAGES)
def test_a_copy_goes_on_alike_and_apart(storage, duplicate):
    buffer = make_buffer(storage, "prioritized slices", batch_size=4, prefetch=1)
    buffer.extend(steps(range(8)))
    buffer.sample()
    twin = duplicate(buffer)
    for each in (buffer, twin):
        each.extend(steps([8, 9, 10]))
    for _ in range(3):
        assert_same(twin.sample(), buffer.sample())
    twin.add(steps(11))
    assert 11 not in buffer["number"]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: make_buffer().sample(1), RuntimeError, "empty"),
        (lambda: make_buffer().sample_flat(1), UsageError, "empty"),
        (lambda: make_buffer().sample(), UsageError, "batch_size"),
        (lambda: make_buffer().sample(0), UsageError, "batch_size"),
        (lambda: make_buffer(prefetch=2), UsageError, "batch_size"),
        (lambda: make_buffer(size=0), UsageError, "max_size"),
        (lambda: make_buffer(pin_memory=True), TypeError, "pin_memory"),
        (lambda: make_buffer(generator="seed"), TypeError, "generator"),
        (lambda: make_buffer(transform=3), TypeError, "callable"),
        (lambda: make_buffer().extend(torch.ones(3)), TypeError, "takes TensorDicts"),
        (lambda: make_buffer().extend(steps(1)), UsageError, "use add"),
        (lambda: data.ReplayBuffer(sampler=data.RandomSampler), TypeError, "instance"),
        (lambda: data.ReplayBuffer(sampler=data.PrioritizedSampler(5, 1, 1)), UsageError, "max_capacity"),
        (lambda: data.ReplayBuffer(storage=make_buffer(sampler="slices").storage), UsageError, "another"),
        (lambda: data.ReplayBuffer(sampler=make_buffer(sampler="slices").sampler), UsageError, "another"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@pytest.mark.parametrize("by_loading", [False, True])
def test_no_batch_of_an_earlier_size_is_handed_out(by_loading):
    buffer = make_buffer(sampler="without replacement", size=12, batch_size=2, prefetch=3)
    buffer.extend(steps(range(12)))
    buffer.sample()
    if by_loading:
        saved = buffer.state_dict()
        buffer = make_buffer(sampler="without replacement", size=12, batch_size=3, prefetch=3)
        buffer.load_state_dict(saved)
    else:
        buffer.batch_size = 3
    batches = list(buffer)
    assert [len(batch) for batch in batches] == [3] * 4
    assert sorted(torch.cat(batches)["number"].tolist()) == list(range(12))
    for wrong in (None, 0):
        with pytest.raises(UsageError, match="batch_size"):
            buffer.batch_size = wrong


@pytest.mark.timeout(60)
@pytest.mark.parametrize("sampler", ["without replacement", next(iter(SAMPLERS))])
def test_a_buffer_can_be_sampled_and_saved_inside_its_own_snapshot(sampler):
    buffer, loaded = (make_buffer(sampler=sampler, size=12, batch_size=2, prefetch=1) for _ in range(2))
    buffer.extend(steps(range(12)))
    buffer.sample()
    with buffer.snapshot() as state:
        seen = [buffer.sample()["number"].tolist() for _ in range(4)]
        buffer.state_dict()
        loaded.load_state_dict(state)
    seen.append(buffer.sample()["number"].tolist())
    assert seen == [loaded.sample()["number"].tolist() for _ in range(5)]


@pytest.mark.parametrize("name", [name for name in data.__all__ if name.endswith("Buffer")])
def test_an_unknown_keyword_is_refused_in_the_buffers_own_name(name):
    needed = {"alpha": 1, "beta": 1} if "Prioritized" in name else {}
    with pytest.raises(TypeError, match=rf"^{name}\(\).*'prefech'.*Did you mean prefetch"):
        getattr(data, name)(prefech=2, **needed)


def test_storages_samplers_and_writers_show_users_only_their_settings():
    parts = [make(4) for make in STORAGES.values()] + [data.RoundRobinWriter()]
    parts += [data.SamplerWithoutReplacement(), data.PrioritizedSliceSampler(4, 1, 1, slice_len=2)]
    shown = {name for part in parts for name in dir(part) if not name.startswith("_")}
    assert shown == {
        *("max_size", "ndim", "device", "scratch_dir", "compression_level", "alpha", "beta", "eps"),
        *("ran_out", "drop_last", "shuffle", "num_slices", "slice_len", "strict_length", "get", "set"),
    }
