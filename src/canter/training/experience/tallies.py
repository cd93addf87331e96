"""A run's normalisers and counts, as tensors that are read only for a row of metrics or a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core.moments import RunningMoments
from canter.core.record import Array
from canter.core.transfers import download
from canter.training.experience.episodes import LEAST_DEVIATION, REWARD_CLIP


class DeviceMoments:
    """`RunningMoments` in float32, which every device has. It is saved as they are."""

    def __init__(self, shape: Sequence[int], device: Any) -> None:
        self.shape, self._count = tuple(shape), torch.zeros((), device=device)
        self._mean, self._variance = (
            torch.zeros(self.shape, device=device),
            torch.ones(self.shape, device=device),
        )

    def update(self, rows: Array) -> None:
        rows = torch.as_tensor(rows, device=self._mean.device)
        self._count += len(rows)
        share, mean = len(rows) / self._count, rows.mean(0)
        gap, variance = mean - self._mean, (rows - mean).square().mean(0)
        self._variance.copy_((1 - share) * (self._variance + share * gap * gap) + share * variance)
        self._mean += share * gap

    def normalize(self, values: Array, eps: float, clip: float) -> Tensor:
        values = torch.as_tensor(values, device=self._mean.device)
        return ((values - self._mean) / self._variance.sqrt().clamp(min=eps)).clamp(-clip, clip)

    def divisor(self) -> Tensor:
        """As that of a `RewardScaler`."""
        deviation, size = self._variance.sqrt(), self._mean.abs()
        return torch.where(deviation >= LEAST_DEVIATION, deviation, torch.where(size > 0, size, 1.0))

    def __getattr__(self, name: str) -> Any:
        """Whatever only reads them goes through a copy on the host."""
        if name not in ("count", "mean", "deviation", "state_dict"):
            raise AttributeError(name)
        host, own = (
            RunningMoments(self.shape),
            download({"c": self._count, "m": self._mean, "v": self._variance}),
        )
        host.unpack(np.concatenate([array.ravel() for array in own.values()]).astype(np.float64))
        return getattr(host, name)

    def unpack(self, packed: np.ndarray) -> None:
        (host := RunningMoments(self.shape)).unpack(packed)
        self.load_state_dict(host.state_dict())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        RunningMoments(self.shape).load_state_dict(state)  # It refuses another shape.
        for own, name in (self._count, "count"), (self._mean, "mean"), (self._variance, "variance"):
            own.copy_(state[name].float())


class DevicePeak:
    def __init__(self, device: Any) -> None:
        self.size = torch.zeros((), device=device)

    def divisor(self) -> Tensor:
        return torch.where(self.size > 0, self.size, 1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"size": float(self.size)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.size.fill_(state["size"])


class Tally:
    """Does on each step what `EpisodeLog`, and `RewardScaler` or `PeakScaler`, do on each batch."""

    def __init__(self, rows: int, settings: Any, device: Any) -> None:
        self._gamma, self._clips = settings.gamma, settings.clip_rewards
        self.by_peak = getattr(settings, "normalize_rewards_by", "") == "peak"
        self.scale: Any = DevicePeak(device) if self.by_peak else DeviceMoments((), device)
        self.scales = settings.normalize_rewards
        # Each row's return and length, and its discounted sums of rewards and of ones.
        self.running = torch.zeros(4, rows, device=device)
        self.ended = torch.zeros(3, device=device)  # The count, and the sums of returns and of lengths.

    def add(self, reward: Tensor, done: Tensor, terminated: Tensor) -> Tensor:
        """Takes `[rows]` tensors, and returns the reward as it is kept."""
        kept, ones = reward.clamp(-1, 1) if self._clips else reward, torch.ones_like(reward)
        total, length = self.running[0] + reward, self.running[1] + 1
        discounted, weight = self._gamma * self.running[2] + kept, self._gamma * self.running[3] + 1
        self.ended += torch.where(done, torch.stack([ones, total, length]), 0.0).sum(1)
        self.running.copy_(torch.where(done, 0.0, torch.stack([total, length, discounted, weight])))
        if self.scales and self.by_peak:
            if self._gamma < 1:
                discounted = torch.where(
                    done & ~terminated, discounted / (weight * (1 - self._gamma)), discounted
                )
            self.scale.size.copy_(torch.maximum(self.scale.size, discounted.abs().amax()))
        elif self.scales:
            self.scale.update(discounted)
        return kept

    def scaled(self, reward: Tensor) -> Tensor:
        if not self.scales:
            return reward
        reward = reward / self.scale.divisor()
        return reward if self.by_peak else reward.clamp(-REWARD_CLIP, REWARD_CLIP)
