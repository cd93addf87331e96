"""Simulators in the manner of Isaac Lab and ManiSkill: a batch of envs on tensors, which resets rows by itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor
from torch.utils._pytree import tree_map_only

from canter.core.arrays import to_host
from canter.core.errors import EnvOutputError, UsageError
from canter.core.masks import MASK
from canter.core.seeding import derive_seed
from canter.core.spaces import assemble, pick
from canter.envs.adapters.stacks import all_layers, layers

_ATTRIBUTES = "num_envs", "device", "single_observation_space", "single_action_space"
_LAST_OBSERVATIONS = "final_observation", "final_obs"


class Outcome(NamedTuple):
    """In rows that have ended, the `observation` is already the next episode's first."""

    observation: Any
    last: Any  # Holds the true last observation in those rows. None if the simulator does not tell.
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Mapping[str, Any]


def device_of(env: Any) -> torch.device | None:
    """Where a tensor env's tensors lie. None for any other env."""
    base = layers(env)[-1]
    is_batched = all(getattr(base, name, None) is not None for name in _ATTRIBUTES)
    if not (is_batched and isinstance(env, gymnasium.Env | VectorEnv)):
        return None
    try:
        device = torch.device(base.device)
    except (TypeError, RuntimeError):  # Such as a device of JAX's.
        return None
    declared = ({} if base.metadata is VectorEnv.metadata else base.metadata).get("autoreset_mode")
    if declared is not None and isinstance(base, VectorEnv):  # On the CPU it is an ordinary vector env.
        return device if device.type != "cpu" and AutoresetMode(declared) is AutoresetMode.SAME_STEP else None
    return device


class TensorEnv:
    """Reads the conventions of both. It copies nothing, and a simulator may refill its tensors at the next step."""

    def __init__(self, env: Any) -> None:
        stack = layers(env)
        packages = {kind.__module__.partition(".")[0] for kind in type(stack[-1]).__mro__}
        if "mani_skill" in packages and not any(isinstance(layer, VectorEnv) for layer in stack):
            raise UsageError(
                "A bare ManiSkill env does not reset the rows that end. Wrap it in ManiSkillVectorEnv."
            )
        self.env, self.device, self.num_envs = env, device_of(env), int(stack[-1].num_envs)
        self.observation_space, self.action_space = (
            next(getattr(layer, name) for layer in stack if hasattr(layer, name)) for name in _ATTRIBUTES[2:]
        )
        if isinstance(self.observation_space, spaces.Dict) and "policy" in self.observation_space.spaces:
            # Isaac Lab's other groups, such as "critic", hold what a deployed policy will not have.
            self.observation_space = spaces.Dict(
                {name: each for name, each in self.observation_space.items() if name in ("policy", MASK)}
            )

    def reset(self, seed: int | None) -> Any:
        return self.env.reset(seed=None if seed is None else derive_seed(seed, "simulator") % 2**31)[0]

    def step(self, action: Any) -> Outcome:
        observation, *columns, info = self.env.step(action)
        if not all(isinstance(column, Tensor) and column.numel() == self.num_envs for column in columns):
            raise EnvOutputError(
                f"An env with a `device` must give its reward and its flags as tensors of {self.num_envs} numbers."
            )
        reward, terminated, truncated = (column.reshape(-1) for column in columns)
        last = next((info[key] for key in _LAST_OBSERVATIONS if key in info), None)
        return Outcome(
            observation,
            last,
            reward.float(),
            terminated.bool(),
            truncated.bool(),
            info.get("final_info", info),
        )

    def close(self) -> None:
        self.env.close()

    def _simulators(self) -> list[Any]:
        return layers(self.env)[-1:]


class OnHost(VectorEnv):
    """A tensor env as an ordinary vector env, for evaluations and for whatever cannot stay on its device."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, env: Any) -> None:
        self._env, self._tensors = env, (tensors := TensorEnv(env))
        self.num_envs, self.render = tensors.num_envs, env.render  # type: ignore[method-assign]
        self.single_observation_space, self.single_action_space = (
            tensors.observation_space,
            tensors.action_space,
        )
        self.observation_space = batch_space(tensors.observation_space, self.num_envs)
        self.action_space = batch_space(tensors.action_space, self.num_envs)
        limits = [
            getattr(each, name, None)
            for layer in all_layers(env)
            for each in (layer, getattr(layer, "spec", None))
            for name in ("max_episode_length", "max_episode_steps")
        ]
        self.max_episode_steps = next((int(limit) for limit in limits if limit), None)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise UsageError("A tensor env resets its rows by itself, so it needs a time limit of its own.")
        self._seen = self._copied(self._tensors.reset(seed))
        return self._seen, {}

    def step(self, actions: Any) -> Any:
        outcome = self._tensors.step(tree_map_only(np.ndarray, self._uploaded, actions))
        last = self._seen if outcome.last is None else self._copied(outcome.last)
        self._seen = self._copied(outcome.observation)
        reward, terminated, truncated = (to_host(column).copy() for column in outcome[2:5])
        info = tree_map_only(Tensor, to_host, dict(outcome.info))
        if (terminated | truncated).any():
            info = {"final_info": info, "final_obs": list(iterate(self.observation_space, last))}
        return self._seen, reward, terminated, truncated, info

    def close_extras(self, **options: Any) -> None:
        self._tensors.close()

    def _uploaded(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._tensors.device)

    def _copied(self, observation: Any) -> Any:
        return assemble(
            self.single_observation_space, (), lambda path: to_host(pick(observation, path)).copy()
        )
