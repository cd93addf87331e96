"""What is stepped or stored keeps no autograd graph of the actions that it was given."""

import gc
import weakref

import pytest
import torch

from canter.data import LazyTensorStorage, TensorDictReplayBuffer
from canter.envs import GymWrapper, ParallelEnv, SerialEnv
from tests.toy_envs import ArrayCounter, Counter, GymCounter


def make_gym():
    return GymWrapper(GymCounter(100))


@pytest.mark.parametrize(
    "make",
    [
        lambda: SerialEnv(2, make_gym),
        lambda: Counter([100, 100]),
        lambda: ArrayCounter([100, 100]),
        pytest.param(lambda: ParallelEnv(2, make_gym, num_processes=1), marks=pytest.mark.slow),
    ],
)
def test_the_graphs_of_earlier_steps_are_freed(make):
    leaves, buffer = [], TensorDictReplayBuffer(storage=LazyTensorStorage(20))
    with make() as env:
        for _ in range(5):
            weight = torch.ones(2, 1, requires_grad=True)
            buffer.extend(env.step(env.reset().set("action", 2 * weight)))
            leaves.append(weakref.ref(weight))
        gc.collect()
        assert [leaf() for leaf in leaves[:-1]] == [None] * 4
