"""The class that users extend. By itself it runs as plain Python, behind Gymnasium's interface."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from canter.core.errors import EnvOutputError, UsageError
from canter.envs.kernel.batch import KernelBatch
from canter.envs.kernel.forms import Form, step_parts


class KernelEnv(gymnasium.Env):
    """Write `reset` and `step` for one copy, on numbers and small arrays. canter compiles them for a whole batch.

    `reset(self)` returns the observation. `step(self, action)` returns the observation, the reward, whether the
    episode has terminated, and optionally whether it is truncated. An observation may be a number, an array, or a
    tuple of those, which are joined. An `action_masks(self)` may return one flag for each option.

    Keep the state in attributes, and draw from `self.np_random`: seeding and saving then just work. To its callers
    it is a Gymnasium env, whose `reset` takes a seed and whose `step` returns five values.

    Attributes:
        observation_space: a Box, Discrete, MultiDiscrete or MultiBinary, which `__init__` sets.
        action_space: likewise. A Discrete action arrives as an int, and any other as an array.
        max_episode_steps: if set, episodes are truncated after so many steps.
    """

    max_episode_steps: int | None = None
    _elapsed: int | None = None
    _is_inside = False  # Then `super().step` means the parent's own code.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, adapt in ("reset", _adapted_reset), ("step", _adapted_step):
            own = getattr(cls, name)
            if own is not getattr(gymnasium.Env, name) and not hasattr(own, "kernel"):
                setattr(cls, name, adapt(own))

    def batched(self, num_envs: int) -> KernelBatch:
        """A canter env of that many compiled copies, which start with this one's attributes. Actions are indices."""
        if num_envs < 1:
            raise UsageError(f"num_envs must be at least 1: got {num_envs}.")
        return KernelBatch([self] * num_envs)

    @functools.cached_property
    def _forms(self) -> tuple[Form, Form]:
        return Form.of(self, "observation"), Form.of(self, "action")

    def _run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        self._is_inside = True
        try:
            return kernel(self, *arguments)
        finally:
            self._is_inside = False


def _adapted_reset(kernel: Callable[..., Any]) -> Any:
    def reset(self: KernelEnv, *, seed: int | None = None, options: Any = None) -> Any:
        if self._is_inside:
            return kernel(self)
        if options:
            raise UsageError(
                f"A KernelEnv's reset takes no options. Set {type(self).__name__}'s attributes instead."
            )
        gymnasium.Env.reset(self, seed=seed)
        self._elapsed = 0
        return self._forms[0].observation(self._run(kernel), kernel), {}

    return _wrapping(reset, kernel, "self")


def _adapted_step(kernel: Callable[..., Any]) -> Any:
    def step(self: KernelEnv, action: Any) -> Any:
        if self._is_inside:
            return kernel(self, action)
        if self._elapsed is None:
            raise gymnasium.error.ResetNeeded("Reset the env before its first step.")
        observed, acted = self._forms
        observation, reward, terminated, truncated = step_parts(
            self._run(kernel, acted.action(action)), kernel
        )
        self._elapsed += 1
        truncated = truncated or self._elapsed >= (self.max_episode_steps or np.inf)
        return observed.observation(observation, kernel), reward, terminated, truncated, {}

    return _wrapping(step, kernel, "self, action")


def _wrapping(adapter: Any, kernel: Any, parameters: str) -> Any:
    code = kernel.__code__
    if code.co_argcount + code.co_kwonlyargcount != parameters.count(",") + 1:
        raise EnvOutputError(
            f"Write {kernel.__qualname__}({parameters}), with no other parameters: a KernelEnv is seeded for you."
        )
    adapter.kernel, adapter.__doc__ = kernel, kernel.__doc__
    return adapter
