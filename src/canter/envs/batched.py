"""Several envs stepped as one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from canter.core import arrays
from canter.core.errors import EnvOutputError, UsageError
from canter.core.record import Record
from canter.core.specs.base import Device
from canter.envs.base import EnvBase, refuse_shared_simulators

MakeEnv: TypeAlias = Callable[..., EnvBase]


class EnvCreator:
    """Makes an env each time it is called: `create_env_fn(**create_env_kwargs)`."""

    def __init__(
        self, create_env_fn: MakeEnv, create_env_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        if not callable(create_env_fn):
            raise TypeError(
                f"Pass a function that makes an env, such as lambda: GymEnv(...), not {create_env_fn!r}."
            )
        self.create_env_fn = create_env_fn
        self.create_env_kwargs = {**(create_env_kwargs or {}), **kwargs}

    def __call__(self, **kwargs: Any) -> EnvBase:
        env = self.create_env_fn(**self.create_env_kwargs | kwargs)
        if not isinstance(env, EnvBase):
            raise TypeError(
                f"The env maker returned a {type(env).__name__}, which is no canter env. "
                "Wrap a Gymnasium env in GymWrapper."
            )
        return env


def env_creators(
    count: int,
    create_env_fn: MakeEnv | Sequence[MakeEnv],
    create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
) -> list[EnvCreator]:
    """One creator for each of `count` envs, from one maker and one set of arguments or a list of either."""
    if count < 1:
        raise UsageError(f"A batch needs at least one env: got {count}.")
    makers = create_env_fn if isinstance(create_env_fn, Sequence) else [create_env_fn] * count
    arguments = (
        create_env_kwargs if isinstance(create_env_kwargs, Sequence) else [create_env_kwargs or {}] * count
    )
    if len(makers) != count or len(arguments) != count:
        raise UsageError(
            f"For {count} envs there are {len(makers)} makers and {len(arguments)} sets of arguments."
        )
    return [EnvCreator(make, kwargs) for make, kwargs in zip(makers, arguments, strict=True)]


class SerialEnv(EnvBase):
    """Several envs in this process, stepped in turn as one batch.

    Args:
        num_workers: the number of envs, which becomes the first batch dimension.
        create_env_fn: a function that makes one env, or a list with one for each. Their specs must stack.
        create_env_kwargs: the function's keyword arguments, or a list with one set for each env.
        device: where steps are handed out; by default the first env's device.
    """

    def __init__(
        self,
        num_workers: int,
        create_env_fn: MakeEnv | Sequence[MakeEnv],
        *,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        device: Device = None,
    ) -> None:
        self.num_workers = num_workers
        self._envs = _made(env_creators(num_workers, create_env_fn, create_env_kwargs))
        first = self._envs[0]
        super().__init__(device=device or first.device, batch_size=(num_workers, *first.batch_size))
        self._array_device, self._mask_keys = first._array_device, first._mask_keys
        self._stack_specs([env._specs for env in self._envs])
        size = first._batch_rows
        self._rows = [slice(start, start + size) for start in range(0, self._batch_rows, size)]
        self._latest: list[Record] = [{} for _ in self._envs]
        # Some kinds of env can step together without building a record for each.
        join = getattr(type(first), "_join", None)
        self._joined: EnvBase | None = join and join(self._envs)

    def _reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        if self._joined:
            return self._joined._reset_rows(mask, given, **options)
        for index, (env, rows) in enumerate(zip(self._envs, self._rows, strict=True)):
            if arrays.any_true(mask[rows]):
                own = {key: array[rows] for key, array in given.items()}
                fresh = self._latest[index] = env._reset_rows(mask[rows], own, **options)
        return self._gather([fresh | latest for latest in self._latest], fresh)

    def _step_rows(self, record: Record) -> Record:
        if self._joined:
            return self._joined._step_rows(record)
        self._latest = [
            env._step_rows({key: array[rows] for key, array in record.items()})
            for env, rows in zip(self._envs, self._rows, strict=True)
        ]
        return self._gather(self._latest, self._latest[0])

    def _gather(self, records: list[Record], example: Record) -> Record:
        gathered = {}
        for key in example:
            try:
                gathered[key] = arrays.concatenate([record[key] for record in records])
            except (KeyError, ValueError, RuntimeError) as error:
                shapes = [list(record[key].shape[1:]) if key in record else None for record in records]
                raise EnvOutputError(
                    f"The envs of a batch disagree on {key!r}: its shapes are {shapes}."
                ) from error
        return gathered

    def _seed_simulator(self, seed: int, static_seed: bool) -> int:
        for env in self._envs:
            seed = env.set_seed(seed, static_seed)
        return seed

    def _save_state(self) -> dict[str, Any]:
        return {"envs": [env.state_dict() for env in self._stepped_envs()]}

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        envs = self._stepped_envs()
        if len(state["envs"]) != len(envs):
            raise UsageError(f"The state is that of another batch than these {self.num_workers} envs.")
        return False not in [
            env.load_state_dict(saved) for env, saved in zip(envs, state["envs"], strict=True)
        ]

    def _stepped_envs(self) -> list[EnvBase]:
        return [self._joined] if self._joined else self._envs

    def _visit(self, method: str, *arguments: Any) -> list[Any]:
        return [result for env in self._stepped_envs() for result in env._visit(method, *arguments)]

    def _simulators(self) -> list[Any]:
        return [simulator for env in self._envs for simulator in env._simulators()]

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _made(creators: Sequence[EnvCreator]) -> list[EnvBase]:
    """All the envs, each with a simulator of its own, or else none that is left open."""
    envs: list[EnvBase] = []
    try:
        for create in creators:
            env = create()
            refuse_shared_simulators([each for one in (*envs[:1], env) for each in one._simulators()])
            envs.append(env)
        refuse_shared_simulators([each for env in envs for each in env._simulators()])
    except Exception:
        for env in envs:
            env.close()
        raise
    return envs
