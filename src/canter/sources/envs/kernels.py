"""Finds the `KernelEnv` in what a maker returns."""

import copy
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from canter.envs import KernelEnv
from canter.envs.adapters.stacks import layers

_OF_MAKE = (OrderEnforcing, PassiveEnvChecker, TimeLimit)  # What `gymnasium.make` adds.


def holds_kernel(made: Any) -> bool:
    return isinstance(made, gymnasium.Env) and isinstance(made.unwrapped, KernelEnv)


def python_wrapper(made: Any) -> str | None:
    """The name of a wrapper that compiling the env would leave out."""
    return next((type(layer).__name__ for layer in layers(made)[:-1] if type(layer) not in _OF_MAKE), None)


def bare_kernel(made: Any) -> KernelEnv:
    """With the shortest of its time limits."""
    env, limits = (
        copy.copy(made.unwrapped),
        [layer._max_episode_steps for layer in layers(made) if type(layer) is TimeLimit],
    )
    env.max_episode_steps = min(filter(None, [*limits, env.max_episode_steps]), default=None)
    return env
