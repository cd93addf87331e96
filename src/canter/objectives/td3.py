"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.objectives.off_policy import ActorCriticLoss, Transitions
from canter.objectives.spaces import as_bound, bounds_of


class TD3Loss(ActorCriticLoss):
    """Twin delayed DDPG (Fujimoto et al., 2018): "loss_actor" is −Q₁(s, π(s)).

    "loss_qvalue" sums each critic's distance from r + γ min Q̄(s', a'), where a' is π̄(s') plus N(0,
    `policy_noise`²) clipped to ±`noise_clip`, kept inside the bounds. Each call draws one `torch.randn` of
    the actions' shape. Each row counts by its "priority_weight", if the batch has one, and its error is
    written there as "td_error".

    Args:
        actor_network: writes "action".
        qvalue_network: critics that write "state_action_value". A list is trained in place. One is a template
            for `num_qvalue_nets` (2): train `loss.qvalue_network.parameters()`, and not its own.
        action_spec: gives the bounds of a'; by default the actor's spec.
        bounds: `(low, high)`, in place of `action_spec`.
        delay_actor: take next actions from a target of the actor.
        delay_qvalue: keep targets Q̄ of the critics. Otherwise Q̄ is Q.
        **options: `num_qvalue_nets`, `loss_function`, `separate_losses`, `reduction` and
            `use_prioritized_weights`.
    """

    min_action: Tensor
    max_action: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        action_spec: Any = None,
        bounds: tuple[Any, Any] | None = None,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        if bounds is None:
            bounds = bounds_of(getattr(actor_network, "spec", None) if action_spec is None else action_spec)
        elif action_spec is not None:
            raise UsageError("Give TD3Loss either action_spec or bounds, not both.")
        if bounds is None:
            raise UsageError(
                "TD3Loss needs the actions' limits. Pass a Bounded action_spec, or bounds=(low, high)."
            )
        self.register_buffer("min_action", as_bound(bounds[0]).to(self._device()))
        self.register_buffer("max_action", as_bound(bounds[1]).to(self._device()))
        self.policy_noise, self.noise_clip = policy_noise, noise_clip
        self.make_targets(actor_network=delay_actor, qvalue_network=delay_qvalue)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._unpack(batch)
        (loss_actor, of_actor), (loss_qvalue, of_critics) = self._actor_term(seen), self._qvalue_term(seen)
        del of_critics["td_error"]
        return TensorDict({"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **of_actor, **of_critics})

    def actor_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's term alone, for the updates on which the actor is trained, and its diagnostics."""
        return self._actor_term(self._unpack(batch))

    def value_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' term alone, and its diagnostics."""
        return self._qvalue_term(self._unpack(batch))

    def _actor_term(self, seen: Transitions) -> tuple[Tensor, dict[str, Tensor]]:
        action = seen.now.action(self.actor_network, self.tensor_keys.action)
        q = self._q_of(self.qvalue_network, seen.now, action, seen.rows.shape, frozen=True, members=slice(1))
        return -seen.rows.reduce(q[0]), {"state_action_value_actor": q.detach()}

    def _qvalue_term(self, seen: Transitions) -> tuple[Tensor, dict[str, Tensor]]:
        rows, q = seen.rows.shape, self._q(seen)
        with torch.no_grad():
            action = seen.following.action(self._target("actor_network"), self.tensor_keys.action)
            noise = (torch.randn_like(action) * self.policy_noise).clamp(-self.noise_clip, self.noise_clip)
            action = (action + noise).clamp(self.min_action, self.max_action).to(action.dtype)
            next_value = self._q_of(self._target("qvalue_network"), seen.following, action, rows).amin(0)
            target = self._returns(seen, next_value)
        error = q - target
        squared = error.detach().square()
        self._prioritize(seen, squared.amax(0))
        values = {"next_state_value": next_value, "pred_value": q.detach(), "target_value": target}
        return seen.rows.reduce(self._distance(error).sum(0)), {"td_error": squared, **values}
