"""Small formulas that several losses share."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import functional

from canter.core.errors import UsageError
from canter.objectives.shapes import per_row

_DISTANCES = ("l1", "l2", "smooth_l1")
_SUM_THE_ACTION = (
    "The distribution must add up the log-probabilities of an action's elements, as IndependentNormal "
    "and TanhNormal do (see event_dims), and actions must have the shape of its samples."
)


def checked_distance(name: str) -> str:
    if name not in _DISTANCES:
        raise UsageError(f"The loss function must be one of {', '.join(_DISTANCES)}, not {name!r}.")
    return name


def distance(name: str, error: Tensor) -> Tensor:
    """|x|, x² or Huber's loss with a threshold of 1, for each element x of `error`."""
    if name == "smooth_l1":
        return functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
    return error.square() if name == "l2" else error.abs()


def log_prob(distribution: Distribution, action: Any, rows: Sequence[int]) -> Tensor:
    """log π(action), one for each row; for an action of several entries, the sum over those."""
    result = distribution.log_prob(action)
    parts = composite_parts(result, rows) if isinstance(result, TensorDictBase) else [result]
    return total(parts, rows, "The actor's log-probability", _SUM_THE_ACTION)


def entropy(distribution: Distribution, rows: Sequence[int], samples: int) -> Tensor:
    """The entropy of each row: in closed form, or else as the mean of −log π over `samples` draws."""
    try:
        result = distribution.entropy()
    except NotImplementedError:
        draw = distribution.rsample if distribution.has_rsample else distribution.sample
        return -log_prob(distribution, draw((samples,)), (samples, *rows)).mean(0)
    parts = composite_parts(result, rows) if isinstance(result, TensorDictBase) else [result]
    return total(parts, rows, "The actor's entropy", _SUM_THE_ACTION)


def composite_parts(entries: TensorDictBase, rows: Sequence[int]) -> list[Tensor]:
    """The entries of a composite action, each summed over the dimensions that it has beyond `rows`."""
    dims = len(rows)
    return [part.flatten(dims).sum(-1) if part.ndim > dims else part for part in entries.values(True, True)]


def total(parts: list[Tensor], rows: Sequence[int], name: str, remedy: str = "") -> Tensor:
    first, *others = [per_row(part, rows, name, remedy) for part in parts]
    return sum(others, first)


def standardized(
    values: Tensor, floor: float, keep_dims: Sequence[int] = (), mask: Tensor | None = None
) -> Tensor:
    """`values` with mean 0 and deviation 1 where `mask` holds, apart for each position in `keep_dims`."""
    kept = [dim % values.ndim for dim in keep_dims]
    dims = [dim for dim in range(values.ndim) if dim not in kept]
    if all(values.shape[dim] == 1 for dim in dims):  # One value has no deviation.
        return values
    if mask is None:
        return (values - values.mean(dims, keepdim=True)) / values.std(dims, keepdim=True).clamp(min=floor)
    mask = mask.expand_as(values)
    count = mask.sum(dims, keepdim=True)
    centred = values - values.where(mask, 0).sum(dims, keepdim=True) / count.clamp(min=1)
    variance = centred.where(mask, 0).square().sum(dims, keepdim=True) / (count - 1).clamp(min=1)
    return centred / variance.sqrt().clamp(min=floor)
