"""Transforms that change shapes, and leave values as they are."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from canter.core.errors import UsageError
from canter.core.record import Array
from canter.core.specs import Composite, TensorSpec
from canter.envs.base import EnvBase
from canter.envs.specified import SPEC_KINDS
from canter.envs.transforms.on_arrays import ArrayTransform


class UnsqueezeTransform(ArrayTransform):
    """Gives `in_keys` a dimension of size 1, and takes it from `in_keys_inv` again.

    Args:
        dim: where the new dimension lies, counted from the end.
    """

    def __init__(
        self,
        dim: int,
        *,
        in_keys: Any = None,
        out_keys: Any = None,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if dim >= 0:
            raise UsageError(f"Count dim from the end, so that it suits any batch: got {dim}.")
        self.dim = dim
        self._value_dims = -dim - 1

    def apply_array(self, array: Array) -> Array:
        return array[(..., None, *[slice(None)] * self._value_dims)]

    def invert_array(self, array: Array) -> Array:
        return array.squeeze(self.dim)

    def apply_spec(self, spec: Any) -> TensorSpec:
        return spec.unsqueeze(self.dim)


class BatchSizeTransform(ArrayTransform):
    """Gives a batch of envs, or stored data, another batch shape.

    Args:
        reshape_fn: maps a TensorDict to one of the new shape. In an env it must keep the order of the rows, as
            `reshape`, `flatten`, `unflatten`, `squeeze` and `unsqueeze` do.
    """

    def __init__(self, *, reshape_fn: Callable[[TensorDictBase], TensorDictBase]) -> None:
        super().__init__()
        self.reshape_fn = reshape_fn

    def _fit_to(self, env: EnvBase) -> None:
        # Records hold the batch as one dimension of rows, so only the specs change.
        rows, dims = torch.arange(env._batch_rows), len(env.batch_size)
        moved = self.reshape_fn(TensorDict(row=rows.reshape(env.batch_size), batch_size=env.batch_size))
        if not torch.equal(moved["row"].reshape(-1), rows):
            raise UsageError("In an env, reshape_fn must keep every row, in order. Use reshape or flatten.")
        specs = {kind: _reshaped(spec, dims, moved.batch_size) for kind, spec in env._specs.items()}
        env.batch_size, env._specs = moved.batch_size, dict(specs)
        for kind in SPEC_KINDS:
            setattr(env, f"full_{kind}_spec", specs[kind])

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.reshape_fn(tensordict)


def _reshaped(spec: Any, dims: int, batch_size: torch.Size) -> Any:
    shape = (*batch_size, *spec.shape[dims:])
    if isinstance(spec, Composite):
        return spec._mapped(lambda inner: _reshaped(inner, dims, batch_size), shape, [None] * len(shape))
    return spec._rearranged(lambda tensor: tensor.reshape(shape))
