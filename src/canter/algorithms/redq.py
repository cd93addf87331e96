"""Randomised ensembled double Q-learning (Chen et al., 2021): SAC with many critics and many updates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from canter.algorithms.common.actor_critic import SoftActorCritic, SoftSettings
from canter.algorithms.common.off_policy import OffPolicy, OffPolicySettings
from canter.algorithms.common.options import setting
from canter.algorithms.common.replay_learner import Gradients
from canter.core.errors import UsageError
from canter.fused.squashing import TanhNormalPolicy, Temperature, tanh_normal
from canter.objectives import REDQLoss

_FIGURES = ("loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy")


@dataclass(frozen=True, kw_only=True)
class REDQSettings(OffPolicySettings, SoftSettings):
    frames: int = 30_000
    updates_per_frame: float = 10.0
    num_critics: int = 10
    target_critics: int = setting(
        2, "critics, drawn anew for each update, whose least value is the target", at_least=1
    )
    policy_delay: int | None = setting(
        None, "updates of the critics for each of the actor; by default those of one frame", at_least=1
    )


class REDQ(OffPolicy, SoftActorCritic):
    Settings = REDQSettings
    settings: REDQSettings

    @classmethod
    def reconciled(cls, settings: REDQSettings, given: Mapping[str, Any]) -> REDQSettings:
        if given.get("target_critics", 0) > settings.num_critics:
            raise UsageError(
                f"--target-critics {settings.target_critics} is more than --num-critics {settings.num_critics}."
            )
        settings = replace(settings, target_critics=min(settings.target_critics, settings.num_critics))
        return super().reconciled(settings, given)

    @property
    def policy_delay(self) -> int:
        return self.settings.policy_delay or max(round(self.settings.updates_per_frame), 1)

    def make_actor_critic_loss(self, policy: Any, critics: list[Any]) -> REDQLoss:
        return REDQLoss(policy, critics, sub_sample_len=self.settings.target_critics, **self.soft_options())

    def terms(self, batch: Any, trains_actor: bool) -> dict[str, Any]:
        if not trains_actor:
            return {"loss_qvalue": self.loss.qvalue_loss(batch)[0]}
        terms = self.loss(batch)
        return {name: terms[name] for name in _FIGURES}

    def fused_gradients(self) -> Gradients:
        policy = TanhNormalPolicy(
            self.actor.head, Temperature(self.loss.log_alpha, self.settings.target_entropy)
        )
        return self.fuse(policy, judges="mean", subset=self.settings.target_critics)

    def explore(self, output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        shape = (len(output), self.task.interface.actions.size)
        return tanh_normal(output, self.rng.standard_normal(shape, np.float32))[0]
