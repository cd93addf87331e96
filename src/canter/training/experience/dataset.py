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
    """N steps: N + 1 rows of `Features`, and N of a network's actions and of the rest.

    With N rows of `following` features it has N of its own too, and may be several episodes, which its flags end.
    """

    features: Record
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    following: Record | None = None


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
        features, actions, *columns, followings = zip(*episodes, strict=True)
        reward, terminated, truncated = map(np.concatenate, columns)
        terminated, ends = terminated.astype(bool), np.cumsum([len(action) for action in actions])
        done = terminated | truncated.astype(bool)
        done[ends - 1] = True  # An episode that ends without a flag was truncated.
        reward = reward.astype(np.float64).clip(*(-1, 1) if settings.clip_rewards else (-np.inf, np.inf))

        digest = xxhash.xxh3_64()
        for array in (
            *(each[key] for key in features[0] for each in features),
            *(array for each in followings if each for array in each.values()),
            *actions,
            reward,
            terminated,
            done,
        ):
            digest.update(np.ascontiguousarray(array).data)
        self._fingerprint = digest.hexdigest()

        if stack := interface.features.stack:
            stacked = map(_stacked, [stack] * len(ends), features, followings, np.split(done, ends[:-1]))
            features, followings = zip(*stacked, strict=True)
        if settings.normalize_observations and interface.features.vector_size:
            self._moments["observation"] = RunningMoments((interface.features.vector_size,))
            self._moments["observation"].update(np.concatenate([each["observation"] for each in features]))
        self._scale = float(settings.normalize_rewards and np.sqrt(np.square(reward).mean())) or 1.0
        outcomes = {
            "reward": (reward / self._scale).astype(np.float32),
            "terminated": terminated,
            "done": done,
        }
        # The run saves torch's generator, so the buffer has no state of its own to save.
        self._buffer = StepBuffer(len(reward), interface, settings, generator=torch.default_generator)
        for seen, following, action, end in zip(features, followings, actions, ends, strict=True):
            steps = {key: array[: len(action)] for key, array in seen.items()} | {"action": action}
            steps |= {next_key(key): array[-len(action) :] for key, array in (following or seen).items()}
            steps |= {next_key(key): array[end - len(action) : end, None] for key, array in outcomes.items()}
            self._buffer.keep({key: array[None] for key, array in steps.items()})

    def sample(self) -> Record:
        """`--batch-size` steps as a loss takes them, each with up to `--n-step` rewards of its own episode."""
        self._count(1)
        return self._buffer.draw(self)

    def _as_learned(self, raw: Record) -> Record:
        return self._normalized(raw)

    def _reward_scale(self) -> float:
        return self._scale

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"fingerprint": self._fingerprint}

    def _restore(self, state: dict[str, Any]) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise UsageError(
                "The dataset has changed since this run began. Put the old one back, "
                "or carry the networks over to a new run with --init-from."
            )
        super()._restore(state)


def _stacked(
    stack: Any, seen: Record, following: Record | None, done: np.ndarray
) -> tuple[Record, Record | None]:
    if following is None:
        return seen | stack.of_episodes(seen, np.arange(len(done) + 1)), None
    rows = np.arange(len(done))
    seen = seen | stack.of_episodes(seen, rows - np.maximum.accumulate(rows * np.roll(done, 1)))
    return seen, following | stack.shifted(seen, following)
