"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.objectives.off_policy import ActorCriticLoss
from canter.objectives.shapes import per_row
from canter.objectives.stages import checked, with_trunk
from canter.objectives.statistics import log_prob
from canter.objectives.step import Step, read

_MAX_WEIGHT = 100.0


class IQLLoss(ActorCriticLoss):
    """Implicit Q-learning (Kostrikov et al., 2022), from the differences u = min Q̄(s, a) − V(s).

    "loss_value" is |`expectile` − 1(u < 0)| u², and "loss_actor" is −min(exp(`temperature` u), 100) log
    π(a|s). "loss_qvalue" sums each critic's distance from r + γ V(s'). Each row counts by its
    "priority_weight", if the batch has one, and its error is written there as "td_error".

    Args:
        actor_network: a `ProbabilisticActor`. No action is drawn, so any distribution will do.
        qvalue_network: critics that write "state_action_value". A list is trained in place. One is a template
            for `num_qvalue_nets` (2): train `loss.qvalue_network.parameters()`, and not its own.
        value_network: writes "state_value", V.
        temperature: how sharply the actor prefers actions of high u.
        expectile: above 0.5, V leans towards the values of the best actions.
        **options: `num_qvalue_nets`, `loss_function`, `separate_losses`, `reduction` and
            `use_prioritized_weights`.
    """

    default_keys: ClassVar[dict[str, Key]] = {**ActorCriticLoss.default_keys, "value": "state_value"}

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        value_network: nn.Module,
        *,
        temperature: float = 1.0,
        expectile: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        if not 0 < expectile < 1:
            raise UsageError(f"expectile must be between 0 and 1, not {expectile}.")
        self.value_network = with_trunk(checked(value_network, "value_network"), actor_network)
        self.temperature, self.expectile = temperature, expectile
        self._make_targets(qvalue_network=True)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._unpack(batch)
        rows, action = seen.rows, read(batch, self.tensor_keys.action)
        log_pi = log_prob(seen.now.distribution(self.actor_network), action, rows.shape)
        value, q = self._value(seen.now, rows.shape, self._held()), self._q(seen)
        with torch.no_grad():
            target_q = self._q_of(self._target("qvalue_network"), seen.now, action, rows.shape).amin(0)
            target = self._returns(seen, self._value(seen.following, rows.shape))
            weight = (self.temperature * (target_q - value)).exp().clamp(max=_MAX_WEIGHT)
            side = torch.full_like(value, self.expectile).where(target_q > value, 1 - self.expectile)
        error = q - target
        self._prioritize(seen, error.detach().square().amax(0))
        terms = {
            "loss_actor": -rows.reduce(weight * log_pi),
            "loss_qvalue": rows.reduce(self._distance(error).sum(0)),
            "loss_value": rows.reduce(side * (target_q - value).square()),
            "entropy": -rows.mean(log_pi.detach()),
        }
        return TensorDict(terms)

    def _value(self, step: Step, rows: Any, frozen: Any = False) -> Tensor:
        value = step.output(self.value_network, self.tensor_keys.value, frozen=frozen)
        return per_row(value, rows, "The state value")
