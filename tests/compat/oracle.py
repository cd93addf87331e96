"""Runs one program on TorchRL and on canter's table of its paths."""

import functools
import importlib
import warnings

import pytest
import torch
from tensordict import TensorDict, TensorDictBase
from torch.testing import assert_close

import canter.torchrl as ours


def theirs():
    with warnings.catch_warnings(action="ignore"):
        for path in ("envs", "data", "modules.models.batchrenorm", "objectives", "collectors.utils"):
            pytest.importorskip(f"torchrl.{path}")
    return importlib.import_module("torchrl")


def plain(value):
    if isinstance(value, TensorDictBase):
        return {"shape": list(value.shape), **{str(key): each for key, each in value.items(True, True)}}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return [] if value is None else value


def agrees(program):
    """Makes a test of `program(library)`, which must return the same numbers from both."""

    @functools.wraps(program, assigned=("__name__", "__module__", "__doc__"))
    def test():
        results = []
        for library in (ours, theirs()):
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                results.append(plain(program(library)))
        assert results[0]
        assert_close(*results, atol=1e-5, rtol=1e-4)

    del test.__wrapped__
    return test


def walker(library, length=4):
    """An env that observes [t, −t] at step t, pays t − 2 and loses a life at every second step."""
    data = library.data

    class Walker(library.envs.EnvBase):
        def __init__(self):
            super().__init__()
            self.observation_spec = data.Composite(observation=data.Unbounded((2,)))
            self.action_spec = data.Bounded(-2, 2, (1,))
            self.done_spec = data.Composite(
                {
                    flag: data.Categorical(2, (1,), dtype=torch.bool)
                    for flag in ("done", "terminated", "truncated")
                }
            )
            self.reward_spec = data.Unbounded((1,))
            self.time = 0

        def lives(self):
            return 9 - self.time // 2

        def _observed(self, **more):
            ended = torch.tensor([self.time >= length])
            observation = torch.tensor([self.time, -self.time], dtype=torch.float32)
            return TensorDict(
                observation=observation, done=ended, terminated=ended, truncated=ended & False, **more
            )

        def _reset(self, tensordict, **kwargs):
            self.time = 0
            return self._observed()

        def _step(self, tensordict):
            self.time += 1
            self.last_action = tensordict["action"].clone()
            return self._observed(reward=torch.tensor([self.time - 2.0]))

        def _set_seed(self, seed):
            pass

    return Walker()


def steady(tensordict):
    return tensordict.set("action", torch.full_like(tensordict["done"], 1.5, dtype=torch.float32))
