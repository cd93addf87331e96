"""Sums along episodes that span batches."""

from typing import Any

import numpy as np

from canter.core.jit import kernel
from canter.core.moments import RunningMoments

REWARD_CLIP = 10.0
LEAST_DEVIATION = 1e-8


class EpisodeLog:
    """The count, mean return and mean length of the episodes that have ended since it was last read."""

    def __init__(self, rows: int) -> None:
        self.running = np.zeros((rows, 2))  # Each row's return and length so far.
        self._ended = np.zeros(3)  # The count, and the sums of the returns and of the lengths.

    def add(self, reward: np.ndarray, done: np.ndarray) -> None:
        """Take in `[rows, time, 1]` arrays."""
        _add_episodes(reward, done, self.running, self._ended)

    def drain(self) -> dict[str, float]:
        count, returns, lengths = self._ended.tolist()
        self._ended[:] = 0
        return {"episodes": int(count), "return": returns / count, "length": lengths / count} if count else {}

    def absorb(self, drained: dict[str, float]) -> None:
        """Count the episodes that another log's `drain` gave."""
        if drained:
            self._ended += drained["episodes"] * np.array([1, drained["return"], drained["length"]])

    def state_dict(self) -> dict[str, Any]:
        return {"running": self.running.copy(), "ended": self._ended.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.running[:], self._ended[:] = state["running"], state["ended"]


class RewardScaler:
    """Divides rewards by the deviation of their discounted sum so far (Engstrom et al., 2020)."""

    def __init__(self, rows: int, gamma: float) -> None:
        self._gamma = gamma
        self.running = np.zeros(rows)
        self.moments = RunningMoments(())

    def observe(self, reward: np.ndarray, done: np.ndarray, counted: np.ndarray | None = None) -> None:
        """Take in `[rows, time, 1]` arrays. Only the sums at the `counted` steps reach the statistics."""
        sums = _discounted_sums(reward, done, self._gamma, self.running)
        if counted is None or len(sums := sums[counted.ravel()]):
            self.moments.update(sums)

    @property
    def divisor(self) -> float:
        deviation = float(self.moments.deviation(0.0))
        if deviation < LEAST_DEVIATION:  # No reward so far has differed from the others.
            return abs(float(self.moments.mean)) or 1.0
        return deviation

    def scale(self, reward: np.ndarray) -> np.ndarray:
        return (reward / self.divisor).clip(-REWARD_CLIP, REWARD_CLIP)

    def state_dict(self) -> dict[str, Any]:
        return {"running": self.running.copy(), "moments": self.moments.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.running[:] = state["running"]
        self.moments.load_state_dict(state["moments"])


class PeakScaler:
    """Divides rewards by the largest size of their discounted sum so far, so values lie near ±1 (Lee et al., 2025).

    A value looks past a time limit, so a truncated episode counts as if its rewards went on.
    """

    def __init__(self, rows: int, gamma: float) -> None:
        self._gamma, self.moments = gamma, _Peak()
        self.running = np.zeros((rows, 2))  # Each row's discounted sum of rewards, and of ones.

    def observe(self, reward: np.ndarray, done: np.ndarray, terminated: np.ndarray) -> None:
        """Take in `[rows, time, 1]` arrays."""
        self.moments.size = _peak(reward, done, terminated, self._gamma, self.running, self.moments.size)

    def allow_for(self, reward: np.ndarray, terminated: np.ndarray) -> None:
        """Steps that no env has taken, each of which may recur for ever unless it terminates."""
        horizon = 1 / (1 - self._gamma) if self._gamma < 1 else 1.0
        self.moments.size = max(
            self.moments.size, float((abs(reward) * np.where(terminated, 1, horizon)).max())
        )

    @property
    def divisor(self) -> float:
        return self.moments.size or 1.0

    def scale(self, reward: np.ndarray) -> np.ndarray:
        return reward / self.divisor

    def state_dict(self) -> dict[str, Any]:
        return {"running": self.running.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.running[:] = state["running"]


class _Peak:
    """It is saved with the normalisers, and so goes with the networks to `--init-from`."""

    size = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"size": self.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size = float(state["size"])


@kernel
def _peak(
    reward: np.ndarray,
    done: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
    running: np.ndarray,
    peak: float,
) -> float:
    for row in range(reward.shape[0]):
        for time in range(reward.shape[1]):
            total, weight = gamma * running[row, 0] + reward[row, time, 0], gamma * running[row, 1] + 1
            running[row, 0], running[row, 1] = (0.0, 0.0) if done[row, time, 0] else (total, weight)
            if done[row, time, 0] and not terminated[row, time, 0] and gamma < 1:
                total /= weight * (1 - gamma)
            peak = max(peak, abs(total))
    return peak


@kernel
def _add_episodes(reward: np.ndarray, done: np.ndarray, running: np.ndarray, ended: np.ndarray) -> None:
    for row in range(reward.shape[0]):
        for time in range(reward.shape[1]):
            running[row, 0] += reward[row, time, 0]
            running[row, 1] += 1
            if done[row, time, 0]:
                ended[0] += 1
                ended[1] += running[row, 0]
                ended[2] += running[row, 1]
                running[row, 0] = running[row, 1] = 0


@kernel
def _discounted_sums(reward: np.ndarray, done: np.ndarray, gamma: float, running: np.ndarray) -> np.ndarray:
    rows, steps, _ = reward.shape
    sums = np.empty(rows * steps)
    for row in range(rows):
        for time in range(steps):
            sums[row * steps + time] = total = gamma * running[row] + reward[row, time, 0]
            running[row] = 0.0 if done[row, time, 0] else total
    return sums
