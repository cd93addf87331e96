import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter import data
from canter.core.errors import UsageError

NEXT = ("next", "pixels")


def stacked_steps(envs, count, depth, shape, episode, zero_padding=True, seed=0):
    """An [envs, count] record of stacks of random frames, with episodes of about `episode` steps."""
    random = np.random.default_rng(seed)
    done = random.random((envs, count, 1)) < 1 / episode
    stacks, following = np.zeros((2, envs, count, depth, *shape), np.uint8)
    for env, step in np.ndindex(envs, count):
        if step == 0 or done[env, step - 1]:
            first = random.integers(256, size=shape, dtype=np.uint8)
            stack = [first * (not zero_padding)] * (depth - 1) + [first]
        stacks[env, step] = stack
        stack = [*stack[1:], random.integers(256, size=shape, dtype=np.uint8)]
        following[env, step] = stack
    reward = random.random((envs, count, 1), np.float32)
    return {"pixels": stacks, NEXT: following, ("next", "done"): done, ("next", "reward"): reward}


def write(buffer, record, chunk):
    for start in range(0, record["pixels"].shape[1], chunk):
        buffer.extend_flat({key: array[:, start : start + chunk] for key, array in record.items()})


def test_stacks_of_two_episodes_and_their_true_last_observations():
    stacks = [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 7], [0, 7, 8]]
    following = [[0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 7, 8], [7, 8, 9]]
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(5, store_once={"pixels": 3}))
    for stack, after in zip(stacks, following, strict=True):
        buffer.add({"pixels": torch.tensor(stack), "next": {"pixels": torch.tensor(after)}})
    assert buffer["pixels"].tolist() == stacks
    assert buffer["next"]["pixels"].tolist() == following
    assert sum(map(len, buffer.state_dict()["storage"]["frames"]["pixels"])) == len([0, 1, 2, 3, 4, 7, 8, 9])


@pytest.mark.filterwarnings("ignore:store_once")
@given(
    envs=st.integers(1, 3),
    length=st.integers(1, 12),
    depth=st.integers(1, 4),
    chunk=st.integers(1, 15),
    kind=st.sampled_from(["zeros", "repeats", "unrelated"]),
    storage=st.sampled_from([data.LazyTensorStorage, data.LazyMemmapStorage]),
)
def test_sharing_frames_changes_no_sample(envs, length, depth, chunk, kind, storage):
    def build(store_once):
        return data.PrioritizedReplayBuffer(
            alpha=0.5,
            beta=1.0,
            storage=storage(envs * length, ndim=2, store_once=store_once),
            multi_step=data.MultiStep(0.9, 3),
            generator=0,
        )

    plain, shared = build(None), build({"pixels": depth})
    for seed in range(3):
        record = stacked_steps(envs, 20, depth, (3,), 4, kind == "zeros", seed)
        if kind == "unrelated":
            record[NEXT] = np.random.default_rng(seed).integers(2, size=record[NEXT].shape, dtype=np.uint8)
        for buffer in (plain, shared):
            write(buffer, record, chunk)
        np.testing.assert_equal(shared.sample_flat(100), plain.sample_flat(100))
        state, shared = shared.state_dict(), build({"pixels": depth}) if seed else shared
        shared.load_state_dict(state)


@pytest.mark.parametrize("zero_padding", [False, True])
def test_atari_frames_take_under_7500_bytes_a_step_even_in_short_episodes(zero_padding):
    def fill(size, rounds):
        buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(size, ndim=2, store_once={"pixels": 4}))
        for _ in range(rounds):
            write(buffer, record, 1)
        return buffer

    record = stacked_steps(2, 250, 4, (84, 84), 30, zero_padding)
    fill(2, 1)  # Compiling allocates too.
    tracemalloc.start()
    try:
        buffer = fill(8000, 20)
        # Arrays alone: Python's own tables may happen to grow by megabytes meanwhile.
        arrays = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
    assert 84 * 84 < sum(trace.size for trace in arrays.traces) / len(buffer) < 7500


def test_a_layout_that_shares_nothing_is_warned_of():
    record = stacked_steps(1, 100, 4, (4, 4), 50)
    record |= {key: record[key].swapaxes(2, -1) for key in ("pixels", NEXT)}
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(100, ndim=2, store_once={"pixels": 4}))
    with pytest.warns(UserWarning, match="first dimension"):
        write(buffer, record, 10)
    assert np.array_equal(buffer["pixels"], record["pixels"])


@pytest.mark.parametrize(
    ("store_once", "message"),
    [({"pixel": 4}, "Did you mean pixels"), ({"pixels": 3}, "not 3 frames"), ({"pixels": 0}, "at least 1")],
)
def test_mistakes_are_named(store_once, message):
    record = stacked_steps(1, 2, 4, (2,), 5)
    with pytest.raises(UsageError, match=message):
        write(data.ReplayBuffer(storage=data.LazyTensorStorage(5, ndim=2, store_once=store_once)), record, 2)
