"""A fixed set of episodes, which takes the place of the env for an offline algorithm."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from canter.core.errors import UsageError
from canter.core.record import Record, next_key
from canter.training.experience.base import Experience


class Episode(NamedTuple):
    """N steps: N + 1 rows of `Features`, and N of a network's actions and of the rest."""

    features: Record
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Dataset(Experience):
    """The steps of a dataset, in a `ReplayBuffer`. No env is stepped, so `frames` count the batches drawn.

    Observations are standardised by the statistics of them all, and rewards divided by their root mean
    square, which unlike a shift leaves the best policy as it is.
    """

    _unit = "update"

    def __init__(self, episodes: Iterable[Episode], interface: Any, settings: Any) -> None:
        from canter.core.moments import RunningMoments
        from canter.training.buffer import StepBuffer

        super().__init__(interface, settings)
        self._length = settings.updates
        features, actions, *columns = zip(*episodes, strict=True)
        reward, terminated, truncated = map(np.concatenate, columns)
        terminated, ends = terminated.astype(bool), np.cumsum([len(action) for action in actions])
        done = terminated | truncated.astype(bool)
        done[ends - 1] = True  # An episode that ends without a flag was truncated.
        reward = reward.astype(np.float64).clip(*(-1, 1) if settings.clip_rewards else (-np.inf, np.inf))

        digest = xxhash.xxh3_64()
        for array in (
            *(each[key] for key in features[0] for each in features),
            *actions,
            reward,
            terminated,
            done,
        ):
            digest.update(np.ascontiguousarray(array).data)
        self._fingerprint = digest.hexdigest()

        if settings.normalize_observations and interface.features.vector_size:
            self._moments["observation"] = RunningMoments((interface.features.vector_size,))
            self._moments["observation"].update(np.concatenate([each["observation"] for each in features]))
        scale = np.sqrt(np.square(reward).mean()) if settings.normalize_rewards else 1.0
        outcomes = {
            "reward": (reward / (scale or 1.0)).astype(np.float32),
            "terminated": terminated,
            "done": done,
        }
        # The run saves torch's generator, so the buffer has no state of its own to save.
        self._buffer = StepBuffer(len(reward), interface, settings, generator=torch.default_generator)
        for seen, action, end in zip(features, actions, ends, strict=True):
            steps = {key: array[:-1] for key, array in seen.items()} | {"action": action}
            steps |= {next_key(key): array[1:] for key, array in seen.items()}
            steps |= {next_key(key): array[end - len(action) : end, None] for key, array in outcomes.items()}
            self._buffer.keep({key: array[None] for key, array in steps.items()})

    def sample(self) -> Record:
        """`--batch-size` steps as a loss takes them, each with up to `--n-step` rewards of its own episode."""
        self._count(1)
        return self._buffer.draw(self)

    def _as_learned(self, raw: Record) -> Record:
        return self._normalized(raw)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"fingerprint": self._fingerprint}

    def _restore(self, state: dict[str, Any]) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise UsageError(
                "The dataset has changed since this run began. Put the old one back, "
                "or carry the networks over to a new run with --init-from."
            )
        super()._restore(state)
