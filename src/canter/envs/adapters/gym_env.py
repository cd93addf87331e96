"""Gymnasium's envs as canter envs."""

import copy
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from canter.core import arrays
from canter.core.errors import MissingExtraError, UsageError, import_extra, suggest
from canter.core.record import FLAGS, Record
from canter.core.spaces import SpaceCodec, is_rgb
from canter.core.specs import Unbounded
from canter.core.specs.base import Device
from canter.envs.adapters.gym_list import GymList
from canter.envs.adapters.gym_vector import GymVector
from canter.envs.adapters.stacks import layers, simulator_of
from canter.envs.adapters.vector_kinds import USE_SYNC
from canter.envs.base import EnvBase, refuse_shared_simulators

_EXTRA_OF_PACKAGE = {"box2d": "box2d", "mujoco": "mujoco", "ale_py": "atari"}
# The modules that register well-known families of ids, by how those ids start.
_MODULE_OF_IDS = {
    ("MiniGrid-", "BabyAI-"): "minigrid",
    ("highway-", "merge-", "roundabout-", "parking-", "intersection-", "racetrack-"): "highway_env",
    ("Fetch", "HandManipulate", "HandReach", "AdroitHand", "PointMaze", "AntMaze"): "gymnasium_robotics",
    ("Panda",): "panda_gym",
}
_JOINED_METHODS = ("_reset_rows", "_step_rows", "_save_state", "_load_state")


class GymWrapper(EnvBase):
    """A Gymnasium env or vector env. Attributes that the wrapper lacks are looked up on the env.

    Args:
        env: a single env, or a vector env in any autoreset mode, whose `num_envs` becomes the batch size.
        categorical_action_encoding: give discrete actions and observations as indices, not one-hot.
        from_pixels: observe the rendered image under `pixels`.
        pixels_only: with `from_pixels`, leave out the env's own observation.
        frame_skip: repeat each action this often, and sum the rewards.
        device: where steps are handed out. The env itself stays on the CPU.
    """

    _reward_dtype: Any = np.float32

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("_reset", "_step", "_set_seed"):
            if name in vars(cls):
                raise TypeError(
                    f"{cls.__name__}.{name} would never be called: use a Gymnasium wrapper or a Transform."
                )

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        categorical_action_encoding: bool = False,
        *,
        from_pixels: bool = False,
        pixels_only: bool = True,
        frame_skip: int = 1,
        device: Device = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env | VectorEnv):
            raise TypeError(f"Expected a Gymnasium env, not {env!r}. To make one by its id, use GymEnv.")
        batch = (env.num_envs,) if isinstance(env, VectorEnv) else ()
        super().__init__(device=device, batch_size=batch)
        self._array_device = None
        given: Any = env
        # A plain sync vector env is a list of envs, which we step faster ourselves and can restore.
        singles = given.envs if type(env) is SyncVectorEnv else [] if batch else [given]
        singles = [_prepared(single, frame_skip, from_pixels, pixels_only) for single in singles]
        if singles:
            observed, acted = singles[0].observation_space, singles[0].action_space
        else:
            observed, acted = given.single_observation_space, given.single_action_space
            if frame_skip != 1 or (from_pixels and not is_rgb(observed)):
                raise UsageError(
                    f"frame_skip and from_pixels need single envs, which {env} hides. {USE_SYNC}"
                )
        self._observations = SpaceCodec(observed, "observation", categorical_action_encoding)
        self._actions = SpaceCodec(acted, "action", categorical_action_encoding)
        self._refuse_shared_keys()
        self.observation_spec = self._observations.spec.expand(batch)
        self.action_spec = self._actions.spec.expand(batch)
        self.reward_spec = Unbounded((*batch, 1), dtype=arrays.torch_dtype(self._reward_dtype))
        self._outermost = env if batch else singles[0]
        self._simulator: Any = (
            self._list(singles) if singles else GymVector(given, self._observations, self._actions)
        )
        refuse_shared_simulators(self._simulators())

    @property
    def _env(self) -> Any:
        return self._simulator.kind.env if isinstance(self._simulator, GymVector) else self._outermost

    def _list(self, singles: Sequence[gymnasium.Env]) -> GymList:
        return GymList(singles, self._observations, self._actions, self._reward_dtype)

    @classmethod
    def _join(cls, envs: Sequence[Any]) -> EnvBase | None:
        """One env that steps all of `envs`, if they are plain wrappers of single envs with the same spaces."""
        first = envs[0]
        for env in envs:
            if not isinstance(env, GymWrapper) or env.batch_size:
                return None
            if any(getattr(type(env), name) is not getattr(GymWrapper, name) for name in _JOINED_METHODS):
                return None
            if (env.observation_space, env.action_space) != (first.observation_space, first.action_space):
                return None
        joined = copy.copy(first)
        joined._simulator = first._list([env._env for env in envs])
        return joined

    def _reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return self._simulator.reset(mask, **options)

    def _step_rows(self, record: Record) -> Record:
        return self._simulator.step(record)

    def _seed_simulator(self, seed: int, static_seed: bool) -> int:
        return self._simulator.seed(seed, static_seed)

    def _save_state(self) -> dict[str, Any]:
        return self._simulator.save()

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        return self._simulator.load(state)

    def _ended_infos(self) -> list[list[dict[str, float]]]:
        return self._simulator.infos.take()

    def _change(self, change: Any) -> list[Any]:
        return self._simulator.change(change)

    def _redo(self, changes: Sequence[Any], before_loading: bool) -> list[Any]:
        if before_loading and isinstance(self._simulator, GymList):
            self._simulator.missed = changes
            return []
        return super()._redo(changes, before_loading)

    def _undeclared_keys(self) -> list[Any]:
        """The entries of the latest observations that their space lacks."""
        return [
            key
            for value in self._simulator.raw_observations()
            for key in self._observations.undeclared(value)
        ]

    def _simulators(self) -> list[Any]:
        base = layers(self._env)[-1]
        return [simulator_of(env) for env in (base.envs if isinstance(base, SyncVectorEnv) else [base])]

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
        if name.startswith("__") or "_simulator" not in vars(self):
            raise AttributeError(name)
        if not isinstance(self._env, VectorEnv):
            return self._env.get_wrapper_attr(name)
        return getattr(next((layer for layer in layers(self._env) if hasattr(layer, name)), self._env), name)


