import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter import data
from canter.core.errors import UsageError
from tests.data.steps import STORAGES, assert_same, make_buffer, steps


def by_the_book(numbers, done, start, gamma, n_steps):
    """The return from `start`, its number of steps, and the number and flag of its last step."""
    total = 0.0
    for k, step in enumerate(range(start, min(start + n_steps, len(numbers)))):
        total += gamma**k * numbers[step]
        if done[step]:
            break
    return total, k + 1, numbers[step], done[step]


def assert_right(result, numbers, done, gamma, n_steps):
    for row in result.reshape(-1).unbind(0):
        env, start = divmod(int(row["number"]), numbers.shape[1])
        total, count, last, ended = by_the_book(numbers[env], done[env], start, gamma, n_steps)
        assert row["next", "reward"].item() == pytest.approx(total, rel=1e-5)
        assert (row["steps_to_next_obs"], row["next", "observation"]) == (count, last + 0.5)
        assert row["next", "done"] == row["next", "terminated"] == ended
        assert row["gamma"].item() == pytest.approx(gamma**count)


def test_three_step_targets_stop_at_termination():
    batch = steps(range(3), [0, 0, 1]).set(("next", "reward"), torch.tensor([[0.0], [0.0], [1.0]]))
    result = data.MultiStep(0.9, 3)(batch)
    bootstrap = 0.9 ** result["steps_to_next_obs"][:, None] * 100 * ~result["next", "terminated"]
    assert (result["next", "reward"] + bootstrap)[:, 0].tolist() == pytest.approx([0.81, 0.9, 1])


def test_a_truncated_return_bootstraps_from_the_true_last_observation():
    batch = steps(range(4), [0, 1, 0, 0])
    batch["next", "truncated"], batch["next", "terminated"] = (
        batch["next", "terminated"],
        batch["next", "truncated"],
    )
    batch["next", "reward"][2] = torch.nan
    first = data.MultiStep(0.5, 3)(batch)[0]["next"]
    assert (first["reward"], first["observation"], first["truncated"], first["terminated"]) == (
        0.5,
        1.5,
        1,
        0,
    )


@given(
    envs=st.integers(1, 3),
    count=st.integers(1, 12),
    length=st.integers(1, 9),
    chunk=st.integers(1, 4),
    n_steps=st.integers(1, 5),
)
def test_batches_and_buffers_follow_the_formula_however_steps_arrive(envs, count, length, chunk, n_steps):
    numbers = np.arange(envs * count).reshape(envs, count)
    done = np.random.default_rng(count).random(numbers.shape) < 0.2
    batch, multi_step = steps(numbers, done), data.MultiStep(0.9, n_steps)
    assert_right(multi_step(batch), numbers, done, 0.9, n_steps)
    assert_same(batch, steps(numbers, done))
    buffer = data.TensorDictReplayBuffer(
        storage=data.LazyTensorStorage(envs * length, ndim=2),
        sampler=data.SamplerWithoutReplacement(),
        multi_step=multi_step,
    )
    for piece in batch.split(chunk, 1):
        buffer.extend(piece)
    assert_right(buffer.sample(len(buffer)), numbers, done, 0.9, n_steps)


@pytest.mark.parametrize("storage", STORAGES)
def test_returns_do_not_cross_the_envs_of_a_flattened_batch(storage):
    numbers, done = np.arange(6).reshape(2, 3), np.zeros((2, 3), bool)
    batch = steps(numbers, done).set(("collector", "traj_ids"), torch.tensor(numbers // 3)).reshape(-1)
    buffer = make_buffer(storage, "prioritized", multi_step=data.MultiStep(0.5, 3))
    buffer.extend(batch)
    assert_right(buffer.sample(30), numbers, done, 0.5, 3)
    assert_right(data.MultiStep(0.5, 3)(batch), numbers, done, 0.5, 3)


def test_it_equals_torchrl_but_for_the_flags():
    batch = steps(torch.arange(30).view(3, 10), torch.rand(3, 10) < 0.2)
    batch["done"] = torch.zeros(3, 10, 1, dtype=torch.bool)
    theirs = pytest.importorskip("torchrl.data").MultiStep(0.9, 3)(batch.clone())
    flags = [("next", "done"), ("next", "terminated")]
    torch.testing.assert_close(
        data.MultiStep(0.9, 3)(batch).exclude(*flags).to_dict(), theirs.exclude(*flags).to_dict()
    )


def test_mistakes_are_named():
    multi_step = data.MultiStep(0.9, 2)
    with pytest.raises(UsageError, match="'reward'"):
        multi_step(steps(range(3)).exclude(("next", "reward")))
    with pytest.raises(UsageError, match="already"):
        multi_step(multi_step(steps(range(3))))
    with pytest.raises(UsageError, match="single steps"):
        make_buffer(sampler="slices", multi_step=multi_step)
    with pytest.raises(UsageError, match="gamma"):
        data.MultiStep(2, 2)


def test_as_a_transform_it_takes_slices_but_not_unrelated_steps():
    unrelated = make_buffer(transform=data.MultiStep(0.5, 3))
    unrelated.extend(steps(range(8)))
    with pytest.raises(UsageError, match="multi_step="):
        unrelated.sample(4)
    sliced = make_buffer(sampler="slices", transform=data.MultiStep(0.5, 3))
    sliced.extend(steps(range(8)))
    assert sliced.sample(8)["steps_to_next_obs"].tolist() == [2, 1] * 4
