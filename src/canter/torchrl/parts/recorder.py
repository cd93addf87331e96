"""The transform that films an env."""

import copy
import math
from typing import Any

import numpy as np
import torch

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Array, Record, to_tensor
from canter.envs import ArrayTransform, EnvBase

__all__ = ["VideoRecorder"]


class VideoRecorder(ArrayTransform):
    """Keeps the images that pass through it, until `dump` gives them to `logger` as one video.

    Args:
        logger: has `log_video`.
        tag: the video's name.
        in_keys: by default `pixels`. An image has whole numbers to 255, or floats to 1.
        skip: keep one image in this many; by default 2 in a single env, and else 1.
        center_crop: keep a square of this side.
        make_grid: lay a batch's images side by side, as by default in an env. Otherwise one follows the other.
        fps: by default the logger's.
        max_frames: keep no more until the next `dump`.
        dump_on_done: dump whenever all the envs end together.
    """

    def __init__(
        self,
        logger: Any,
        tag: str,
        in_keys: Any = None,
        skip: int | None = None,
        center_crop: int | None = None,
        make_grid: bool | None = None,
        *,
        fps: int | None = None,
        max_frames: int | None = None,
        dump_on_done: bool = False,
    ) -> None:
        super().__init__(in_keys or "pixels")
        self.logger, self.tag, self.skip, self.center_crop, self.make_grid = (
            logger,
            tag,
            skip,
            center_crop,
            make_grid,
        )
        self.fps, self.max_frames, self.dump_on_done = fps, max_frames, dump_on_done
        self.obs: list[torch.Tensor] = []
        self._seen = self._dumps = 0

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Log what has been kept, if anything, and begin anew."""
        if self.obs and self.logger is not None:
            name = self.tag if suffix is None else f"{self.tag}_{suffix}"
            rate = {} if self.fps is None else {"fps": self.fps}
            video = torch.stack(self.obs)[None]
            self.logger.log_video(name=name, video=video, step=self._dumps if step is None else step, **rate)
            self._dumps += 1
        self.obs, self._seen = [], 0

    def apply_array(self, array: Array) -> Array:
        is_single_env = self.parent is not None and not self.parent.batch_size
        self._seen += 1
        if self._seen % (self.skip or 1 + is_single_env) == 0 and len(self.obs) < (
            self.max_frames or math.inf
        ):
            images = self._images(to_tensor(np.array(arrays.to_host(array))))
            as_grid = self.parent is not None if self.make_grid is None else self.make_grid
            self.obs += [_grid(images)] if as_grid else list(images)
        return array

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        outcome = super()._step_rows(env, record)
        if self.dump_on_done and outcome["done"].all():
            self.dump()
        return outcome

    def _images(self, pixels: torch.Tensor) -> torch.Tensor:
        """uint8 `[images, 3, height, width]`."""
        if pixels.ndim >= 3 and pixels.shape[-1] == 3:
            pixels = pixels.movedim(-1, -3)
        if pixels.ndim < 3 or pixels.shape[-3] not in (1, 3):
            raise UsageError(f"VideoRecorder takes grey or RGB images, not the shape {list(pixels.shape)}.")
        if pixels.is_floating_point():
            pixels = (255 * pixels).round().clamp(0, 255)
        for dim in (-2, -1) if self.center_crop else ():
            side = min(self.center_crop or 0, pixels.shape[dim])
            pixels = pixels.narrow(dim, (pixels.shape[dim] - side) // 2, side)
        return pixels.to(torch.uint8).reshape(-1, *pixels.shape[-3:]).expand(-1, 3, -1, -1)

    def __deepcopy__(self, memo: dict[int, Any]) -> "VideoRecorder":
        """A clone writes to the same logger."""
        memo[id(self.logger)] = self.logger
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone


def _grid(images: torch.Tensor) -> torch.Tensor:
    columns = math.ceil(math.sqrt(len(images)))
    filled = torch.cat([images, images.new_zeros(-len(images) % columns, *images.shape[1:])])
    return torch.cat([torch.cat(row.unbind(), -1) for row in filled.split(columns)], -2)
