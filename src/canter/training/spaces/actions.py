"""A network's action as the actions of an env."""

import math
from typing import Any

import numpy as np
import torch

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Array, Key, Record
from canter.core.specs import Bounded, Categorical, MultiCategorical, TensorSpec

_MOST_CHOICES = 2**14
_WIDEST_RANGE = 1e6  # Bounds further apart only stand for "no limit".


class Actions:
    """To a network, any env takes either one index below `size`, or a vector of `size` numbers around ±1.

    The index counts every combination of the env's choices. The vector is stretched to the env's bounds and
    clipped to them. It works on NumPy arrays and on tensors, so it can be exported.
    """

    def __init__(self, specs: dict[Key, TensorSpec]) -> None:
        self._specs = specs
        self._dtypes = {key: arrays.numpy_dtype(spec.dtype) for key, spec in specs.items()}
        ends = np.cumsum([spec.shape.numel() for spec in specs.values()]).tolist()
        self._columns = {
            key: slice(start, end) for key, start, end in zip(specs, [0, *ends], ends, strict=False)
        }
        low, high = (np.concatenate(side) for side in zip(*map(_bounds, specs.values()), strict=True))
        continuous = [spec.dtype.is_floating_point for spec in specs.values()]
        self.discrete = not any(continuous)
        self.kind = "discrete"
        if self.discrete:
            self._count_choices(low, high)
        elif all(continuous):
            bounded = high - low < _WIDEST_RANGE
            self.kind = "continuous" if bounded.all() else "unbounded continuous"
            start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
            self._stretch = [
                part.astype(np.float32) for part in ((end - start) / 2, (end + start) / 2, low, high)
            ]
            self.size = len(low)
        else:
            raise UsageError(
                "The env mixes discrete and continuous actions. Wrap it so that it takes one kind."
            )
        self._is_plain_index = self.discrete and specs == {"action": Categorical(self.size)}

    def _count_choices(self, low: np.ndarray, high: np.ndarray) -> None:
        size = math.prod((high - low + 1).tolist())
        if size > _MOST_CHOICES:
            raise UsageError(
                f"The env's discrete actions have {size:.3g} combinations, and canter train takes at most "
                f"{_MOST_CHOICES:,}. Wrap the env so that it offers fewer, or takes a Box of floats."
            )
        counts = (high - low + 1).astype(np.int64)
        self.size = int(size)
        self._digits = [self.size // counts.cumprod(), counts, low.astype(np.int64)]

    def __call__(self, action: Array) -> Record:
        """The env's actions for a network's, which is `[rows]` or `[rows, size]`."""
        if self._is_plain_index:
            return {"action": action}
        on_host = isinstance(action, np.ndarray)
        parts = self._digits if self.discrete else self._stretch
        parts = parts if on_host else [arrays.like(part, action) for part in parts]
        if self.discrete:
            strides, counts, first = parts
            joined = action[:, None] // strides % counts + first
        else:
            radius, centre, low, high = parts
            joined = (action * radius + centre).clip(low, high)
        record = {}
        for key, spec in self._specs.items():
            part = joined[:, self._columns[key]].reshape((-1, *spec.shape))
            record[key] = part.astype(self._dtypes[key], copy=False) if on_host else part.to(spec.dtype)
        return record

    def inverse(self, record: Record) -> np.ndarray:
        """The network's action that gives the env's actions in `record`."""
        joined = np.concatenate([record[key].reshape(len(record[key]), -1) for key in self._specs], 1)
        if self.discrete:
            strides, _, first = self._digits
            return ((joined.astype(np.int64) - first) * strides).sum(1)
        radius, centre, _, _ = self._stretch
        return ((joined - centre) / np.where(radius > 0, radius, 1)).astype(np.float32)


def _bounds(spec: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(spec, Bounded):
        low, high = spec.space
    elif isinstance(spec, MultiCategorical):
        low, high = spec.zero(), spec.nvec - 1
    else:
        first, last = (0, spec.n - 1) if hasattr(spec, "n") else (-math.inf, math.inf)
        low, high = (torch.full(spec.shape, float(bound)) for bound in (first, last))
    return low.double().numpy().ravel(), high.double().numpy().ravel()
