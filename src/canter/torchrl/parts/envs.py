"""Single envs and transformed ones, with TorchRL's habits."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import gymnasium
import torch
from tensordict.nn.probabilistic import interaction_type as exploration_type

from canter import envs
from canter.core.errors import UsageError
from canter.core.policy import RandomPolicy
from canter.envs.transforms import env as transformed
from canter.torchrl.parts.env_base import EnvBase, check_env_specs
from canter.torchrl.parts.transforms import BatchSizeTransform

__all__ = [
    "DMControlEnv",
    "EnvBase",
    "GymEnv",
    "GymWrapper",
    "PettingZooWrapper",
    "RandomPolicy",
    "TransformedEnv",
    "check_env_specs",
    "exploration_type",
    "gym_backend",
    "set_gym_backend",
]


class _GymIds:
    def __get__(self, env: object, owner: type | None = None) -> list[str]:
        return sorted(gymnasium.registry)


class GymWrapper(EnvBase, envs.GymWrapper):
    _no_effect: ClassVar[Any] = (*EnvBase._no_effect, "convert_actions_to_numpy")
    available_envs = _GymIds()

    @property
    def from_pixels(self) -> bool:
        return "pixels" in self.observation_spec


class GymEnv(GymWrapper, envs.GymEnv):
    """With `policy`, it gives a `TransformedEnv` with `is_init`, which carries that policy's recurrent state."""

    _fixed: ClassVar[Any] = {**GymWrapper._fixed, "backend": "gymnasium", "policy": None}

    def __new__(cls, *args: Any, policy: Any = None, **kwargs: Any) -> Any:
        if policy is None:
            return super().__new__(cls)
        return TransformedEnv(cls(*args, **kwargs), envs.InitTracker())._with_policy_state(policy)


class DMControlEnv(EnvBase, envs.DMControlEnv):
    pass


class PettingZooWrapper(EnvBase, envs.PettingZooWrapper):
    pass


class _Stage(EnvBase, transformed._Stage):
    def __init__(self, inner: envs.EnvBase, transform: envs.Transform) -> None:
        # Ours have no dropout, and canter's VecNorm would stand still.
        if transform._owner is None and not isinstance(transform, envs.ArrayTransform):
            transform.eval()
        if (size := _batch_size_of(transform)) is not None and not getattr(inner, "batch_locked", True):
            inner = inner._resized(size)  # type: ignore[attr-defined]
        super().__init__(inner, transform)


def _batch_size_of(transform: object) -> torch.Size | None:
    return transform.batch_size if isinstance(transform, BatchSizeTransform) else None


class TransformedEnv(EnvBase, envs.TransformedEnv):
    """A transform is in evaluation mode from when it is added until `train` is called."""

    _no_effect: ClassVar[Any] = (*EnvBase._no_effect, "cache_specs")
    _stage_kind = _Stage

    def __init__(self, *args: Any, env: Any = None, device: Any = None, **kwargs: Any) -> None:
        super().__init__(*([] if env is None else [env]), *args, **kwargs)
        self.to(device)

    @property
    def batch_locked(self) -> bool:  # type: ignore[override]
        return getattr(self.base_env, "batch_locked", True) or self.batch_size != self.base_env.batch_size

    @property
    def is_closed(self) -> bool:  # type: ignore[override]
        return getattr(self.base_env, "is_closed", False)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.base_env.close()

    def apply(self, function: Callable[[Any], object]) -> Self:
        if isinstance(self.base_env, EnvBase):
            self.base_env.apply(function)
        self.transform.apply(function)
        return super().apply(function)

    def train(self, mode: bool = True) -> Self:
        self.transform.train(mode)
        if isinstance(self.base_env, EnvBase):
            self.base_env.train(mode)
        return super().train(mode)

    def _resized(self, batch_size: torch.Size) -> EnvBase:
        top, resized = vars(self).get("_last_resized", (None, None))
        if top is not self._top or resized.batch_size != batch_size:
            base = self.base_env._resized(batch_size)  # type: ignore[attr-defined]
            resized = TransformedEnv(base, _on_same_weights(self.transform), auto_unwrap=False)
            self._last_resized = self._top, resized
        return resized


def _on_same_weights(transform: envs.Transform) -> envs.Transform:
    """A copy that belongs to no env."""
    if isinstance(transform, envs.Compose):
        return envs.Compose(*map(_on_same_weights, transform))
    return copy.copy(transform)


EnvBase._transformed_kind = TransformedEnv


def gym_backend() -> Any:
    return gymnasium


class set_gym_backend(contextlib.ContextDecorator):
    """Gymnasium makes every env. Scripts that name the old Gym get its successor, and are told so."""

    def __init__(self, backend: Any) -> None:
        backend = backend() if callable(backend) else backend
        if (name := getattr(backend, "__name__", backend)) == "gym":
            warnings.warn("canter makes these envs with Gymnasium, and not with the old Gym.", stacklevel=2)
        elif name != "gymnasium":
            raise UsageError(f'There is no Gym backend {name!r}. Name "gymnasium".')

    def set(self) -> None:
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return None
