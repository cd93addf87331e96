"""Transforms that differ from canter's, or that only TorchRL's programs use."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase

from canter import envs
from canter.core.errors import UsageError
from canter.core.specs.base import as_shape
from canter.torchrl.parts.keywords import Keywords
from canter.torchrl.parts.specs import Composite

__all__ = [
    "BatchSizeTransform",
    "RandomCropTensorDict",
    "UnsqueezeTransform",
    "VecNorm",
    "_apply_to_composite",
]


class VecNorm(Keywords, envs.VecNorm):
    """Only `freeze` stops its statistics, and `eval` does not. `eps` is the least variance too."""

    _no_effect: ClassVar[Any] = ("lock",)
    _fixed: ClassVar[Any] = {"new_api": False, "shared_td": None, "shapes": None}

    def __init__(self, *args: Any, eps: float = 1e-4, **kwargs: Any) -> None:
        super().__init__(*args, eps=max(eps, eps**0.5), **kwargs)

    def _is_updating(self) -> bool:
        return not self.frozen

    @property
    def loc(self) -> Any:
        return TensorDict(super().loc).float()

    @property
    def scale(self) -> Any:
        return TensorDict(super().scale).float()


class UnsqueezeTransform(Keywords, envs.UnsqueezeTransform):
    _no_effect: ClassVar[Any] = ("allow_positive_dim",)  # A positive dim is refused with or without it.


class BatchSizeTransform(Keywords, envs.BatchSizeTransform):
    """With `batch_size`, an env without `batch_locked` runs as a batch of that size."""

    _fixed: ClassVar[Any] = {"reset_func": None, "env_kwarg": False}

    def __init__(self, *, batch_size: Any = None, reshape_fn: Any = None, **others: Any) -> None:
        if (batch_size is None) == (reshape_fn is None):
            raise UsageError("Give BatchSizeTransform either batch_size or reshape_fn.")
        super().__init__(reshape_fn=reshape_fn or self._as_it_is, **others)
        self.batch_size = None if batch_size is None else as_shape(batch_size)

    def _as_it_is(self, tensordict: TensorDictBase) -> TensorDictBase:
        if tensordict.batch_size != self.batch_size:
            raise UsageError(
                "BatchSizeTransform(batch_size=...) must be the first transform of an env of canter.torchrl "
                "with batch_locked = False. Elsewhere, give it a reshape_fn."
            )
        return tensordict


class RandomCropTensorDict(Keywords, envs.Transform):
    """Takes `sub_seq_len` consecutive steps, from a random start, of each stored trajectory."""

    _fixed: ClassVar[Any] = {"mask_key": None}

    def __init__(self, sub_seq_len: int, sample_dim: int = -1, **others: Any) -> None:
        super().__init__(**others)
        self.sub_seq_len, self.sample_dim = sub_seq_len, sample_dim

    def _attach(self, parent: envs.EnvBase) -> None:
        raise UsageError("RandomCropTensorDict works on stored trajectories. Give it to a replay buffer.")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        shape, dim = list(tensordict.shape), self.sample_dim % max(tensordict.ndim, 1)
        if not shape or shape[dim] < self.sub_seq_len:
            raise UsageError(
                f"Data of batch size {shape} has no {self.sub_seq_len} steps in dimension {dim}."
            )
        starts = torch.randint(shape.pop(dim) - self.sub_seq_len + 1, (*shape, 1), device=tensordict.device)
        steps = starts + torch.arange(self.sub_seq_len, device=tensordict.device)
        return tensordict.gather(dim, steps.movedim(-1, dim))


def _apply_to_composite(describe: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Makes a transform's method on the spec of one of its `in_keys` into one on the specs of all."""

    @functools.wraps(describe)
    def describe_all(transform: envs.Transform, specs: Composite) -> Composite:
        for source, target in zip(transform.in_keys, transform.out_keys, strict=True):
            if source in specs:
                specs[target] = describe(transform, specs[source].clone())
        return specs

    return describe_all
