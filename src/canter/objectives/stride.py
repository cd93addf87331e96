"""The losses of stride, whose critics learn values by classification."""

import math
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.modules import ValueBins
from canter.modules.categorical import legal_or_all
from canter.objectives.off_policy import OffPolicyLoss, Transitions, action_for, action_index
from canter.objectives.shapes import ShapeError
from canter.objectives.soft import ContinuousSoftLoss, draw
from canter.objectives.stages import checked
from canter.objectives.step import Step, read

_NO_DISTANCE = "A categorical critic learns by cross-entropy, so it takes no loss_function."


class StrideLoss(ContinuousSoftLoss):
    """Soft actor-critic with categorical critics, for continuous actions.

    "loss_qvalue" sums each critic's cross-entropy to r + γ Q̄(s', a'), which holds no entropy bonus, so that values
    stay within the bins. "loss_actor" is α log π(a|s) − Q(s, a), and "loss_alpha" moves α until the entropy
    of the next actions meets its target. Each call draws a', and then a.

    Args:
        actor_network: a `ProbabilisticActor` whose distribution has `rsample`.
        qvalue_network: critics that write one logit for each bin as "state_action_value", as for `SACLoss`.
        bins: what the logits mean; by default `ValueBins()`, for returns that are scaled to about ±1.
        pessimism: Q is the mean of the critics at 0, and the least of them at 1.
        **options: those of `SACLoss`, but for `loss_function` and the delays. By default, the target entropy is
            that of a Gaussian with a deviation of 0.15 in each element of the action.
    """

    _entropy_of_element = 0.5 * math.log(2 * math.pi * math.e * 0.15**2)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        bins: ValueBins | None = None,
        pessimism: float = 1.0,
        **options: Any,
    ) -> None:
        if "loss_function" in options:
            raise UsageError(_NO_DISTANCE)
        if not 0 <= pessimism <= 1:
            raise UsageError(f"pessimism must be between 0 and 1, not {pessimism!r}.")
        super().__init__(actor_network, qvalue_network, **options)
        self.bins, self.pessimism = bins or ValueBins().to(self._device()), pessimism
        self.make_targets(qvalue_network=True)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen, alpha, critics = self._unpack(batch), self.alpha, self.qvalue_network
        rows = seen.rows
        with torch.no_grad():
            next_action, next_log_pi = draw(self.actor_network, seen.following, rows.shape)
            next_q = self._judged(self._target("qvalue_network"), seen.following, next_action, rows.shape)
            target = self._returns(seen, next_q)
        logits = critics.values(seen.now, self.tensor_keys.state_action_value, frozen=self._held())
        _require_shape(logits.shape[1:], (*rows.shape, self.bins.count))
        self._prioritize(seen, (self.bins(logits.detach()) - target).abs().amax(0))
        action, log_pi = draw(self.actor_network, seen.now, rows.shape)
        terms = {
            "loss_qvalue": rows.reduce(self.bins.cross_entropy(logits, target).sum(0)),
            "loss_actor": rows.reduce(alpha * log_pi - self._judged(critics, seen.now, action, rows.shape)),
            "target_value": rows.mean(target),
            **self._alpha_terms(rows, alpha, next_log_pi, self._entropy_goal(action, rows)),
        }
        return TensorDict(terms)

    def _judged(self, critics: Any, step: Step, action: Tensor, rows: Any) -> Tensor:
        """Q(s, `action`), through which gradients reach the action alone."""
        keys = self.tensor_keys
        logits = critics.values(step, keys.state_action_value, action_for(critics, keys.action, action), True)
        _require_shape(logits.shape[1:], (*rows, self.bins.count))
        values = self.bins(logits)
        return values.mean(0).lerp(values.min(0).values, self.pessimism)


class DiscreteStrideLoss(OffPolicyLoss):
    """Double Q-learning with a categorical critic: "loss" is the cross-entropy to r + γ Q̄(s', argmax Q(s', ·)).

    Where the batch has a next "action_mask", the best action is sought among the legal ones.

    Args:
        value_network: writes "action_logits", `[..., actions, bins]`.
        bins: what the logits mean; by default `ValueBins()`, for returns that are scaled to about ±1.
        **options: `reduction` and `use_prioritized_weights`, as for `DQNLoss`.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **OffPolicyLoss.default_keys,
        "action_logits": "action_logits",
        "action_mask": "action_mask",
    }

    def __init__(self, value_network: nn.Module, *, bins: ValueBins | None = None, **options: Any) -> None:
        if "loss_function" in options:
            raise UsageError(_NO_DISTANCE)
        super().__init__("l2", **options)
        self.value_network = checked(value_network, "value_network")
        self.bins = bins or ValueBins().to(self._device())
        self.make_targets(value_network=True)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen, keys = self._unpack(batch), self.tensor_keys
        rows, logits = seen.rows, seen.now.output(self.value_network, keys.action_logits)
        _require_shape(logits.shape, (*rows.shape, *logits.shape[-2:-1], self.bins.count))
        with torch.no_grad():
            target = self._returns(seen, self._next_value(seen))
        taken = _of_action(logits, action_index(read(batch, keys.action), logits[..., 0], rows.shape, None))
        self._prioritize(seen, (self.bins(taken.detach()) - target).abs())
        terms = {
            "loss": rows.reduce(self.bins.cross_entropy(taken, target)),
            "target_value": rows.mean(target),
        }
        return TensorDict(terms)

    def _next_value(self, seen: Transitions) -> Tensor:
        step, keys = seen.following, self.tensor_keys
        values = self.bins(step.output(self.value_network, keys.action_logits))
        if (mask := step.data.get(keys.action_mask, None)) is not None:
            values = values.masked_fill(~legal_or_all(mask, values.shape), -torch.inf)
        logits = step.output(self._target("value_network"), keys.action_logits)
        return self.bins(_of_action(logits, values.argmax(-1, keepdim=True)))


def _of_action(logits: Tensor, index: Tensor) -> Tensor:
    """`[*rows, actions, bins]` and `[*rows, 1]` to `[*rows, bins]`."""
    return logits.gather(-2, index.unsqueeze(-1).expand(*index.shape, logits.shape[-1])).squeeze(-2)


def _require_shape(found: Any, wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise ShapeError(
            f"A critic's logits have shape {list(found)}, but the reward and the bins call for {list(wanted)}."
        )
