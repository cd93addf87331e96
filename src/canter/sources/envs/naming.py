"""Finds the envs that a name or a function stands for."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from canter.core.errors import UsageError
from canter.envs import EnvBase, make_atari, make_dm_control
from canter.envs.adapters.gym_env import is_atari_id, make_gymnasium
from canter.envs.twins import TWINS
from canter.sources.base import PYTHON_CALLABLE
from canter.sources.envs import ids
from canter.sources.envs.source import EnvSource
from canter.sources.reader import JOINT, Reader
from canter.sources.trust import vet_gymnasium_ids
from canter.sources.user_code import import_callable, import_module, is_import_path, users_code, wrong_family
from canter.sources.wrappers import Wrapper
from canter.training.spaces.interface import Interface

_ENVS_PER_EMULATOR = 30
_LONGEST_GAME = 2**31


class _TwinSource(EnvSource):
    """Trains on canter's own batched twin of the env, unless workers are asked for."""

    _is_familiar = True

    def note(self, settings: Any) -> str | None:
        if settings.workers and not settings.ray:
            return None
        return f"{self.name} is served by canter's batched twin; gym:{self.name} trains on Gymnasium's own."

    def _objects(self, settings: Any) -> int:
        return settings.num_envs if settings.workers else 0

    def compiled_batch(self, rows: int) -> EnvBase:
        return TWINS[self.name]().batched(rows)


class _AtariSource(EnvSource):
    """ALE's own vector env, which preprocesses frames and runs its own threads."""

    def __init__(self, name: str, env_args: Mapping[str, Any], reader: Reader) -> None:
        self.name, self.env_args, self.time_limit = name, dict(env_args), _LONGEST_GAME
        is_atari_id(name.rpartition(":")[2])  # This registers the games.
        self._make_atari: Callable[..., Any] = functools.partial(make_atari, self.preset_name, **env_args)
        with users_code(f"Making {name}"), self.make_batch(1) as env:
            spaces = env.single_observation_space, env.single_action_space
            self.interface = reader.read(Interface(*spaces, atari=True))

    @property
    def preset_name(self) -> str:
        return ids.newest(self.name)

    def _objects(self, settings: Any) -> int:
        return settings.num_envs * _ENVS_PER_EMULATOR

    def make_training_batch(self, settings: Any) -> EnvBase:
        threads = {"num_threads": settings.workers} if settings.workers else {}
        return self._make_atari(settings.num_envs, training=True, **threads)

    def make_batch(self, rows: int, workers: int = 0) -> Any:
        return self._make_atari(rows, training=False)

    def with_exact_rewards(self) -> EnvSource:
        return self

    def make_raw(self, **env_args: Any) -> Any:
        return self.make_batch(1)


def env_source(
    env: str | Callable[..., Any],
    env_args: Mapping[str, Any],
    use_mask: bool = True,
    reader: Reader = JOINT,
    wrappers: Sequence[Wrapper] = (),
) -> EnvSource:
    options = env_args, use_mask, reader, wrappers
    if not isinstance(env, str):
        if not callable(env):
            raise UsageError(
                f"Give an env's name or a function that makes one, such as lambda: MyEnv(), not {env!r}."
            )
        return EnvSource(PYTHON_CALLABLE, env, *options)
    if env == PYTHON_CALLABLE:
        raise UsageError("This run was given its env as a Python callable. Pass that again, as env=.")
    prefix, _, rest = env.partition(":")
    vet_gymnasium_ids(env, env_args)
    if prefix == "pettingzoo":
        raise wrong_family(f"{env} has several agents", "mappo")
    if prefix in ("openspiel", "tic_tac_toe", "connect_four"):
        raise wrong_family(f"{env} is a board game", "alphazero")
    if prefix == "dm_control":
        domain, slash, task = rest.partition("/")
        if not slash:
            raise UsageError(
                f"Name a dm_control env as dm_control:DOMAIN/TASK, such as dm_control:cheetah/run: got {env}."
            )
        return EnvSource(env, functools.partial(make_dm_control, domain, task), *options)
    env_id = env.removeprefix("gym:")
    if prefix not in ("gym", "ale_py") and is_import_path(env) and env not in gymnasium.registry:
        try:
            maker = import_callable(env)
        except UsageError:
            if (
                prefix not in sys.modules or ids.newest(env) not in gymnasium.registry
            ):  # Or an id without a version.
                raise
        else:
            return EnvSource(env, maker, *options)
    module, colon, _ = env_id.partition(":")
    if colon and module != "ale_py" and env_id not in gymnasium.registry:
        import_module(module, env)  # Gymnasium would too, but not from the working directory.
    if not wrappers and _is_preprocessed(env_id, env_args, reader):
        return _AtariSource(env, env_args, reader)
    kind = _TwinSource if env in TWINS and not (env_args or wrappers) else EnvSource
    return kind(env, functools.partial(make_gymnasium, env_id), *options)


def _is_preprocessed(env_id: str, env_args: Mapping[str, Any], reader: Reader) -> bool:
    if env_id.startswith("ALE/"):
        return env_args.get("obs_type") != "ram"
    learned_on_raw_screens = reader.earlier is not None and not reader.earlier.get("atari")
    return not learned_on_raw_screens and ids.shows_atari_screens(env_id, env_args)
