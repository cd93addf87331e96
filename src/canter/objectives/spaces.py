"""What the losses need to know from action specs."""

from typing import Any

import torch
from torch import Tensor

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.core.specs import Categorical, Composite, OneHot


def action_leaf(spec: Any, key: Key) -> tuple[Any, int]:
    """The spec of the action itself, and how many of its dimensions are known to be batch dimensions."""
    if not isinstance(spec, Composite):
        return spec, 0
    leaves = spec.leaves()
    if key not in leaves and len(leaves) != 1:
        raise UsageError(f"The action spec has no entry {key!r}. Pass the action's own spec as action_spec.")
    key = key if key in leaves else next(iter(leaves))
    return leaves[key], (spec if isinstance(key, str) else spec[key[:-1]]).ndim


def encoding_of(space: Any) -> str | None:
    """Whether actions are "one_hot" or "categorical", from such a name or from a spec; None if not told."""
    space = action_leaf(space, "action")[0]
    if space is None:
        return None
    if isinstance(space, OneHot) or space in ("one_hot", "one-hot"):
        return "one_hot"
    if isinstance(space, Categorical) or space == "categorical":
        return "categorical"
    raise UsageError(f'action_space must be "one_hot", "categorical" or such a spec, not {space!r}.')


def bounds_of(spec: Any) -> tuple[Tensor, Tensor] | None:
    space = getattr(action_leaf(spec, "action")[0], "space", None)
    return (space.low, space.high) if space is not None and hasattr(space, "low") else None


def as_bound(bound: Any) -> Tensor:
    """A limit of actions, without the first dimensions along which it repeats, as for a batch of envs."""
    bound = torch.as_tensor(bound)
    while bound.ndim and (bound == bound[0]).all():
        bound = bound[0]
    return bound.clone() if bound.is_floating_point() else bound.to(torch.get_default_dtype())
