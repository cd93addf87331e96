"""Gymnasium's `Sequence` spaces in arrays of one size: room for `capacity` entities, and a flag for each."""

from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core.errors import EnvOutputError, UsageError
from canter.core.spaces import Path, assemble, pick, walk_space

ENTITIES, PRESENT = "entities", "present"


def sequences_in(space: spaces.Space) -> dict[Path, spaces.Sequence]:
    return {path: leaf for path, leaf in walk_space(space) if isinstance(leaf, spaces.Sequence)}


def longest_sequence(space: spaces.Space, value: Any) -> int:
    return max(len(_columns(leaf, pick(value, path))[0]) for path, leaf in sequences_in(space).items())


class Padding:
    """Turns values of a space into those of `self.space`, where each Sequence is a Dict of those two entries."""

    def __init__(self, space: spaces.Space, capacity: int) -> None:
        self._given, self._capacity, self._sequences = space, capacity, sequences_in(space)
        self.space = _mapped(space, self._padded_space) if self._sequences else space
        self._blanks = {
            path: {inner: _blank(part) for inner, part in walk_space(pick(self.space, (*path, ENTITIES)))}
            for path in self._sequences
        }

    def __call__(self, value: Any) -> Any:
        if not self._sequences:
            return value
        return assemble(self._given, (), lambda path: self._padded(path, pick(value, path)))

    def _padded_space(self, leaf: spaces.Space) -> spaces.Space:
        if not isinstance(leaf, spaces.Sequence):
            return leaf
        entities = _mapped(leaf.feature_space, self._repeated)
        return spaces.Dict(OrderedDict({ENTITIES: entities, PRESENT: spaces.MultiBinary(self._capacity)}))

    def _repeated(self, leaf: Any) -> spaces.Space:
        shape = (self._capacity, *(leaf.shape or ()))
        match leaf:
            case spaces.Box():
                return spaces.Box(np.full(shape, leaf.low), np.full(shape, leaf.high), shape, leaf.dtype)
            case spaces.Discrete() | spaces.MultiDiscrete():
                counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
                return spaces.MultiDiscrete(np.full(shape, counts), start=np.full(shape, leaf.start))
            case spaces.MultiBinary():
                return spaces.MultiBinary(shape)
        raise UsageError(
            f"The entities of a Sequence hold a {type(leaf).__name__} space, which has no fixed shape. "
            "Describe an entity by Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
        )

    def _padded(self, path: Path, value: Any) -> Any:
        if (sequence := self._sequences.get(path)) is None:
            return value
        columns, blanks = _columns(sequence, value), self._blanks[path]
        if (count := len(columns[0])) > self._capacity:
            raise EnvOutputError(
                f"The env gave {count:,} entities, and the run has room for {self._capacity:,}. "
                "Give a larger --max-entities; --init-from carries over what a run has learned."
            )
        padded = {}
        for (inner, blank), column in zip(blanks.items(), columns, strict=True):
            if len(column) != count or (count and column.shape[1:] != blank.shape[1:]):
                raise EnvOutputError(f"The env gave entities of shape {list(column.shape)} for {sequence}.")
            padded[inner] = np.concatenate([column, blank[count:]]) if count else blank
        entities = assemble(sequence.feature_space, (), padded.__getitem__)
        return {ENTITIES: entities, PRESENT: np.arange(self._capacity) < count}


def _columns(sequence: spaces.Sequence, value: Any) -> list[np.ndarray]:
    """Each entry of an entity, for all entities."""
    paths = [path for path, _ in walk_space(sequence.feature_space)]
    try:
        columns = [
            pick(value, path) if sequence.stack else [pick(each, path) for each in value] for path in paths
        ]
        return [np.atleast_1d(column) for column in columns]
    except (TypeError, ValueError):
        raise EnvOutputError(f"The env gave {repr(value)[:80]}, which is not in {sequence}.") from None


def _blank(space: Any) -> np.ndarray:
    """A value inside the space, for the places that hold no entity."""
    zeros = np.zeros(space.shape, space.dtype)
    return (
        zeros.clip(space.low, space.high)
        if isinstance(space, spaces.Box)
        else zeros + getattr(space, "start", 0)
    )


def _mapped(space: spaces.Space, change: Any) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict(OrderedDict((name, _mapped(member, change)) for name, member in space.items()))
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_mapped(member, change) for member in space])
    return change(space)
