"""Small envs whose every value is known. The counter envs observe 1 after a reset and add 1 each step."""

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict

from canter.core.specs import Composite, Unbounded
from canter.envs import ArrayEnv, EnvBase


class GymCounter(gymnasium.Env):
    """Returns one array, refilled, on every call."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, length=2, truncate=False):
        self.length, self.truncate = length, truncate
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 1
        return self.count, {}

    def step(self, action):
        self.count += 1
        ended = bool(self.count[0] > self.length)
        return self.count, 1.0, ended and not self.truncate, ended and self.truncate, {}


class Counter(EnvBase):
    """On TensorDicts; batched when `length` is a list. It changes its one tensor in place and gives `done` alone."""

    def __init__(self, length=2):
        lengths = torch.as_tensor(length)
        super().__init__(batch_size=lengths.shape)
        self.lengths = lengths[..., None]
        self.count = torch.zeros(*self.batch_size, 1)
        self.observation_spec = Composite(observation=Unbounded((*self.batch_size, 1)), shape=self.batch_size)
        self.action_spec = Unbounded((*self.batch_size, 1))

    def _reset(self, tensordict):
        partial = tensordict is not None and "_reset" in tensordict
        self.count[tensordict["_reset"] if partial else ...] = 1
        return TensorDict(observation=self.count, batch_size=self.batch_size)

    def _step(self, tensordict):
        self.count += 1
        reward, done = torch.ones_like(self.count), self.count > self.lengths
        return TensorDict(observation=self.count, reward=reward, done=done, batch_size=self.batch_size)

    def _set_seed(self, seed):
        pass


class ArrayCounter(ArrayEnv):
    def __init__(self, lengths=(2,), max_steps=None):
        super().__init__(
            len(lengths), observation_spec=Unbounded(1), action_spec=Unbounded(1), max_steps=max_steps
        )
        self.lengths = np.array(lengths)
        self.count = np.zeros((len(lengths), 1), np.float32)

    def reset_arrays(self, mask):
        self.count[mask] = 1
        return self.count

    def step_arrays(self, action):
        self.count += 1
        return self.count, np.ones(self.num_envs), self.count[:, 0] > self.lengths


def copy_observation(tensordict):
    return tensordict.set("action", tensordict["observation"].clone())


def values(data, key):
    """The entry as nested lists, without its last dimension of 1."""
    return data[key].squeeze(-1).tolist()


def assert_same(ours, theirs, **tolerances):
    """Equal keys, batch sizes, dtypes and values."""
    assert ours.batch_size == theirs.batch_size
    exact = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(
        dict(ours.items(True, True)), dict(theirs.items(True, True)), **tolerances or exact
    )
