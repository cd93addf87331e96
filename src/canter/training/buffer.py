"""The replay buffer of a run, which holds steps as the env gave them and each image once."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.core.record import Key, Record
from canter.data import LazyTensorStorage, MultiStep, ReplayBuffer
from canter.data.samplers.episodes import DONE, TRAJ_IDS, ring_of

_BYTES_BESIDE_FEATURES = 64  # The reward, the flags, the priority and the numbers of shared frames.
_STEPS_AT_ONCE = 256
_ONLY_FOR_EPISODES = (DONE, TRAJ_IDS, "gamma")


class StepBuffer(ReplayBuffer):
    """Takes `[envs, steps]` batches, and gives samples with their `--n-step` returns."""

    def __init__(self, size: int, interface: Any, settings: Any, **options: Any) -> None:
        multi_step = MultiStep(settings.gamma, settings.n_step) if settings.n_step > 1 else None
        storage = LazyTensorStorage(size, ndim=2, store_once=_stacked_frames(interface))
        super().__init__(storage=storage, multi_step=multi_step, **options)
        self._has_images, self._batch_size = interface.has_images, settings.batch_size
        self._refilled: Record | None = None
        self._write_again: Any = None

    def keep(self, steps: Record) -> None:
        """If `steps` is the dict of the last call, its arrays are the same ones, and are not checked again."""
        if self._has_images:
            with warnings.catch_warnings():  # Very short episodes share few frames, which no flag can change.
                warnings.filterwarnings("ignore", "store_once shares few frames")
                return self.extend_flat(steps)
        if steps is not self._refilled:
            self._refilled, self._write_again = steps, self._writer_of(steps)
        self._write_again()

    def limit_returns(self, steps: Any) -> None:
        """From now on a return covers at most that many steps."""
        assert self._multi_step is not None
        self._multi_step.n_steps = int(steps)

    def draw(self, experience: Any, hindsight: Any = None) -> Record:
        """A sample as a loss takes it, normalised by the present statistics of `experience`."""
        sample = self.sample_flat(self._batch_size)  # type: ignore[arg-type]
        if hindsight:
            hindsight(sample, self.storage)
        for key in _ONLY_FOR_EPISODES if self._multi_step or hindsight else ():
            sample.pop(key, None)
        return experience._as_learned(sample)

    def in_lanes(self, lanes: int) -> Iterator[Record]:
        """Its steps as batches of that many rows, each env's after the other's. A few may be left over."""
        oldest, size, capacity, before = ring_of(self.storage)
        by_env = (oldest + np.arange(size).reshape(-1, before).T.ravel()) % capacity
        rows = by_env[size % lanes :].reshape(lanes, -1)
        for start in range(0, rows.shape[1], _STEPS_AT_ONCE):
            own = rows[:, start : start + _STEPS_AT_ONCE]
            steps = self.storage._gather(own.ravel())
            if TRAJ_IDS in steps:  # Negative, so that no new step has the same.
                ids = (steps[TRAJ_IDS].astype(np.int64) * before + own.ravel() % before) % 2**31
                steps[TRAJ_IDS] = (-1 - ids).astype(np.int32)
            yield {key: array.reshape(*own.shape, *array.shape[1:]) for key, array in steps.items()}


def bytes_per_row(interface: Any) -> int:
    """About what one step takes in a `StepBuffer`."""
    features, actions, depths = interface.features, interface.actions, _stacked_frames(interface)
    images = {key: int(np.prod(features.shapes[key])) * features.dtypes[key].itemsize for key in depths}
    once = sum(images[key] // depth for key, depth in depths.items())
    twice = features.nbytes - sum(images.values()) + actions.mask_size * bool(interface.mask_key)
    return (
        once * 21 // 20 + 2 * twice + (8 if actions.discrete else 4 * actions.size) + _BYTES_BESIDE_FEATURES
    )


def _stacked_frames(interface: Any) -> dict[Key, int]:
    features = interface.features
    return {
        key: features.shapes[key][0] if interface.atari else interface.frame_stack
        for key in features.image_scales
    }
