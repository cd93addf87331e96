"""A fixed set of episodes, which takes the place of the env for an offline algorithm."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from canter.algorithms.common.interface import Interface
from canter.algorithms.common.policy import OBSERVATION_CLIP, OBSERVATION_EPS
from canter.core.errors import UsageError
from canter.core.moments import RunningMoments
from canter.core.record import Record, next_key


class Episode(NamedTuple):
    """N steps: N + 1 rows of `Features`, and N of a network's actions and of the rest."""

    features: Record
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Transitions:
    """Holds each observation once. An episode that ends without a flag was truncated.

    Observations are standardised by the statistics of them all, and rewards divided by their root mean
    square, which unlike a shift leaves the best policy as it is.
    """

    def __init__(self, episodes: Iterable[Episode], interface: Interface, settings: Any) -> None:
        self.interface, self._n_step = interface, settings.n_step
        features, actions, *columns = zip(*episodes, strict=True)
        self._features = {key: np.concatenate([each[key] for each in features]) for key in features[0]}
        self._action = np.concatenate(actions)
        reward, terminated, truncated = map(np.concatenate, columns)
        self._terminated = terminated.astype(bool)

        lengths = list(map(len, actions))
        steps = np.arange(len(reward))
        self._seen_at = steps + np.repeat(np.arange(len(lengths)), lengths)  # Each step's observation.
        ends = self._terminated | truncated.astype(bool)
        ends[np.cumsum(lengths) - 1] = True
        self._end_of = steps[ends][np.searchsorted(steps[ends], steps)]
        self._discounts = (settings.gamma ** np.arange(self._n_step)).astype(np.float32)

        reward = reward.astype(np.float64).clip(*(-1, 1) if settings.clip_rewards else (-np.inf, np.inf))
        scale = np.sqrt(np.square(reward).mean()) if settings.normalize_rewards else 1.0
        self._reward = (reward / (scale or 1.0)).astype(np.float32)
        self.observation_moments: RunningMoments | None = None
        if settings.normalize_observations and interface.features.vector_size:
            self.observation_moments = RunningMoments((interface.features.vector_size,))
            self.observation_moments.update(self._features["observation"])

        digest = xxhash.xxh3_64()
        for array in (*self._features.values(), self._action, reward, self._terminated, ends):
            digest.update(np.ascontiguousarray(array).data)
        self._fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._reward)

    def take(self, steps: np.ndarray) -> Record:
        """Those steps as a loss takes them, each with up to `n_step` rewards of its own episode."""
        last = np.minimum(steps + self._n_step - 1, self._end_of[steps])
        window = steps[:, None] + np.arange(self._n_step)
        rewards = self._reward.take(window, mode="clip") * (window <= last[:, None])
        batch: Record = {
            "action": self._action[steps],
            ("next", "reward"): (rewards * self._discounts).sum(1, keepdims=True),
            ("next", "terminated"): self._terminated[last, None],
        }
        if self._n_step > 1:
            batch["steps_to_next_obs"] = last - steps + 1
        for key, column in self._features.items():
            for name, rows in ((key, self._seen_at[steps]), (next_key(key), self._seen_at[last] + 1)):
                batch[name] = column[rows]
                if key == "observation" and (moments := self.observation_moments):
                    batch[name] = moments.normalize(batch[name], OBSERVATION_EPS, OBSERVATION_CLIP)
        return batch

    def drain_figures(self) -> dict[str, float]:
        return {}

    def normalizers(self) -> dict[str, RunningMoments]:
        return {"observation": self.observation_moments} if self.observation_moments else {}

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self._fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        if state["fingerprint"] != self._fingerprint:
            raise UsageError(
                "The dataset has changed since this run began. Put the old one back, "
                "or carry the networks over to a new run with --init-from."
            )
        return True

    def close(self) -> None:
        pass
