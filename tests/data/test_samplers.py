import collections
import math

import numpy as np
import pytest
import torch

from canter import data
from canter.core.errors import UsageError
from canter.data.samplers.tree import SumTree
from tests.data.steps import STORAGES, assert_same_state, make_buffer, steps


def assert_distributed(drawn, chances):
    """Pearson's χ², which a right sampler keeps within five deviations of its mean."""
    counts, total = collections.Counter(drawn), sum(chances.values())
    assert set(counts) == set(chances)
    expected = {outcome: len(drawn) * chance / total for outcome, chance in chances.items()}
    statistic = sum((counts[outcome] - count) ** 2 / count for outcome, count in expected.items())
    assert statistic < len(chances) - 1 + 5 * math.sqrt(2 * (len(chances) - 1))


def with_sampler(sampler, size=10, **arguments):
    return data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(size), sampler=sampler, **arguments)


def slices_of(sample, length):
    return list(map(tuple, sample["number"].view(-1, length).tolist()))


@pytest.mark.parametrize("generator", [0, torch.Generator().manual_seed(0)])
@pytest.mark.parametrize("sampler", ["random", "prioritized"])
def test_rows_follow_their_distribution(sampler, generator):
    buffer = make_buffer(sampler=sampler, size=100, generator=generator)
    buffer.extend(steps(range(130)).set("td_error", torch.arange(130.0) % 7 + 1))
    chances = {n: (n % 7 + 1) ** 0.5 if sampler == "prioritized" else 1 for n in range(30, 130)}
    assert_distributed(buffer.sample(100_000)["number"].tolist(), chances)


def test_every_order_of_a_pass_is_equally_likely_whatever_came_before():
    buffer = make_buffer(sampler="without replacement")
    buffer.extend(steps(range(3)))
    orders = [(*buffer.sample_flat(2)["number"], *buffer.sample_flat(2)["number"]) for _ in range(3000)]
    pairs = list(zip(orders[::2], orders[1::2], strict=True))
    assert len(set(pairs)) == 36
    assert_distributed(pairs, dict.fromkeys(pairs, 1))


def test_slices_follow_their_distribution():
    batch = steps(range(12), [0, 0, 0, 0, 0, 1, 1, 0, 1, 0, 0, 0]).set("td_error", torch.arange(12.0))
    uniform, prioritized = make_buffer(sampler="slices"), make_buffer(sampler="prioritized slices")
    for buffer in (uniform, prioritized):
        buffer.extend(batch)
    chances = {(2, 3): 1 / 3, (3, 4): 1 / 3, (4, 5): 1 / 3, (7, 8): 1, (9, 10): 1 / 2, (10, 11): 1 / 2}
    assert_distributed(slices_of(uniform.sample(40_000), 2), chances)
    assert_distributed(slices_of(prioritized.sample(40_000), 2), {cut: cut[0] ** 0.5 for cut in chances})


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
@pytest.mark.parametrize("shuffle", [False, True])
def test_iteration_without_replacement_is_one_pass(drop_last, shuffle, sizes):
    buffer = with_sampler(data.SamplerWithoutReplacement(drop_last, shuffle), batch_size=4)
    buffer.extend(steps(range(10)))
    for _ in range(2):
        batches = list(buffer)
        numbers = torch.cat(batches)["number"].tolist()
        assert list(map(len, batches)) == sizes
        assert len(set(numbers)) == len(numbers)
        assert (numbers == list(range(len(numbers)))) != shuffle


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("written_with_rows", [False, True])
def test_a_new_item_gets_the_largest_priority(storage, written_with_rows):
    buffer = data.TensorDictPrioritizedReplayBuffer(alpha=0.5, beta=1.0, storage=STORAGES[storage](10))
    if written_with_rows:
        buffer.extend(steps([0, 1]).set("td_error", torch.tensor([16.0, 1.0])))
    else:
        buffer.update_priority(buffer.extend(steps([0, 1])), torch.tensor([16.0, 1.0]))
    buffer.add(steps(2))
    sample = buffer.sample(9000)
    assert_distributed(sample["number"].tolist(), {0: 4 / 9, 1: 1 / 9, 2: 4 / 9})
    torch.testing.assert_close(sample["priority_weight"], torch.tensor([0.25, 1, 0.25])[sample["number"]])
    buffer.sampler.beta = 0.5
    assert buffer.sample(100)["priority_weight"].min() == pytest.approx(0.5)


def test_plain_prioritized_buffers_report_through_info():
    buffer = data.PrioritizedReplayBuffer(alpha=1.0, beta=1.0, eps=0.0, batch_size=50)
    buffer.extend(["never", "once", "twice"])
    buffer.update_priority([0, 1], 0)
    buffer.update_priority(1, 0.5)
    items, info = buffer.sample(return_info=True)
    found = set(zip(items, info["index"].tolist(), info["priority_weight"].tolist(), strict=True))
    assert found == {("once", 1, 1), ("twice", 2, 0.5)}
    buffer.update_priority(torch.arange(3), 0)
    with pytest.raises(UsageError, match="Every priority is zero"):
        buffer.sample()


