"""Batches of envs, with TorchRL's habits."""

import contextlib
import multiprocessing
import sys
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from canter import envs
from canter.core.errors import UsageError
from canter.core.record import Record
from canter.torchrl.parts.envs import EnvBase
from canter.torchrl.parts.shared_moments import SharedMoments

__all__ = ["EnvCreator", "ParallelEnv", "SerialEnv"]

_HOW_DATA_CROSSES = (
    "pin_memory share_individual_td shared_memory memmap policy_proof num_threads num_sub_threads non_blocking "
    "use_buffers metadata_from_workers consolidate daemon shutdown_timeout"
).split()


class EnvCreator(envs.EnvCreator):
    """All the envs that it makes, in any process, share the statistics of their `VecNorm`s."""

    def __init__(
        self, create_env_fn: Any, create_env_kwargs: Any = None, share_memory: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(create_env_fn, create_env_kwargs, **kwargs)
        with super().__call__() as example:
            self._shared = [
                {key: SharedMoments.like(moments) for key, moments in norm._moments.items()}
                for norm in _normalizers(example)
            ]

    def __call__(self, **kwargs: Any) -> envs.EnvBase:
        env = super().__call__(**kwargs)
        for norm, shared in zip(_normalizers(env), self._shared, strict=False):
            norm._moments.update(shared)
        return env


def _normalizers(env: envs.EnvBase) -> list[envs.VecNorm]:
    if isinstance(env, envs.SerialEnv):
        return [norm for member in env._envs for norm in _normalizers(member)]
    if not isinstance(env, envs.TransformedEnv):
        return []
    own = [module for module in env.transform.modules() if isinstance(module, envs.VecNorm)]
    return [*_normalizers(env.base_env), *own]


class SerialEnv(EnvBase, envs.SerialEnv):
    _no_effect: ClassVar[Any] = (*_HOW_DATA_CROSSES, "serial_for_single", "mp_start_method")
    _fixed: ClassVar[Any] = {"allow_step_when_done": False}


class ParallelEnv(EnvBase, envs.ParallelEnv):
    """After `close`, a reset or a seed starts new workers."""

    _no_effect: ClassVar[Any] = (*_HOW_DATA_CROSSES, "serial_for_single")
    _fixed = SerialEnv._fixed

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("serial_for_single") and (args[0] if args else kwargs.get("num_workers")) == 1:
            return SerialEnv(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, *args: Any, mp_start_method: str | None = None, **kwargs: Any) -> None:
        if mp_start_method not in (None, "spawn", "fork", "forkserver"):
            raise UsageError(f'mp_start_method is "spawn", "fork" or "forkserver", not {mp_start_method!r}.')
        self._start_method, self.is_closed = mp_start_method, True
        self._arguments = args, kwargs
        self.start()

    def start(self) -> None:
        if self.is_closed:
            args, kwargs = self._arguments
            with starting_workers(self._start_method):
                super().__init__(*args, **kwargs)
            self.is_closed = False

    def _reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        self.start()
        return super()._reset_rows(mask, given, **options)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.start()
        return super().set_seed(seed, static_seed)


@contextlib.contextmanager
def starting_workers(method: str | None = None) -> Iterator[None]:
    """Workers are always spawned. A script that asks for forks has no main guard, so they must not import it.

    They need not: what the script itself defines is sent to them by value.
    """
    if (method or multiprocessing.get_start_method(allow_none=True)) != "fork":
        yield
        return
    main = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {name: main[name] for name in ("__file__", "__spec__") if name in main}
    main.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        main.update(hidden)
