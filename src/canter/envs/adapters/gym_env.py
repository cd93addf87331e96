"""Gymnasium's envs as canter envs."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from canter.core.errors import MissingExtraError, UsageError, import_extra, suggest
from canter.core.record import FLAGS, Record
from canter.core.specs.base import Device
from canter.envs.adapters.gym_list import GymList
from canter.envs.adapters.spaces import SpaceCodec, is_rgb
from canter.envs.base import EnvBase

_EXTRA_OF_PACKAGE = {"box2d": "box2d", "mujoco": "mujoco", "ale_py": "atari"}


class GymWrapper(EnvBase):
    """A Gymnasium env. Attributes that the wrapper lacks are looked up on the env.

    Args:
        categorical_action_encoding: give discrete actions and observations as indices, not one-hot.
        from_pixels: observe the rendered image under `pixels`; with `pixels_only=False`, the state too.
        frame_skip: repeat each action this often, and sum the rewards.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        device: Device = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"Expected a Gymnasium env, not {env!r}. To make one by its id, use GymEnv.")
        super().__init__(device=device)
        self.array_device = None
        if frame_skip != 1:
            env = _FrameSkip(env, frame_skip)
        if from_pixels and not is_rgb(env.observation_space):
            env = _with_pixels(env, pixels_only)
        self._env = env
        self._observations = SpaceCodec(env.observation_space, "observation", categorical_action_encoding)
        self._actions = SpaceCodec(env.action_space, "action", categorical_action_encoding)
        self._refuse_shared_keys()
        self.observation_spec, self.action_spec = self._observations.spec, self._actions.spec
        self._simulator = GymList([env], self._observations, self._actions)

    @classmethod
    def join(cls, envs: Sequence[Any]) -> EnvBase | None:
        """One env that steps all of `envs`, if they are plain wrappers of the same spaces."""
        first = envs[0]
        for env in envs:
            if type(env) not in (GymWrapper, GymEnv) or not isinstance(env._simulator, GymList):
                return None
            if (env.observation_space, env.action_space) != (first.observation_space, first.action_space):
                return None
        joined = copy.copy(first)
        joined._simulator = GymList([env._env for env in envs], first._observations, first._actions)
        return joined

    def reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return self._simulator.reset(mask, **options)

    def step_rows(self, record: Record) -> Record:
        return self._simulator.step(record)

    def _set_seed(self, seed: int) -> None:
        self._simulator.seed(seed)

    def _save_state(self) -> dict[str, Any]:
        return self._simulator.save()

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        return self._simulator.load(state)

    def check_casts(self) -> None:
        """Raise if the latest observations lost more than precision in the cast to their space's dtype."""
        for observation in self._simulator.raw_observations():
            self._observations.check_casts(observation)

    def close(self) -> None:
        self._env.close()

    def _refuse_shared_keys(self) -> None:
        taken = [*FLAGS, "reward", "next"]
        for key in (*self._observations.spec, *self._actions.spec):
            if key in taken:
                raise UsageError(
                    f"A step already has the key {key!r}: rename that entry of the env's Dict space."
                )
            taken.append(key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_env" not in vars(self):
            raise AttributeError(name)
        return self._env.get_wrapper_attr(name)


class GymEnv(GymWrapper):
    """The Gymnasium env with the id `env_name`. Further keywords go to `gymnasium.make`."""

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        device: Device = None,
        **make_kwargs: Any,
    ) -> None:
        if from_pixels:
            make_kwargs.setdefault("render_mode", "rgb_array")
        super().__init__(
            make_gymnasium(env_name, **make_kwargs),
            categorical_action_encoding,
            from_pixels=from_pixels,
            pixels_only=pixels_only,
            frame_skip=frame_skip,
            device=device,
        )
        self.env_name = env_name


def make_gymnasium(env_id: str, **kwargs: Any) -> gymnasium.Env:
    """`gymnasium.make`, with errors that name the nearest ids or the extra to install."""
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        import_extra("ale_py", "atari")  # Registers the ids.
    try:
        return gymnasium.make(env_id, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        entry_point = str(getattr(gymnasium.registry.get(env_id), "entry_point", ""))
        for package, extra in _EXTRA_OF_PACKAGE.items():
            if package in entry_point:
                raise MissingExtraError(env_id, extra) from error
        raise UsageError(f"{env_id} cannot be made: {error}") from error
    except gymnasium.error.Error as error:
        if env_id in gymnasium.registry:
            raise
        raise UsageError(f"There is no env {env_id!r}.{suggest(env_id, gymnasium.registry)}") from error


class _FrameSkip(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, repeats: int) -> None:
        if repeats < 1:
            raise UsageError(f"frame_skip must be at least 1: got {repeats}.")
        super().__init__(env)
        self._repeats = repeats

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        for _ in range(self._repeats):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


def _with_pixels(env: gymnasium.Env, pixels_only: bool) -> gymnasium.Env:
    if env.render_mode != "rgb_array":
        raise UsageError('from_pixels needs an env that was made with render_mode="rgb_array".')
    try:
        return gymnasium.wrappers.AddRenderObservation(env, pixels_only, "pixels", "observation")
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"The env cannot be rendered: {error}") from error
