"""The two things from TorchRL's trainers that programs use without a trainer."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn

from canter.envs import EnvBase

__all__ = ["ACTIVATIONS", "LogValidationReward"]

ACTIVATIONS = {"elu": nn.ELU, "tanh": nn.Tanh, "relu": nn.ReLU}


class LogValidationReward:
    """On the first call, and on one in `record_interval` after it, runs the policy for `record_frames` steps."""

    def __init__(
        self,
        *,
        record_interval: int,
        record_frames: int,
        policy_exploration: Callable[..., Any],
        environment: EnvBase,
        frame_skip: int = 1,
        exploration_type: InteractionType = InteractionType.RANDOM,
    ) -> None:
        self.record_interval, self.record_frames, self.frame_skip = record_interval, record_frames, frame_skip
        self.policy_exploration, self.environment = policy_exploration, environment
        self.exploration_type = exploration_type
        self._calls = 0

    def __call__(self, batch: object = None) -> dict[str, torch.Tensor] | None:
        """The mean reward of a frame and the sum of all, or None if no evaluation is due."""
        self._calls += 1
        if (self._calls - 1) % self.record_interval:
            return None
        with set_interaction_type(self.exploration_type), torch.no_grad():
            steps = self.environment.rollout(
                self.record_frames, self.policy_exploration, break_when_any_done=False
            )
        rewards = steps["next", "reward"].float()
        return {"r_evaluation": rewards.mean() / self.frame_skip, "total_r_evaluation": rewards.sum()}
