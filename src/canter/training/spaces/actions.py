"""A network's action as the actions of an env."""

import itertools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.masks import option_counts
from canter.core.record import Array, Key, Record
from canter.core.spaces import SpaceCodec, walk_space

_MOST_OPTIONS = 2**14
# Bounds that only stand for "no limit": the largest number of a dtype, 1e20, or MuJoCo's ±1e10.
_NO_BOUND, _NO_BOUNDS = 1e18, 1e10
_WIDEST_RANGE_OF_VERSION_1 = 1e6
_IN_PARTS = "Use ppo, a2c, reinforce or mappo, which give each part a head of its own"


class Actions:
    """To a network, an env takes one index below `size`, or a vector of `size` numbers around ±1, or parts.

    The index counts every combination of the env's choices. The vector is stretched to the env's bounds and
    clipped to them. An action `in_parts` is a float32 vector of each choice's index and then those numbers.
    It works on NumPy arrays and on tensors, so it can be exported.

    Attributes:
        counts: the number of options of each of the env's choices.
        numbers: how many continuous numbers the env takes.
        size: the outputs of a network: in parts, one for each option and one for each number.
        mask_size: the flags in a mask as the network gets it.
    """

    def __init__(self, space: spaces.Space, codec: SpaceCodec, in_parts: bool, version: int) -> None:
        leaves: dict[Key, Any] = {
            key: leaf for key, (_, leaf) in zip(codec.keys, walk_space(space), strict=True)
        }
        self._specs = {key: codec.spec[key] for key in leaves}
        self._dtypes = {key: arrays.numpy_dtype(spec.dtype) for key, spec in self._specs.items()}
        boxes = {key: leaf for key, leaf in leaves.items() if self._dtypes[key].kind == "f"}
        choices = {key: leaf for key, leaf in leaves.items() if key not in boxes}
        self._number_columns, self._choice_columns = _columns(boxes), _columns(choices)
        self.counts, self.numbers = option_counts(space), sum(box.low.size for box in boxes.values())
        if not (self.counts or self.numbers):
            raise UsageError(f"The env's action space, {space}, holds nothing to choose.")
        self.in_parts, self.discrete, self.kind = in_parts, not self.numbers, "discrete"
        if boxes:
            self._fit_bounds(list(boxes.values()), version)
        if choices:
            self._fit_choices(list(choices.values()))
        if in_parts:
            self.kind, self.mask_size = "multi-part", sum(self.counts)
        else:
            self.mask_size = math.prod(self.counts) if self.counts else 0
        self.size = self.mask_size + self.numbers
        is_one_index = list(leaves) == ["action"] and isinstance(leaves["action"], spaces.Discrete)
        self._is_plain_index = is_one_index and not in_parts

    def _fit_bounds(self, boxes: list[spaces.Box], version: int) -> None:
        low, high = (
            np.concatenate([getattr(box, side).ravel() for box in boxes], dtype=np.float64)
            for side in ("low", "high")
        )
        start, end, bounded = _explored_range(low, high, version)
        self.kind = "continuous" if bounded else "unbounded continuous"
        # Every bound is exact in this dtype, so rounding a clipped action to its own cannot pass one.
        dtype = np.result_type(np.float32, *(box.low.dtype for box in boxes))
        self._stretch = [part.astype(dtype) for part in ((end - start) / 2, (end + start) / 2, low, high)]

    def _fit_choices(self, leaves: list[Any]) -> None:
        if max(self.counts, default=0) > _MOST_OPTIONS:
            raise UsageError(
                f"One of the env's choices has {max(self.counts):,} options, and canter train takes at most "
                f"{_MOST_OPTIONS:,}. Split it into a MultiDiscrete, or take a Box of floats."
            )
        if self.numbers and self.counts and not self.in_parts:
            raise UsageError(f"The env mixes discrete and continuous actions. {_IN_PARTS}.")
        if not self.in_parts and (size := math.prod(self.counts)) > _MOST_OPTIONS:
            raise UsageError(
                f"The env's discrete actions have about 10^{math.log10(size):.0f} combinations, and this algorithm "
                f"takes at most {_MOST_OPTIONS:,}. {_IN_PARTS}."
            )
        counts = np.array(self.counts, np.int64)
        firsts = [getattr(leaf, "low", np.zeros(leaf.shape, int)).ravel().astype(np.int64) for leaf in leaves]
        strides = np.ones_like(counts) if self.in_parts else counts.prod() // counts.cumprod()
        self._digits = [strides, counts, np.concatenate(firsts)]
        if len(counts) > 1 and not self.in_parts:
            choice = np.repeat(np.arange(len(counts)), counts)
            self._siblings = (choice[:, None] == choice).astype(np.float32)
            self._options_used = (
                np.arange(counts.prod())[:, None] // strides % counts + counts.cumsum() - counts
            )

    def __call__(self, action: Array) -> Record:
        """The env's actions for a network's, which is `[rows]` for an index and else `[rows, entries]`."""
        if self._is_plain_index:
            return {"action": action}
        on_host = isinstance(action, np.ndarray)
        record: Record = {}
        if self._choice_columns:
            strides, counts, first = (
                self._digits if on_host else (arrays.constant_like(each, action) for each in self._digits)
            )
            if self.in_parts:
                indices, action = action[:, : len(self.counts)], action[:, len(self.counts) :]
                indices = indices.astype(np.int64) if on_host else indices.long()
            else:
                indices = action[:, None] // strides % counts
            record |= self._split(indices + first, self._choice_columns)
        if self._number_columns:
            if not self.numbers:  # Its Boxes are empty.
                action = action.reshape((action.shape[0], -1))[:, :0]
            radius, centre, low, high = (
                self._stretch if on_host else (arrays.constant_like(e, action) for e in self._stretch)
            )
            record |= self._split((action * radius + centre).clip(low, high), self._number_columns)
        return record

    def _split(self, joined: Array, columns: dict[Key, slice]) -> Record:
        record, on_host = {}, isinstance(joined, np.ndarray)
        for key, own in columns.items():
            part = joined[:, own].reshape((joined.shape[0], *self._specs[key].shape))
            record[key] = (
                part.astype(self._dtypes[key], copy=False) if on_host else part.to(self._specs[key].dtype)
            )
        return record

    def legal(self, options: Array) -> Array:
        """The network's mask, from `[rows, options]` flags. A combination is legal if each of its options is."""
        if self.in_parts or len(self.counts) == 1:
            return options
        siblings, used = (
            arrays.constant_like(each, options) for each in (self._siblings, self._options_used)
        )
        counted = options.astype(np.float32) if isinstance(options, np.ndarray) else options.float()
        # As everywhere, a choice that allows nothing is left unmasked.
        return (options | (counted @ siblings == 0))[:, used].all(-1)

    def inverse(self, record: Record) -> np.ndarray:
        """The network's action that gives the env's actions in `record`."""
        flat, parts = {key: record[key].reshape(len(record[key]), -1) for key in self._specs}, []
        if self.counts:
            strides, _, first = self._digits
            parts.append(
                np.concatenate([flat[key].astype(np.int64) for key in self._choice_columns], 1) - first
            )
            if not self.in_parts:
                return (parts[0] * strides).sum(1)
        if self.numbers:
            radius, centre, _, _ = self._stretch
            numbers = np.concatenate([flat[key] for key in self._number_columns], 1)
            parts.append((numbers - centre) / np.where(radius > 0, radius, 1))
        return np.concatenate(parts, 1).astype(np.float32)

    def options(self, legal: np.ndarray) -> np.ndarray:
        """The reverse of `legal`."""
        if self.in_parts or len(self.counts) == 1:
            return legal
        return legal @ np.eye(sum(self.counts), dtype=bool)[self._options_used].any(1)


def _columns(leaves: dict[Key, Any]) -> dict[Key, slice]:
    ends = itertools.accumulate((math.prod(leaf.shape) for leaf in leaves.values()), initial=0)
    return {key: slice(*bounds) for key, bounds in zip(leaves, itertools.pairwise(ends), strict=True)}


def _explored_range(low: np.ndarray, high: np.ndarray, version: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """What a network's −1 and +1 stand for, and whether those are the bounds throughout."""
    if version == 1:
        bounded = high / 2 - low / 2 < _WIDEST_RANGE_OF_VERSION_1 / 2
        return np.where(bounded, low, -1), np.where(bounded, high, 1), bool(bounded.all())
    free = (low == -high) & (high >= _NO_BOUNDS)
    has_low, has_high = (low > -_NO_BOUND) & ~free, (high < _NO_BOUND) & ~free
    low, high = np.where(has_low, low, -1), np.where(has_high, high, 1)
    # A lone bound is all that tells of the scale, so the range reaches twice its size beyond it.
    start = np.where(has_high & ~has_low, high - 2 * np.maximum(np.abs(high), 1), low)
    end = np.where(has_low & ~has_high, low + 2 * np.maximum(np.abs(low), 1), high)
    return start, end, bool((has_low & has_high).all())
