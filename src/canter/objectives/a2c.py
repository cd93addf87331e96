"""The plain policy gradient, with and without an entropy bonus."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import nn

from canter.objectives.on_policy import EntropyRegularizedLoss, OnPolicyLoss


class A2CLoss(EntropyRegularizedLoss):
    """Advantage actor-critic (Mnih et al., 2016): "loss_objective" is −A log π(a|s)."""

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._evaluate(batch)
        objective = -seen.rows.reduce(seen.log_prob * seen.advantage)
        return TensorDict({"loss_objective": objective, **self._entropy_and_critic_terms(batch, seen)})


class ReinforceLoss(OnPolicyLoss):
    """REINFORCE with a baseline (Williams, 1992): "loss_actor" is −A log π(a|s), and "loss_value" fits V.

    Without a critic, put the returns into the batch as its "advantage".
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
        self._make_targets(critic_network=delay_value and critic_network is not None)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._evaluate(batch)
        objective = -seen.rows.reduce(seen.log_prob * seen.advantage)
        return TensorDict({"loss_actor": objective, **self._critic_terms(batch, seen, "loss_value")})
