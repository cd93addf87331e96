"""The steps that an algorithm has kept, as the env gave them."""

import warnings
from typing import Any

import numpy as np

from canter.algorithms.common.env_algorithm import bytes_per_step
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.task import Task
from canter.core.record import Key, Record, next_key
from canter.core.seeding import derive_seed
from canter.data import LazyTensorStorage, MultiStep, PrioritizedSampler, RandomSampler, RoundRobinWriter
from canter.data.flat_buffer import FlatBuffer
from canter.data.samplers.episodes import DONE, TRAJ_IDS

_OBSERVATION_KEYS = ("observation", ("next", "observation"))
_REWARD = ("next", "reward")
_LEAST_PRIORITY = 1e-6
_BYTES_BESIDE_FEATURES = 64  # The reward, the flags, the priority and the numbers of shared frames.


class Replay:
    """Holds up to `size` raw steps, each image once, and normalises what is sampled by the present statistics.

    With a `priority_exponent`, rows are drawn by priority and carry a "priority_weight".
    """

    def __init__(self, task: Task, settings: Any, size: int, priority_exponent: float | None = None) -> None:
        self._task, self._settings, self._priority_exponent = task, settings, priority_exponent
        interface = task.interface
        self._store_once = _stacked_frames(interface)
        self._looks_ahead = settings.n_step > 1
        self._restarts = 0  # How often the running episodes were lost: no n-step return may span that.
        seen = [*interface.features.keys, *(["action_mask"] if interface.mask_key else [])]
        keys: list[Key] = [*seen, *map(next_key, seen), "action", _REWARD, ("next", "terminated")]
        self._sources = {key: key for key in (*keys, *[DONE] * self._looks_ahead)}
        if task.observation_moments:
            self._sources |= zip(
                _OBSERVATION_KEYS, ("raw_observation", ("next", "raw_observation")), strict=True
            )
        self.collected_keys = list(self._sources.values())
        self._allocate(size)

    def extend(self, batch: Record) -> None:
        """Keep a `[rows, time]` batch, as `Task.collect` gives it."""
        record = {key: batch[source] for key, source in self._sources.items()}
        if self._looks_ahead:
            record[TRAJ_IDS] = np.full(batch[DONE].shape[:2], self._restarts, np.int32)
        if not self._store_once:
            return self.buffer.extend_flat(record)
        with warnings.catch_warnings():  # Very short episodes share few frames, which no flag can change.
            warnings.filterwarnings("ignore", "store_once shares few frames")
            self.buffer.extend_flat(record)

    def sample(self, rows: int) -> Record:
        """NumPy arrays as a loss takes them, with their rows in the buffer as "index"."""
        sample, task = self.buffer.sample_flat(rows), self._task
        if task.observation_moments:
            for key in _OBSERVATION_KEYS:
                sample[key] = task.normalized(sample[key])
        sample[_REWARD] = task.scaled(sample[_REWARD])
        return sample

    def end_episodes(self) -> None:
        """Say that the next steps do not follow on the last ones."""
        self._restarts += 1

    def state_dict(self) -> dict[str, Any]:
        """Views of the buffer, which the next `extend` changes. A copy might not fit in memory."""
        with self.buffer.snapshot() as state:
            return {"buffer": state, "restarts": self._restarts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, self._restarts = state["buffer"], state["restarts"]
        # A buffer that is no larger than its run has never wrapped, so it can grow when the run is lengthened.
        size = max(saved["settings"]["max_size"], self.buffer.storage.max_size)
        self._allocate(size)
        self.buffer.load_state_dict(saved | {"settings": saved["settings"] | {"max_size": size}})

    def _allocate(self, size: int) -> None:
        settings, exponent = self._settings, self._priority_exponent
        self.buffer = FlatBuffer(
            LazyTensorStorage(size, ndim=2, store_once=self._store_once),
            RandomSampler() if exponent is None else PrioritizedSampler(size, exponent, 1.0, _LEAST_PRIORITY),
            RoundRobinWriter(),
            derive_seed(settings.seed, "replay"),
            MultiStep(settings.gamma, settings.n_step) if self._looks_ahead else None,
        )


def bytes_per_row(interface: Interface) -> int:
    """About what one step takes in a `Replay`."""
    features, actions = interface.features, interface.actions
    images = {
        key: int(np.prod(features.shapes[key])) * features.dtypes[key].itemsize
        for key in features.image_scales
    }
    once = sum(images[str(key)] // depth for key, depth in _stacked_frames(interface).items())
    twice = bytes_per_step(interface) - sum(images.values()) + actions.size * bool(interface.mask_key)
    return (
        once * 21 // 20 + 2 * twice + (8 if actions.discrete else 4 * actions.size) + _BYTES_BESIDE_FEATURES
    )


def _stacked_frames(interface: Interface) -> dict[Key, int]:
    features = interface.features
    return {key: features.shapes[key][0] if interface.atari else 1 for key in features.image_scales}
