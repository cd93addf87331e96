"""Masks of legal actions, in whichever form an env gives them, as one flag for each option of each choice."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core.arrays import to_host
from canter.core.errors import EnvOutputError
from canter.core.spaces import members_of, walk_space

MASK = "action_mask"


def option_counts(space: spaces.Space) -> list[int]:
    """How many options each choice in `space` has. A bit has two, and a Box of floats holds no choice."""
    counts: list[int] = []
    for _, leaf in walk_space(space):
        if isinstance(leaf, spaces.Discrete):
            counts.append(int(leaf.n))
        elif isinstance(leaf, spaces.MultiDiscrete):
            counts += leaf.nvec.ravel().tolist()
        elif isinstance(leaf, spaces.MultiBinary):
            counts += [2] * int(np.prod(leaf.shape))
        elif isinstance(leaf, spaces.Box) and leaf.low.dtype.kind != "f":
            counts += [
                int(high) - int(low) + 1 for low, high in zip(leaf.low.flat, leaf.high.flat, strict=True)
            ]
    return counts


class MaskReader:
    """Takes sb3-contrib's flat form, and the forms that `space.sample(mask=...)` takes in Gymnasium."""

    def __init__(self, space: spaces.Space) -> None:
        self._space, self.counts = space, option_counts(space)
        self.size = sum(self.counts)
        self._members = {name: MaskReader(member) for name, member in (members_of(space) or {}).items()}

    def __call__(self, mask: Any) -> np.ndarray:
        """A new array of `size` flags. None allows everything."""
        if type(mask) is np.ndarray and mask.shape == (self.size,) and mask.dtype.kind in "biu":
            return mask != 0
        if mask is None or not self.size:
            return np.ones(self.size, bool)
        if isinstance(mask, tuple | list) and any(part is None or _is_nested(part) for part in mask):
            if isinstance(self._space, spaces.MultiDiscrete):
                return self._of_choices(mask)
            if isinstance(self._space, spaces.Tuple) and len(mask) == len(self._members):
                mask = dict(enumerate(mask))
        if not isinstance(mask, Mapping):
            return self._of_array(mask)
        if not self._members or mask.keys() - self._members.keys():
            raise self.misfit(f"the keys {list(mask)}")
        return np.concatenate([read(mask.get(name)) for name, read in self._members.items()])

    def misfit(self, found: str) -> EnvOutputError:
        return EnvOutputError(
            f"The {MASK} has {found}, but {self._space} needs {self.size} flags: one for each option of each "
            "choice, true where it is legal. Mend the mask, or train with --no-action-mask."
        )

    def _of_choices(self, mask: Any) -> np.ndarray:
        rows = _innermost_rows(mask)
        if (lengths := [np.size(row) for row in rows]) != self.counts:
            raise self.misfit(f"parts of the lengths {lengths}")
        return self._of_array(np.concatenate(rows))

    def _of_array(self, mask: Any) -> np.ndarray:
        try:
            array = np.asarray(to_host(mask), np.float64)
        except (TypeError, ValueError):
            raise self.misfit(f"the value {mask!r}") from None
        is_gymnasiums = isinstance(self._space, spaces.MultiBinary) and array.shape == self._space.shape
        if (
            is_gymnasiums and np.asarray(to_host(mask)).dtype != bool
        ):  # 0 and 1 fix a bit, and 2 leaves it free.
            return np.stack([array != 1, array != 0], -1).ravel()
        if array.size != self.size:
            raise self.misfit(f"the shape {list(array.shape)}")
        if len(strange := array[(array < 0) | (array != np.floor(array))]):  # Such as logits to add.
            raise self.misfit(f"the value {strange[0]}")
        return array.ravel() != 0


def _is_nested(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping) or getattr(value, "ndim", 0) > 0


def _innermost_rows(mask: Any) -> list[Any]:
    if _is_nested(mask) and not isinstance(mask, Mapping) and len(mask) and _is_nested(mask[0]):
        return [row for part in mask for row in _innermost_rows(part)]
    return [to_host(mask)]
