"""Finds an env's mask of legal actions, and moves one that lies elsewhere beside the observation's own keys."""

import contextlib
import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from canter.core.masks import MASK, MaskReader
from canter.core.spaces import is_rgb, walk_space
from canter.envs.adapters.stacks import layers

Place = Literal[
    "method", "info", "elsewhere"
]  # The last: in the info of steps alone, or as its "action_masks".

_METHOD = "action_masks"


def has_mask_inside(observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    is_there = isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces
    return is_there and MaskReader(action_space).size > 0


def is_plain_mask(observation_space: Any, action_space: spaces.Space) -> bool:
    """Whether the mask inside is one row of flags for a Discrete action."""
    return isinstance(action_space, spaces.Discrete) and observation_space[MASK].shape == (action_space.n,)


def require_fitting_mask(observation_space: Any, action_space: spaces.Space) -> None:
    reader, mask = MaskReader(action_space), observation_space[MASK]
    if sum(math.prod(leaf.shape or ()) for _, leaf in walk_space(mask)) != reader.size:
        raise reader.misfit(f"the space {mask}")


def mask_place(env: Any, action_space: spaces.Space) -> Place | None:
    """Only an info shows whether it holds a mask, so this resets and steps `env`, a Gymnasium env or vector env."""
    if not MaskReader(action_space).size:
        return None
    if _mask_method(env):
        return "method"
    with warnings.catch_warnings(action="ignore"):  # envpool warns that it takes no seed here.
        result = env.reset(seed=0)
    if isinstance(result, tuple) and _holds_mask(result[-1]):
        return "info" if MASK in result[-1] else "elsewhere"
    if isinstance(env, gymnasium.Env):
        with contextlib.suppress(Exception):  # The run reports it, with its frame.
            (own := copy.deepcopy(action_space)).seed(0)
            if _holds_mask(env.step(own.sample())[-1]):
                return "elsewhere"
    return None


class MaskWatcher(gymnasium.Wrapper):
    """For an env that showed no mask at first. It says so if one turns up."""

    def step(self, action: Any) -> Any:
        if isinstance(result := self.env.step(action), tuple) and _holds_mask(result[-1]):
            warnings.warn(f"The env's {MASK} is not used: give it in reset's info too.", stacklevel=1)
        return result


class WithMask(gymnasium.Wrapper):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._read, self._method = MaskReader(env.action_space), _mask_method(env)
        self._join = _Join(env.observation_space, self._read.size)
        self.observation_space = self._join.space

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        if not (isinstance(result, tuple) and len(result) == 2):
            return result  # The adapter says what is wrong with it.
        return self._join(result[0], self._mask(result[1])), result[1]

    def step(self, action: Any) -> Any:
        observation, *rest, info = self.env.step(action)
        return self._join(observation, self._mask(info)), *rest, info

    def _mask(self, info: Any) -> np.ndarray:
        return self._read(self._method() if self._method else _mask_in(info))


class WithMasks(VectorWrapper):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._read, self._method = MaskReader(env.single_action_space), _mask_method(env)
        self._join = _Join(env.single_observation_space, self._read.size)
        self.single_observation_space = self._join.space
        self.observation_space = batch_space(self._join.space, self.num_envs)
        self._masks = np.ones((self.num_envs, self._read.size), bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        rows = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs)))
        observation, info = self.env.reset(seed=seed, options=options)
        return self._join(observation, self._renewed(info, rows.tolist())), info

    def step(self, actions: Any) -> Any:
        observation, *rest, info = self.env.step(actions)
        masks = self._renewed(info, range(self.num_envs))
        if isinstance(info, list):  # With same-step autoreset, last observations need their masks too.
            info = [own | {"final_obs": self._last(info, row)} for row, own in enumerate(info)]
        elif "final_obs" in info:
            info = {**info, "final_obs": [self._last(info, row) for row in range(self.num_envs)]}
        return self._join(observation, masks), *rest, info

    def _renewed(self, info: Any, rows: Any) -> np.ndarray:
        given = self._method() if self._method else None
        for row in rows:
            self._masks[row] = self._read(_mask_in(_of_row(info, row)) if given is None else given[row])
        return self._masks.copy()

    def _last(self, info: Any, row: int) -> Any:
        own = _of_row(info, row)
        if own.get("final_obs") is None:
            return None
        return self._join(own["final_obs"], self._read(_mask_in(own.get("final_info"))))


class _Join:
    def __init__(self, own: spaces.Space, flags: int) -> None:
        self._name = None if isinstance(own, spaces.Dict) else "pixels" if is_rgb(own) else "observation"
        self.space = spaces.Dict(self(own, spaces.MultiBinary(flags)))

    def __call__(self, observation: Any, mask: Any) -> dict[str, Any]:
        return {**(observation if self._name is None else {self._name: observation}), MASK: mask}


def _mask_method(env: Any) -> Any:
    """What gives the env's `action_masks`, be that a method or an attribute; or None."""
    if not isinstance(env, VectorEnv):
        if not env.has_wrapper_attr(_METHOD):
            return None
        method = env.get_wrapper_attr(_METHOD)
        return method if callable(method) else lambda: env.get_wrapper_attr(_METHOD)
    for layer in layers(env):
        if callable(method := getattr(layer, _METHOD, None)):
            return method
    base = layers(env)[-1]
    has_singles = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    return (
        (lambda: base.call(_METHOD)) if has_singles and all(base.call("has_wrapper_attr", _METHOD)) else None
    )


def _mask_in(info: Any) -> Any:
    return info.get(MASK, info.get(_METHOD)) if info else None


def _holds_mask(info: Any) -> bool:
    return any(
        isinstance(own, Mapping) and _mask_in(own) is not None
        for own in (info if isinstance(info, list) else [info])
    )


def _of_row(info: Any, row: int) -> dict[str, Any]:
    """What a vector env's info says of one row's mask and last step. `_key` marks the rows that gave `key`."""
    if isinstance(info, list):
        return info[row]
    return _entries_of_row(
        info, row, [key for key in (MASK, _METHOD, "final_obs", "final_info") if key in info]
    )


def _entries_of_row(info: Mapping[str, Any], row: int, keys: Any) -> dict[str, Any]:
    given = {key: info[key] for key in keys if f"_{key}" not in info or info[f"_{key}"][row]}
    return {
        key: _entries_of_row(value, row, [name for name in value if not str(name).startswith("_")])
        if isinstance(value, Mapping)
        else value[row]
        for key, value in given.items()
    }
