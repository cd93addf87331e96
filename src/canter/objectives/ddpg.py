"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.record import Key
from canter.objectives.off_policy import ActorCriticLoss, OffPolicyLoss, Transitions, action_for
from canter.objectives.shapes import per_row
from canter.objectives.stages import checked, with_trunk
from canter.objectives.step import Step


class DDPGLoss(OffPolicyLoss):
    """Deep deterministic policy gradient (Lillicrap et al., 2016): "loss_actor" is −Q(s, π(s)).

    "loss_value" is the distance of Q(s, a) from r + γ Q̄(s', π̄(s')). Each row counts by its
    "priority_weight", if the batch has one, and its error is written there as "td_error".

    Args:
        actor_network: writes "action".
        value_network: reads "action" too, and writes "state_action_value".
        loss_function: the distance: "l1", "l2" or "smooth_l1".
        delay_actor: take next actions from a target of the actor.
        delay_value: keep a target Q̄ of the critic.
        separate_losses: keep the critic's term off the weights that it shares with the actor.
        **options: `reduction` and `use_prioritized_weights`.
    """

    default_keys: ClassVar[dict[str, Key]] = ActorCriticLoss.default_keys

    def __init__(
        self,
        actor_network: nn.Module,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        separate_losses: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(loss_function, **options)
        self.actor_network = checked(actor_network, "actor_network")
        self.value_network = with_trunk(checked(value_network, "value_network"), actor_network)
        self.separate_losses = separate_losses
        self.make_targets(actor_network=delay_actor, value_network=delay_value)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._unpack(batch)
        loss_value, diagnostics = self._value_term(seen)
        return TensorDict({"loss_actor": self._actor_term(seen), "loss_value": loss_value, **diagnostics})

    def loss_actor(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's term alone, and its diagnostics, of which there are none."""
        return self._actor_term(self._unpack(batch)), {}

    def loss_value(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critic's term alone, and its diagnostics."""
        return self._value_term(self._unpack(batch))

    def _actor_term(self, seen: Transitions) -> Tensor:
        value = self._value_of_policy(self.actor_network, self.value_network, seen.now, seen.rows.shape)
        return -seen.rows.reduce(value)

    def _value_term(self, seen: Transitions) -> tuple[Tensor, dict[str, Tensor]]:
        rows, frozen = seen.rows, self.actor_network if self.separate_losses else False
        value = seen.now.output(self.value_network, self.tensor_keys.state_action_value, frozen=frozen)
        value = per_row(value, rows.shape, "The critic's value")
        with torch.no_grad():
            actor, critic = self._target("actor_network"), self._target("value_network")
            target = self._returns(seen, self._value_of_policy(actor, critic, seen.following, rows.shape))
            diagnostics = {
                "td_error": (value - target).square(),
                "pred_value": value.detach(),
                "target_value": target,
                "pred_value_max": value.max(),
                "target_value_max": target.max(),
            }
        self._prioritize(seen, diagnostics["td_error"])
        return rows.reduce(self._distance(value - target)), diagnostics

    def _value_of_policy(self, actor: nn.Module, critic: nn.Module, step: Step, rows: Any) -> Tensor:
        keys = self.tensor_keys
        given = action_for(critic, keys.action, step.action(actor, keys.action))
        value = step.output(critic, keys.state_action_value, given, frozen=torch.is_grad_enabled())
        return per_row(value, rows, "The critic's value")
