"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.objectives.off_policy import ActorCriticLoss, Transitions, action_index
from canter.objectives.shapes import per_row
from canter.objectives.spaces import encoding_of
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
        self.make_targets(qvalue_network=True)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._unpack(batch)
        log_pi, gap = self._log_pi(seen), self._gap(seen)
        terms = {
            "loss_actor": self._actor_term(seen, log_pi, gap),
            "loss_qvalue": self._qvalue_term(seen)[0],
            "loss_value": self._value_term(seen, gap),
            "entropy": -seen.rows.mean(log_pi.detach()),
        }
        return TensorDict(terms)

    def actor_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's term alone, and its diagnostics, of which there are none."""
        seen = self._unpack(batch)
        return self._actor_term(seen, self._log_pi(seen), self._gap(seen)), {}

    def value_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The term of V alone, and its diagnostics, of which there are none."""
        seen = self._unpack(batch)
        return self._value_term(seen, self._gap(seen)), {}

    def qvalue_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' term alone, and each critic's "td_error"."""
        loss, squared = self._qvalue_term(self._unpack(batch))
        return loss, {"td_error": squared}

    def _actor_term(self, seen: Transitions, log_pi: Tensor, gap: Tensor) -> Tensor:
        return -seen.rows.reduce((self.temperature * gap.detach()).exp().clamp(max=_MAX_WEIGHT) * log_pi)

    def _value_term(self, seen: Transitions, gap: Tensor) -> Tensor:
        side = torch.full_like(gap, self.expectile).where(gap > 0, 1 - self.expectile)
        return seen.rows.reduce(side * gap.square())

    def _qvalue_term(self, seen: Transitions) -> tuple[Tensor, Tensor]:
        q = self._logged_q(self.qvalue_network, seen, self._held())
        with torch.no_grad():
            target = self._returns(seen, self._value(seen.following, seen.rows.shape))
        error = q - target
        squared = error.detach().square()
        self._prioritize(seen, squared.amax(0))
        return seen.rows.reduce(self._distance(error).sum(0)), squared

    def _log_pi(self, seen: Transitions) -> Tensor:
        action = read(seen.batch, self.tensor_keys.action)
        return log_prob(seen.now.distribution(self.actor_network), action, seen.rows.shape)

    def _gap(self, seen: Transitions) -> Tensor:
        """u, with the gradient of V."""
        value = self._value(seen.now, seen.rows.shape, self._held())
        with torch.no_grad():
            target_q = self._logged_q(self._target("qvalue_network"), seen).amin(0)
        return target_q - value

    def _logged_q(self, critics: Any, seen: Transitions, frozen: Any = False) -> Tensor:
        """Q(s, a) of the batch's actions, [members, *rows]."""
        return self._q_of(
            critics, seen.now, read(seen.batch, self.tensor_keys.action), seen.rows.shape, frozen
        )

    def _value(self, step: Step, rows: Any, frozen: Any = False) -> Tensor:
        value = step.output(self.value_network, self.tensor_keys.value, frozen=frozen)
        return per_row(value, rows, "The state value")


class DiscreteIQLLoss(IQLLoss):
    """`IQLLoss` for discrete actions, with critics that give the value of every action.

    Args:
        actor_network: a `ProbabilisticActor` with a categorical distribution.
        qvalue_network: critics that write "state_action_value", `[..., actions]`.
        value_network: writes "state_value", V.
        action_space: "categorical", "one_hot" or a spec; by default read from the actions' shape.
        **options: those of `IQLLoss`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        value_network: nn.Module,
        *,
        action_space: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, value_network, **options)
        self.action_space = encoding_of(action_space)

    def _logged_q(self, critics: Any, seen: Transitions, frozen: Any = False) -> Tensor:
        keys = self.tensor_keys
        q = critics.values(seen.now, keys.state_action_value, frozen=frozen)
        index = action_index(read(seen.batch, keys.action), q, seen.rows.shape, self.action_space)
        return q.gather(-1, index.expand(len(q), *index.shape)).squeeze(-1)
