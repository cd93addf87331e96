"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), with Adam."""

from dataclasses import dataclass
from typing import Any, Literal

from canter.algorithms.common.on_policy import OnPolicy, OnPolicySettings
from canter.algorithms.common.options import setting
from canter.core.record import Record
from canter.objectives import A2CLoss


@dataclass(frozen=True, kw_only=True)
class A2CSettings(OnPolicySettings):
    frames: int = 500_000
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    rollout_steps: int = 8
    normalize_advantage: bool = False
    gae_lambda: float = setting(
        1.0, "λ of the advantage estimate; 1 gives n-step returns", at_least=0, at_most=1
    )
    critic_coeff: float = setting(0.5, "weight of the critic's loss", at_least=0)
    entropy_coeff: float = setting(0.001, "weight of the entropy bonus", at_least=0)


class A2C(OnPolicy):
    Settings = A2CSettings
    settings: A2CSettings

    def make_loss(self, policy: Any, critic: Any) -> A2CLoss:
        return A2CLoss(policy, critic, loss_critic_type="l2", **self.fused_options())

    def fused_options(self) -> dict[str, Any]:
        return {"entropy_coeff": self.settings.entropy_coeff, "critic_coeff": self.settings.critic_coeff}

    def update(self, batch: Record) -> dict[str, float]:
        return self.learn_once(
            batch, self.settings.gae_lambda, ("loss_objective", "loss_critic", "entropy", "grad_norm")
        )