@pytest.mark.parametrize("sampler", ["prioritized", "prioritized slices"])
@pytest.mark.parametrize("wrong", [math.nan, -1.0, math.inf])
def test_a_bad_priority_names_its_index_and_changes_nothing(sampler, wrong):
    buffer = make_buffer(sampler=sampler)
    buffer.extend(steps(range(8)))
    before, priorities = buffer.state_dict(), torch.tensor([50.0, wrong])
    with pytest.raises(UsageError, match="index 7"):
        buffer.update_priority(torch.tensor([2, 7]), priorities)
    with pytest.raises(UsageError, match="index 7"):
        buffer.update_tensordict_priority(buffer[[7]].set("td_error", priorities[None]))
    with pytest.raises(UsageError, match="row 1 of the batch"):
        buffer.extend(steps([8, 9]).set("td_error", priorities))
    for index in (8, -1):
        with pytest.raises(IndexError, match=f"Index {index} "):
            buffer.update_priority([0, index], 5.0)
    with pytest.raises(UsageError, match="2 priorities for 3"):
        buffer.update_priority([0, 1, 2], [1.0, 2.0])
    with pytest.raises(UsageError, match="lacks 'td_error'"):
        buffer.update_tensordict_priority(buffer[:])
    assert_same_state(buffer.state_dict(), before)


@pytest.mark.parametrize("updates", [10**6, pytest.param(10**8, marks=pytest.mark.slow)])
def test_the_trees_do_not_drift(updates):
    random, tree = np.random.default_rng(0), SumTree(np.zeros(5000))
    masses = 10.0 ** random.uniform(-15, 15, 1000)
    for _ in range(updates // 500):
        start = random.integers(500)
        tree.set(random.integers(5000, size=500), masses[start : start + 500])
    assert tree.total == SumTree(tree.masses).total == pytest.approx(math.fsum(tree.masses), rel=1e-14)
    for rows in np.split(np.arange(5000), 100):
        tree.set(rows, np.where(rows == 1234, 1e-20, 0.0))
    assert tree.total == tree.smallest == 1e-20
    assert set(tree.find(np.array([0, 0.5, 1 - 2**-53]))) == {1234}


def test_rounding_never_leads_to_a_row_without_mass():
    random = np.random.default_rng(0)
    for size in range(1, 300):
        masses = np.append(random.random(size) * (random.random(size) < 0.5), [0.1, 0, 0])
        assert masses[SumTree(masses).find(np.array([0, 1 - 2**-53, 1]))].all()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("marks", [{"traj_key": "episode"}, {"end_key": ("next", "done")}, {}])
def test_slices_stay_inside_what_is_left_of_an_episode(storage, prioritized, marks):
    arguments = (6, 1.0, 1.0) if prioritized else ()
    sampler = (data.PrioritizedSliceSampler if prioritized else data.SliceSampler)(
        *arguments, slice_len=3, **marks
    )
    buffer = data.TensorDictReplayBuffer(storage=STORAGES[storage](6), sampler=sampler)
    for episode in (0, 10):
        done = [0, 0, 0, "traj_key" not in marks]
        batch = steps(range(episode, episode + 4), done)
        buffer.extend(batch.set("episode", torch.full((4,), episode)) if "traj_key" in marks else batch)
    assert set(slices_of(buffer.sample(300), 3)) == {(10, 11, 12), (11, 12, 13)}


@pytest.mark.parametrize("marks", [{}, {"end_key": ("next", "done")}])
def test_slices_of_a_flattened_batch_do_not_cross_envs(marks):
    buffer = with_sampler(data.SliceSampler(slice_len=2, **marks))
    batch = steps([0, 1, 10, 11], [0] * 4).set(("collector", "traj_ids"), torch.tensor([0, 0, 1, 1]))
    buffer.extend(batch)
    assert set(slices_of(buffer.sample(100), 2)) == {(0, 1), (10, 11)}


def test_slices_are_cut_apart_by_flags_in_the_sample_only():
    buffer, batch = with_sampler(data.SliceSampler(num_slices=20)), steps(range(8))
    buffer.extend(batch.set("is_init", batch["observation"] % 4 == 0))
    for length in (2, 3, 1, 4, 2):
        sample = buffer.sample(20 * length).view(20, length)
        first, last = torch.arange(length) == 0, torch.arange(length) == length - 1
        assert (sample["is_init"][..., 0] == first).all()
        assert (sample["next", "done"][..., 0] == last).all()
        assert (sample["next", "truncated"][..., 0] == last).all()
        assert torch.equal(sample["next", "terminated"][..., 0], sample["number"] % 4 == 3)
    assert not buffer["next", "truncated"].any()


def test_priorities_of_reshaped_slices_reach_their_rows():
    sampler = data.PrioritizedSliceSampler(8, 1.0, 1.0, slice_len=2)
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(8, ndim=2), sampler=sampler)
    buffer.extend(steps(torch.arange(8).view(2, 4)))
    sample = buffer.sample(200).view(100, 2)
    buffer.update_tensordict_priority(sample.set("td_error", sample["observation"] + 1))
    sample = buffer.sample(200).view(100, 2)
    torch.testing.assert_close(sample["priority_weight"][:, 1], 1 / (sample["number"][:, 0] + 1))


@pytest.mark.parametrize(
    ("sampler", "error", "message"),
    [
        (lambda: data.SliceSampler(), TypeError, "either"),
        (lambda: data.SliceSampler(slice_len=2, num_slices=2), TypeError, "either"),
        (lambda: data.SliceSampler(slice_len=4), UsageError, "multiple of slice_len"),
        (lambda: data.SliceSampler(num_slices=2), UsageError, "No episode .* 5 steps"),
        (lambda: data.SliceSampler(slice_len=2, traj_key="numbers"), UsageError, "Did you mean number"),
        (lambda: data.SamplerWithoutReplacement(drop_last=True), UsageError, "10 cannot come from 8"),
        (lambda: data.PrioritizedSampler(10, -1, 1), UsageError, "alpha"),
        (lambda: data.PrioritizedSampler(10, 1, math.nan), UsageError, "beta"),
    ],
)
def test_mistakes_are_named(sampler, error, message):
    def use():
        buffer = with_sampler(sampler())
        buffer.extend(steps(range(8)))
        buffer.sample(10)

    with pytest.raises(error, match=message):
        use()
