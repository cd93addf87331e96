"""Numbered steps, and every kind of buffer, for the tests of this folder."""

import torch
from tensordict import TensorDict

from canter import data

STORAGES = {
    "list": data.ListStorage,
    "compressed": data.CompressedListStorage,
    "tensor": data.LazyTensorStorage,
    "memmap": data.LazyMemmapStorage,
}
SAMPLERS = {
    "random": lambda size: data.RandomSampler(),
    "without replacement": lambda size: data.SamplerWithoutReplacement(),
    "prioritized": lambda size: data.PrioritizedSampler(size, 0.5, 1.0),
    "slices": lambda size: data.SliceSampler(slice_len=2),
    "prioritized slices": lambda size: data.PrioritizedSliceSampler(size, 0.5, 1.0, slice_len=2),
}


def steps(numbers, done=None):
    """Steps that observe their number, are paid it, and by default end an episode at 3, 7, 11..."""
    numbers = torch.as_tensor(numbers)
    value = numbers[..., None].float()
    done = (numbers % 4 == 3 if done is None else torch.as_tensor(done).bool())[..., None]
    following = {
        "observation": value + 0.5,
        "reward": value.clone(),
        "done": done,
        "terminated": done.clone(),
        "truncated": torch.zeros_like(done),
    }
    return TensorDict({"observation": value, "number": numbers, "next": following}, numbers.shape)


def make_buffer(storage="tensor", sampler="random", size=10, **arguments):
    return data.TensorDictReplayBuffer(
        storage=STORAGES[storage](size), sampler=SAMPLERS[sampler](size), **arguments
    )


def assert_same(found, expected):
    """Equal keys, shapes, dtypes and values."""
    assert found.shape == expected.shape
    torch.testing.assert_close(found.to_dict(), expected.to_dict(), rtol=0, atol=0)


def assert_same_state(found, expected):
    if isinstance(expected, dict):
        assert_same_state(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same_state(*pair)
    else:
        assert torch.equal(found, expected) if isinstance(expected, torch.Tensor) else found == expected
