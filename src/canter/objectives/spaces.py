"""What the losses need to know from action specs."""

from typing import Any

import torch
from torch import Tensor

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.modules.entries import without_repeats
from canter.modules.qvalue import action_encoding


def action_leaf(spec: Any, key: Key) -> tuple[Any, int]:
    """The spec of the action itself, and how many of its dimensions are known to be batch dimensions."""
    if not hasattr(spec, "keys"):  # Not by its class, since TorchRL's actors bring TorchRL's specs.
        return spec, 0
    leaves = {name: leaf for name, leaf in spec.items(True, True) if leaf is not None}
    if not leaves:
        return None, 0
    if key not in leaves and len(leaves) != 1:
        raise UsageError(f"The action spec has no entry {key!r}. Pass the action's own spec as action_spec.")
    key = key if key in leaves else next(iter(leaves))
    return leaves[key], (spec if isinstance(key, str) else spec[key[:-1]]).ndim


def encoding_of(space: Any) -> str | None:
    """Whether actions are "one_hot" or "categorical", from such a name or from a spec; None if not told."""
    space = action_leaf(space, "action")[0]
    return None if space is None else action_encoding(space, "action")


def bounds_of(spec: Any) -> tuple[Tensor, Tensor] | None:
    space = getattr(action_leaf(spec, "action")[0], "space", None)
    return (space.low, space.high) if space is not None and hasattr(space, "low") else None


def as_bound(bound: Any) -> Tensor:
    """A limit of actions, without the first dimensions along which it repeats, as for a batch of envs."""
    bound = without_repeats(torch.as_tensor(bound))
    return bound if bound.is_floating_point() else bound.to(torch.get_default_dtype())
