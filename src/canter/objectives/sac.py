"""Soft actor-critic, for continuous actions and for discrete ones."""

import math
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.objectives.off_policy import OffPolicyLoss, Transitions, action_index
from canter.objectives.shapes import ShapeError
from canter.objectives.soft import ContinuousSoftLoss, SoftLoss, draw
from canter.objectives.spaces import action_leaf, encoding_of
from canter.objectives.step import Step, read


class SACLoss(ContinuousSoftLoss):
    """Soft actor-critic (Haarnoja et al., 2018): "loss_actor" is α log π(a|s) − min Q(s, a) for a ~ π.

    "loss_qvalue" sums each critic's distance from r + γ (min Q̄(s', a') − α log π(a'|s')), and "loss_alpha"
    moves α until the entropy meets its target. Each call draws a, and then a'. Each row counts by its
    "priority_weight", if the batch has one, and its error is written there as "td_error".

    Args:
        actor_network: a `ProbabilisticActor` whose distribution has `rsample`.
        qvalue_network: critics that write "state_action_value". A list is trained in place. One is a template
            for `num_qvalue_nets` (2): train `loss.qvalue_network.parameters()`, and not its own.
        delay_actor: take next actions from a target of the actor.
        delay_qvalue: keep targets Q̄ of the critics. Otherwise Q̄ is Q.
        **options: for α, `alpha_init`, `min_alpha`, `max_alpha`, `fixed_alpha` and `target_entropy`, which is
            by default minus the number of elements of an action. Also `action_spec`, `num_qvalue_nets`,
            `loss_function`, `separate_losses`, `reduction` and `use_prioritized_weights`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        self.make_targets(actor_network=delay_actor, qvalue_network=delay_qvalue)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen, alpha = self._unpack(batch), self.alpha
        rows = seen.rows
        action, log_pi = draw(self.actor_network, seen.now, rows.shape)
        q = self._q_of(self.qvalue_network, seen.now, action, rows.shape, frozen=True)
        terms = {
            "loss_actor": rows.reduce(alpha * log_pi - q.min(0).values),
            "loss_qvalue": self._qvalue_term(seen, alpha),
            **self._alpha_terms(rows, alpha, log_pi, self._entropy_goal(action, rows)),
        }
        return TensorDict(terms)

    def _qvalue_term(self, seen: Transitions, alpha: Tensor) -> Tensor:
        rows = seen.rows.shape
        with torch.no_grad():
            action, log_pi = draw(self._target("actor_network"), seen.following, rows)
            next_q = self._q_of(self._target("qvalue_network"), seen.following, action, rows)
            target = self._returns(seen, next_q.amin(0) - alpha * log_pi)
        error = self._q(seen) - target
        self._prioritize(seen, error.detach().abs().amax(0))
        return seen.rows.reduce(self._distance(error).sum(0))


class DiscreteSACLoss(SoftLoss):
    """`SACLoss` for discrete actions, with exact expectations over them (Christodoulou, 2019).

    It returns "loss_actor", "loss_qvalue" and "loss_alpha".

    Args:
        actor_network: a `ProbabilisticActor` with a categorical distribution.
        qvalue_network: critics that write "action_value". A list is trained in place. One is a template for
            `num_qvalue_nets` (2): train `loss.qvalue_network.parameters()`, and not its own.
        action_space: "categorical", "one_hot" or a spec; by default read from the actions' shape.
        num_actions: by default that of the spec, or of the actor's logits.
        target_entropy_weight: the automatic target entropy is this times the log of the number of actions;
            where the distribution has a mask, of the legal ones.
        delay_qvalue: keep targets Q̄ of the critics. Otherwise Q̄ is Q.
        **options: those of `SACLoss`, but for `action_spec`.
    """

    default_keys: ClassVar[dict[str, Key]] = {**OffPolicyLoss.default_keys, "action_value": "action_value"}

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        action_space: Any = None,
        num_actions: int | None = None,
        target_entropy_weight: float = 0.98,
        delay_qvalue: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        self.action_space = encoding_of(action_space)
        self.num_actions = num_actions or getattr(action_leaf(action_space, "action")[0], "n", None)
        self.target_entropy_weight = target_entropy_weight
        self.make_targets(qvalue_network=delay_qvalue)

    @property
    def target_entropy(self) -> Tensor:
        """The target where all actions are legal."""
        if self._given_entropy is not None:
            return torch.tensor(self._given_entropy)
        if self.num_actions is None:
            raise UsageError("The target entropy depends on the number of actions. Pass num_actions.")
        return torch.tensor(self.target_entropy_weight * math.log(self.num_actions))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen, alpha = self._unpack(batch), self.alpha
        rows = seen.rows
        pi, log_pi, legal = self._policy(seen.now)
        q = self._all_q(self.qvalue_network, seen.now, pi, rows.shape, self._held())
        action = action_index(read(batch, self.tensor_keys.action), q, rows.shape, self.action_space)
        with torch.no_grad():
            next_pi, next_log_pi, next_legal = self._policy(seen.following)
            next_q = self._all_q(self._target("qvalue_network"), seen.following, next_pi, rows.shape)
            next_value = (next_pi * (next_q.amin(0).where(next_legal, 0) - alpha * next_log_pi)).sum(-1)
            target = self._returns(seen, next_value)
        error = q.gather(-1, action.expand(q.shape[0], *action.shape)).squeeze(-1) - target
        self._prioritize(seen, error.detach().abs().amax(0))

        mean_log_pi, mean_q = (pi * log_pi).sum(-1), (pi * q.detach().amin(0).where(legal, 0)).sum(-1)
        goal: Any = self._given_entropy
        if goal is None:
            goal = self.target_entropy_weight * legal.sum(-1, dtype=pi.dtype).log()
        terms = {
            "loss_actor": rows.reduce(alpha * mean_log_pi - mean_q),
            "loss_qvalue": rows.reduce(self._distance(error).sum(0)),
            **self._alpha_terms(rows, alpha, mean_log_pi, goal),
        }
        return TensorDict(terms)

    def _policy(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """π(·|s), its log (0 for an illegal action) and which actions are legal."""
        policy = step.distribution(self.actor_network)
        if not hasattr(policy, "logits"):
            raise UsageError(f"DiscreteSACLoss needs a categorical policy, not a {type(policy).__name__}.")
        log_pi = policy.logits
        legal = log_pi > torch.finfo(log_pi.dtype).min / 2
        return log_pi.exp(), log_pi.where(legal, 0), legal

    def _all_q(self, critics: Any, step: Step, pi: Tensor, rows: Any, frozen: Any = False) -> Tensor:
        q = critics.values(step, self.tensor_keys.action_value, frozen=frozen)
        expected = (*rows, self.num_actions or pi.shape[-1])
        if q.shape[1:] != expected or pi.shape != expected:
            raise ShapeError(
                f"The action values {list(q.shape[1:])} and the policy's logits {list(pi.shape)} must both "
                f"have shape {list(expected)}: that of the rows, and the number of actions."
            )
        return q