class GymEnv(GymWrapper):
    """A Gymnasium env, made by its id. Attributes that it lacks are looked up on that env.

    A step of an Atari game is `frame_skip` frames whatever its id says, unless ALE's own `frameskip` is given.

    Args:
        env_name: the id, such as `"CartPole-v1"`.
        categorical_action_encoding: give discrete actions and observations as indices, not one-hot.
        from_pixels: observe the rendered image under `pixels`.
        pixels_only: with `from_pixels`, leave out the env's own observation.
        frame_skip: repeat each action this often, and sum the rewards.
        device: where steps are handed out. The env itself stays on the CPU.
        **make_kwargs: go to `gymnasium.make`.
    """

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
        if "frameskip" not in make_kwargs and frame_skip >= 1 and is_atari_id(env_name):
            make_kwargs["frameskip"], frame_skip = frame_skip, 1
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
    _register_atari(env_id)
    try:
        return gymnasium.make(env_id, **{"disable_env_checker": True, **kwargs})
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        entry_point = str(getattr(gymnasium.registry.get(env_id), "entry_point", ""))
        for package, extra in _EXTRA_OF_PACKAGE.items():
            if package in entry_point:
                raise MissingExtraError(env_id, extra) from error
        raise UsageError(f"{env_id} cannot be made: {error}") from error
    except gymnasium.error.Error as error:
        if env_id.rpartition(":")[2] in gymnasium.registry:
            raise
        raise UsageError(f"There is no env {env_id!r}.{_hint(env_id)}") from error


def _hint(env_id: str) -> str:
    module, _, name = env_id.rpartition(":")
    for starts, registers in _MODULE_OF_IDS.items() if not module else ():
        if name.startswith(starts):
            return f" The package {registers} registers it: install that, and write {registers}:{name}."
    how = "" if module else f" If a module registers it, write MODULE:{name}."
    return suggest(name, gymnasium.registry) + how


def is_atari_id(env_id: str) -> bool:
    _register_atari(env_id)
    return "ale_py" in str(getattr(gymnasium.registry.get(env_id.removeprefix("ale_py:")), "entry_point", ""))


def _register_atari(env_id: str) -> None:
    """Importing ale_py registers its ids, among them old ones without a prefix, such as Pong-v4."""
    if env_id in gymnasium.registry:
        return
    if "ALE/" in env_id or "NoFrameskip" in env_id or importlib.util.find_spec("ale_py"):
        import_extra("ale_py", "atari")


def _prepared(env: gymnasium.Env, frame_skip: int, from_pixels: bool, pixels_only: bool) -> gymnasium.Env:
    if frame_skip != 1:
        env = _FrameSkip(env, frame_skip)
    return _with_pixels(env, pixels_only) if from_pixels and not is_rgb(env.observation_space) else env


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
