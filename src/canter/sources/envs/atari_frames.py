"""Raw Atari screens as the stacks of small grey frames that an agent was trained on."""

from typing import Any

import numpy as np

_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)


class AtariFrames:
    """Follows ALE's preprocessing, but for its maximum over two frames, which a raw env has already skipped."""

    def __init__(self, space: Any) -> None:
        self._shape = space.shape
        self._stacks: np.ndarray | None = None

    def stacked(self, observation: Any) -> Any:
        """The stack that ends in this RGB screen or batch of them. Anything else is handed back as it is."""
        shape: tuple[int, ...] = getattr(observation, "shape", ())
        if len(shape) not in (3, 4) or shape[-2:] != (160, 3) or len(self._shape) != 3:
            return observation
        grey = np.asarray(observation).reshape(-1, *shape[-3:]) @ _LUMINANCE
        frames = _area_weights(shape[-3], self._shape[1]) @ grey @ _area_weights(shape[-2], self._shape[2]).T
        if self._stacks is None or len(self._stacks) != len(frames):
            self._stacks = np.zeros((len(frames), *self._shape), np.uint8)
        self._stacks = np.concatenate([self._stacks[:, 1:], frames.round().astype(np.uint8)[:, None]], 1)
        return self._stacks if len(shape) == 4 else self._stacks[0]

    def forget(self, rows: np.ndarray) -> None:
        if self._stacks is not None:
            self._stacks[rows] = 0


def _area_weights(before: int, after: int) -> np.ndarray:
    """`[after, before]`: the share of each new pixel that each old one covers."""
    edges, pixels = np.linspace(0, before, after + 1)[:, None], np.arange(before)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return (overlap.clip(0) * after / before).astype(np.float32)
