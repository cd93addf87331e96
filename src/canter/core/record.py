"""The flat step record, and its conversion from and to TensorDict.

Inside loops a step is a plain dict from key to array, and every array starts with one dimension of
rows, one for each env. Arrays are NumPy's on a CPU and torch's on any other device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import torch

if TYPE_CHECKING:
    from tensordict import TensorDict, TensorDictBase

Key: TypeAlias = str | tuple[str, ...]
Array: TypeAlias = Any  # np.ndarray or torch.Tensor, which share the operators that we use
Record: TypeAlias = dict[Key, Array]

FLAGS = ("done", "terminated", "truncated")


class FlatPolicy(Protocol):
    """What the rollout loop calls on every step."""

    def __call__(self, record: Record, /) -> Record:
        """The entries to add to `record`: the action, and whatever else should be kept.

        It must not change the arrays of `record`. It may refill the arrays that it returned before.
        """


def as_key(key: Any) -> Key:
    """The one spelling of a possibly nested key: a string, or a flat tuple of two or more."""
    if isinstance(key, str):
        return key
    if not isinstance(key, tuple) or not key:
        raise TypeError(f"A key is a string or a tuple of strings, not {key!r}.")
    parts = tuple(part for inner in key for part in key_parts(as_key(inner)))
    return parts[0] if len(parts) == 1 else parts


def as_keys(keys: Any) -> list[Key]:
    """A list of keys from one key or a list of them."""
    return [as_key(keys)] if isinstance(keys, str | tuple) else [as_key(key) for key in keys]


def key_parts(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def next_key(key: Key) -> Key:
    """Where a step keeps the value of `key` that followed it."""
    return ("next", *key_parts(key))


def sibling_key(key: Key, name: str) -> Key:
    """The key called `name` in the same group as `key`."""
    return name if isinstance(key, str) else (*key[:-1], name)


def with_own_carried(acted: Record) -> Record:
    """With copies of what a policy carries under "next", which must outlast its following call."""
    return {key: array.copy() if key[0] == "next" else array for key, array in acted.items()}


def to_array(tensor: torch.Tensor) -> Array:
    """A NumPy view of `tensor`; the tensor itself where NumPy cannot hold its device, dtype or gradient."""
    if not tensor.is_cpu or tensor.dtype is torch.bfloat16:
        return tensor
    if tensor.requires_grad:
        return tensor if torch.is_grad_enabled() else tensor.detach().numpy()
    return tensor.numpy()


def to_tensor(array: Array) -> torch.Tensor:
    """A tensor on the memory of `array`; on a copy if it is a flipped view, which torch cannot express."""
    try:
        return torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    except ValueError:
        return torch.from_numpy(array.copy())


def flatten(data: TensorDictBase, batch_dims: int | None = None) -> Record:
    """Views of the tensors of `data`. With `batch_dims`, that many leading dimensions become the rows."""
    record = {
        key: to_array(value)
        for key, value in data.items(include_nested=True, leaves_only=True)
        if isinstance(value, torch.Tensor)
    }
    if batch_dims is None or batch_dims == 1:
        return record
    rows = math.prod(data.shape[:batch_dims])
    return {key: array.reshape((rows, *array.shape[batch_dims:])) for key, array in record.items()}


def unflatten_rows(record: Record, batch_size: Sequence[int]) -> Record:
    """Views of `record` whose dimension of rows is spread over `batch_size`."""
    if len(batch_size) == 1:
        return record
    return {key: array.reshape((*batch_size, *array.shape[1:])) for key, array in record.items()}


def nest(record: Record) -> dict[str, Any]:
    """Tensors on the memory of `record`, in a dict for each group."""
    tree: dict[str, Any] = {}
    for key, array in record.items():
        try:  # Every sample and step comes through here, so the usual case is spared a call.
            tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        except ValueError:
            tensor = to_tensor(array)
        if isinstance(key, str):
            tree[key] = tensor
            continue
        group = tree
        for part in key[:-1]:
            group = group.setdefault(part, {})
        group[key[-1]] = tensor
    return tree


def wrap(
    record: Record,
    batch_size: Sequence[int],
    device: torch.device | None = None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """A TensorDict on the memory of `record`, whose arrays start with `batch_size`."""
    from tensordict import TensorDict

    return TensorDict(nest(record), batch_size=batch_size, device=device, names=names)


def widen_groups(data: TensorDict, groups: Sequence[tuple[Key, Sequence[int]]]) -> None:
    """Give nested groups, at the root and under `next`, the batch dimensions that they add to those of `data`."""
    for key, added in groups:
        for stored in (key, next_key(key)):
            if (group := data.get(stored, None)) is not None:
                group.batch_size = (*data.batch_size, *added)
