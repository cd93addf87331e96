"""REINFORCE (Williams, 1992), with the critic as a baseline."""

from dataclasses import dataclass
from typing import Any, Literal

from canter.algorithms.common.on_policy import OnPolicy, OnPolicySettings
from canter.core.record import Record
from canter.objectives import ReinforceLoss

# `FusedPolicyGradient` uses A2C's names for the same two terms.
_NAMES = {"loss_objective": "loss_actor", "loss_critic": "loss_value"}


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(OnPolicySettings):
    num_envs: int = 8
    lr: float = 3e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    rollout_steps: int = 512


class Reinforce(OnPolicy):
    """Returns are Monte Carlo sums. The critic stands in only for what lies past a time limit or the batch."""

    Settings = ReinforceSettings

    def make_loss(self, policy: Any, critic: Any) -> ReinforceLoss:
        return ReinforceLoss(policy, critic, loss_critic_type="l2")

    def fused_options(self) -> dict[str, Any]:
        return {"entropy_coeff": 0.0, "critic_coeff": 1.0}

    def update(self, batch: Record) -> dict[str, float]:
        names = _NAMES.keys() if self.settings.backend == "fused" else _NAMES.values()
        figures = self.learn_once(batch, 1.0, (*names, "grad_norm"))
        return {_NAMES.get(name, name): figure for name, figure in figures.items()}
