"""`--frame-stack`: the last few features of an episode, joined along their first dimension, oldest first.

An episode's first frame stands in for those before it. It works on arrays and on tensors, so it can be exported.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from canter.core import arrays
from canter.core.record import Array, Record


class FrameStack:
    """`shapes` are those of whole stacks of `depth` frames."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], depth: int) -> None:
        self._depth = depth
        self._frame = {key: shape[0] // depth for key, shape in shapes.items()}
        self._kept = {key: (shape[0] - self._frame[key], *shape[1:]) for key, shape in shapes.items()}
        self.state_size = 1 + sum(map(math.prod, self._kept.values()))

    def started(self, frames: Record) -> Record:
        return {key: arrays.concatenate([frames[key]] * self._depth, 1) for key in self._frame}

    def shifted(self, stacks: Record, frames: Record) -> Record:
        return {
            key: arrays.concatenate([stacks[key][:, size:], frames[key]], 1)
            for key, size in self._frame.items()
        }

    def of_episodes(self, frames: Record, ages: np.ndarray) -> Record:
        """For rows that follow each other in time, each so many steps after the start of its episode."""
        rows = np.arange(len(ages))
        earlier = [rows - np.minimum(back, ages) for back in reversed(range(self._depth))]
        return {key: np.concatenate([frames[key][each] for each in earlier], 1) for key in self._frame}

    def carried(self, state: Any, frames: Record) -> tuple[Record, Array]:
        """The stacks and the next `state`, which is `[rows, 1, state_size]` floats, and zeros at a start."""
        sizes = [1, *map(math.prod, self._kept.values())]
        has_started, *parts = state[:, 0].split(sizes, 1)
        stacks = self.started(frames)
        for (key, shape), part in zip(self._kept.items(), parts, strict=True):
            whole = torch.cat([part.reshape(-1, *shape).to(frames[key].dtype), frames[key]], 1)
            stacks[key] = torch.where(has_started.reshape(-1, *[1] * len(shape)) > 0, whole, stacks[key])
        kept = [stacks[key][:, size:].flatten(1).float() for key, size in self._frame.items()]
        return stacks, torch.cat([torch.ones_like(has_started), *kept], 1)[:, None]
