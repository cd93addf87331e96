"""From the ENV of a command to the envs that a run trains on and is evaluated in."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from canter.core.errors import UsageError
from canter.envs import EnvBase, ParallelEnv, SerialEnv, make_atari, make_dm_control
from canter.envs.adapters.gym_env import make_gymnasium
from canter.envs.twins import TWINS
from canter.sources.base import PYTHON_CALLABLE, Needs, Source, summary
from canter.sources.envs.adoption import adopt
from canter.sources.envs.evaluation import episode_returns
from canter.sources.machine import needs_of_envs
from canter.sources.user_code import import_callable, is_import_path, users_code, wrong_family
from canter.training.experience.envs import Envs
from canter.training.spaces.interface import Interface

_ENVS_PER_EMULATOR = 30


class EnvSource(Source):
    """Makes batches of one kind of env from `maker(**env_args)`.

    A maker that has a `num_envs` parameter is asked for a whole batch. Any other is called for each env.
    """

    offline = False  # Whether its experience is a dataset.

    def __init__(
        self, name: str, maker: Callable[..., Any], env_args: Mapping[str, Any], use_mask: bool
    ) -> None:
        self.name, self.env_args, self._maker = name, dict(env_args), maker
        self._make = functools.partial(_make_one, name, maker, dict(env_args), use_mask)
        self._sizes_itself = _takes(maker, "num_envs") and "num_envs" not in env_args
        self._one: dict[str, Any] = {"num_envs": 1} if self._sizes_itself else {}
        env, self.interface = self._make(**self._one)
        self.rows_per_env = env._batch_rows
        self.has_time_limit = bool(getattr(getattr(env, "spec", None), "max_episode_steps", None))
        env.close()

    @property
    def preset_name(self) -> str:
        return self.name.removeprefix("gym:")

    def defaults(self, kind: Any) -> dict[str, Any]:
        return kind.defaults_for(self.interface)

    def wants_gpu(self, settings: Any) -> bool:
        return self.interface.has_images or bool(settings.network)

    def needs(self, settings: Any) -> Needs:
        interface = self.interface
        widths = [interface.features.vector_size, *settings.hidden, interface.actions.size]
        threads, memory = needs_of_envs(settings, widths, interface.has_images, self._objects(settings))
        return Needs(threads, [settings._memory_needed(interface), *memory])

    def evaluate(self, policy: Any, episodes: int, seed: int) -> dict[str, Any]:
        return summary(episode_returns(policy, self, episodes, seed))

    def real_env(self) -> "EnvSource":
        """The source of the envs that `make_batch` gives."""
        return self

    def with_exact_rewards(self) -> "EnvSource":
        """The same envs, but a Gymnasium env's rewards are not rounded to float32."""
        exact = copy.copy(self)
        exact._make = functools.partial(self._make, exact_rewards=True)
        return exact

    def make_raw(self, **env_args: Any) -> Any:
        """One env just as the maker gives it."""
        return self._maker(**self.env_args | env_args, **self._one)

    def _objects(self, settings: Any) -> int:
        """How many Python envs the training envs weigh as much as, at the very least."""
        return 0 if self.offline or self._sizes_itself else settings.num_envs // self.rows_per_env

    def make_experience(self, settings: Any) -> Any:
        return Envs(self.make_training_batch(settings), self.interface, settings)

    def make_training_batch(self, settings: Any) -> EnvBase:
        return self.make_batch(settings.num_envs, settings.workers)

    def make_batch(self, rows: int, workers: int = 0) -> EnvBase:
        """At least `rows` of the real env."""
        make, count = self._make, math.ceil(rows / self.rows_per_env)
        if self._sizes_itself:
            count = max(workers, 1)
            make = functools.partial(make, num_envs=math.ceil(rows / count))
        make_env = functools.partial(_first, make)
        if workers:
            return ParallelEnv(count, make_env, num_processes=min(workers, count))
        return make_env() if self._sizes_itself else SerialEnv(count, make_env)


class _TwinSource(EnvSource):
    """Trains on canter's own batched twin of the env, unless workers are asked for."""

    def note(self, settings: Any) -> str | None:
        if settings.workers:
            return None
        return f"{self.name} is served by canter's batched twin; gym:{self.name} trains on Gymnasium's own."

    def _objects(self, settings: Any) -> int:
        return settings.num_envs if settings.workers else 0

    def make_training_batch(self, settings: Any) -> EnvBase:
        return (
            super().make_training_batch(settings)
            if settings.workers
            else TWINS[self.name]().batched(settings.num_envs)
        )


class _AtariSource(EnvSource):
    """ALE's own vector env, which preprocesses frames and runs its own threads."""

    def __init__(self, name: str, env_args: Mapping[str, Any]) -> None:
        self.name, self.env_args, self.has_time_limit = name, dict(env_args), True
        self._make_atari: Callable[..., Any] = functools.partial(make_atari, self.preset_name, **env_args)
        with users_code(f"Making {name}"), self.make_batch(1) as env:
            self.interface = Interface(env.single_observation_space, env.single_action_space, atari=True)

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
    env: str | Callable[..., Any], env_args: Mapping[str, Any], use_mask: bool = True
) -> EnvSource:
    if not isinstance(env, str):
        if not callable(env):
            raise UsageError(
                f"Give an env's name or a function that makes one, such as lambda: env, not {env!r}."
            )
        return EnvSource(PYTHON_CALLABLE, env, env_args, use_mask)
    if env == PYTHON_CALLABLE:
        raise UsageError("This run was given its env as a Python callable. Pass that again, as env=.")
    prefix, _, rest = env.partition(":")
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
        return EnvSource(env, functools.partial(make_dm_control, domain, task), env_args, use_mask)
    if prefix != "gym" and is_import_path(env) and env not in gymnasium.registry:
        return EnvSource(env, import_callable(env), env_args, use_mask)
    env_id = env.removeprefix("gym:")
    if env_id.startswith("ALE/") and env_args.get("obs_type") != "ram":
        return _AtariSource(env, env_args)
    kind = _TwinSource if env in TWINS and not env_args else EnvSource
    return kind(env, functools.partial(make_gymnasium, env_id), env_args, use_mask)


def _make_one(
    name: str,
    maker: Callable[..., Any],
    env_args: dict[str, Any],
    use_mask: bool,
    exact_rewards: bool = False,
    **size: int,
) -> tuple[EnvBase, Interface]:
    with users_code(f"Making {name}" + " with these --env-args" * bool(env_args)):
        return adopt(maker(**env_args, **size), use_mask, exact_rewards)


def _first(make: Callable[[], tuple[EnvBase, Interface]]) -> EnvBase:
    return make()[0]


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
