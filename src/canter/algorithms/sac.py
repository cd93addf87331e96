"""Soft actor-critic (Haarnoja et al., 2018), and its form for discrete actions (Christodoulou, 2019)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.algorithms.common.actor_critic import SoftActorCritic, SoftSettings
from canter.algorithms.common.off_policy import OffPolicy, OffPolicySettings
from canter.algorithms.common.options import setting
from canter.algorithms.common.replay_learner import Gradients
from canter.fused.acting import choose
from canter.fused.q_learning import FusedDiscreteSAC
from canter.fused.squashing import TanhNormalPolicy, Temperature, tanh_normal
from canter.objectives import DiscreteSACLoss, SACLoss


@dataclass(frozen=True, kw_only=True)
class SACSettings(OffPolicySettings, SoftSettings):
    target_entropy_weight: float = setting(
        0.5, "for discrete actions, the default target as a share of the most entropy", at_least=0, below=1
    )


class SAC(OffPolicy, SoftActorCritic):
    Settings = SACSettings
    settings: SACSettings
    squares_errors = False

    def make_actor_critic_loss(self, policy: Any, critics: list[Any]) -> SACLoss | DiscreteSACLoss:
        if not self.task.interface.actions.discrete:
            return SACLoss(policy, critics, **self.soft_options())
        weight = self.settings.target_entropy_weight
        return DiscreteSACLoss(
            policy, critics, action_space="categorical", target_entropy_weight=weight, **self.soft_options()
        )

    def fused_gradients(self) -> Gradients:
        settings, head = self.settings, self.actor.head
        temperature = Temperature(self.loss.log_alpha, settings.target_entropy)
        if not self.task.interface.actions.discrete:
            return self.fuse(TanhNormalPolicy(head, temperature), judges="least")
        return FusedDiscreteSAC(
            head,
            self.critics,
            [self.target_of(critic) for critic in self.critics],
            settings.gamma,
            settings.loss_function,
            temperature,
            settings.target_entropy_weight,
        )

    def explore(self, output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        actions = self.task.interface.actions
        if actions.discrete:
            return choose(output, mask, self.rng.random(len(output)))[0]
        return tanh_normal(output, self.rng.standard_normal((len(output), actions.size), np.float32))[0]
