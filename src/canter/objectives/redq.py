"""Randomised ensembled double Q-learning (Chen et al., 2021)."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.objectives.off_policy import Transitions
from canter.objectives.soft import ContinuousSoftLoss, draw


class REDQLoss(ContinuousSoftLoss):
    """Randomised ensembled double Q-learning (Chen et al., 2021): `SACLoss` on many critics.

    "loss_actor" is α log π(a|s) − Q(s, a); it and "loss_qvalue" average over the critics. Each call draws a,
    then a', then the critics of the next value by `torch.randperm`.

    Args:
        actor_network: a `ProbabilisticActor` whose distribution has `rsample`.
        qvalue_network: critics that write "state_action_value". A list is trained in place. One is a template
            for `num_qvalue_nets` (10): train `loss.qvalue_network.parameters()`, and not its own.
        sub_sample_len: the critics, picked at random, over which the next value takes its minimum.
        min_alpha: the least α.
        max_alpha: the largest α.
        delay_qvalue: keep targets Q̄ of the critics. Otherwise Q̄ is Q.
        **options: those of `SACLoss`.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **ContinuousSoftLoss.default_keys,
        "sample_log_prob": "action_log_prob",
    }
    _default_ensemble_size = 10

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        sub_sample_len: int = 2,
        min_alpha: float | None = 0.1,
        max_alpha: float | None = 10.0,
        delay_qvalue: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, min_alpha=min_alpha, max_alpha=max_alpha, **options)
        if sub_sample_len < 1:
            raise UsageError(f"sub_sample_len must be 1 or more, not {sub_sample_len}.")
        self.sub_sample_len = min(sub_sample_len, self.num_qvalue_nets)
        self.make_targets(qvalue_network=delay_qvalue)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen, alpha = self._unpack(batch), self.alpha
        rows = seen.rows
        action, log_pi = draw(self.actor_network, seen.now, rows.shape)
        q = self._q_of(self.qvalue_network, seen.now, action, rows.shape, frozen=True)
        loss_qvalue, diagnostics = self._qvalue_term(seen, alpha)
        terms = {
            "loss_actor": rows.reduce(alpha * log_pi - q),
            "loss_qvalue": loss_qvalue,
            "state_action_value_actor": q.detach(),
            "action_log_prob_actor": log_pi.detach(),
            **self._alpha_terms(rows, alpha, log_pi, self._entropy_goal(action, rows)),
            **diagnostics,
        }
        return TensorDict(terms)

    def qvalue_loss(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' term alone, for the many updates between two of the actor, and its diagnostics."""
        return self._qvalue_term(self._unpack(batch), self.alpha)

    def _qvalue_term(self, seen: Transitions, alpha: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        rows = seen.rows.shape
        with torch.no_grad():
            action, log_pi = draw(self.actor_network, seen.following, rows)
            picked = torch.randperm(self.num_qvalue_nets, device=action.device)[: self.sub_sample_len]
            next_q = self._q_of(self._target("qvalue_network"), seen.following, action, rows, members=picked)
            next_value = next_q.amin(0) - alpha * log_pi
            target = self._returns(seen, next_value)
        error = self._q(seen) - target
        self._prioritize(seen, error.detach().square().amax(0))
        diagnostics = {"next.state_value": next_value, "target_value": target}
        return seen.rows.reduce(self._distance(error)), diagnostics
