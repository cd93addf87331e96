"""The plain policy gradient, with and without an entropy bonus."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import nn

from canter.objectives.on_policy import EntropyRegularizedLoss, OnPolicyLoss


class A2CLoss(EntropyRegularizedLoss):
    """Advantage actor-critic (Mnih et al., 2016): "loss_objective" is −A log π(a|s).

    The batch's "advantage" A and "value_target" are used if it has them, and are otherwise estimated, by
    default with GAE.

    Args:
        actor_network: a `ProbabilisticActor`.
        critic_network: writes "state_value". Without one, the batch must hold the "advantage".
        entropy_bonus: add "loss_entropy", which is −`entropy_coeff` (0.01) times the policy's entropy.
        samples_mc_entropy: the draws that estimate an entropy which has no closed form.
        critic_coeff: scales "loss_critic"; by default 1.
        **options: `loss_critic_type`, `clip_value`, `separate_losses` and `reduction`.
    """

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._evaluate(batch)
        objective = -seen.rows.reduce(seen.log_prob * seen.advantage)
        return TensorDict({"loss_objective": objective, **self._entropy_and_critic_terms(batch, seen)})


class ReinforceLoss(OnPolicyLoss):
    """REINFORCE with a baseline (Williams, 1992): "loss_actor" is −A log π(a|s), and "loss_value" fits V.

    The batch's "advantage" A and "value_target" are used if it has them, and are otherwise estimated, by
    default with GAE.

    Args:
        actor_network: a `ProbabilisticActor`.
        critic_network: writes "state_value". Without one, the batch must hold the "advantage".
        delay_value: estimate next values with a target of the critic.
        **options: `loss_critic_type`, `clip_value`, `separate_losses` and `reduction`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        delay_value: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        self.make_targets(critic_network=delay_value and critic_network is not None)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._evaluate(batch)
        objective = -seen.rows.reduce(seen.log_prob * seen.advantage)
        return TensorDict({"loss_actor": objective, **self._critic_terms(batch, seen, "loss_value")})
