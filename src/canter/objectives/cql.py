"""Conservative Q-learning for continuous actions (Kumar et al., 2020)."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.objectives.base import Rows
from canter.objectives.off_policy import Transitions
from canter.objectives.soft import ContinuousSoftLoss, draw, draw_from
from canter.objectives.spaces import as_bound, bounds_of
from canter.objectives.stages import flattened
from canter.objectives.statistics import log_prob
from canter.objectives.step import read

_MAX_ALPHA_PRIME = 1e6


class CQLLoss(ContinuousSoftLoss):
    """Conservative Q-learning (Kumar et al., 2020): the terms of `SACLoss`, and a penalty for unseen actions.

    "loss_cql" is the sum over critics of w (τ log Σ exp((Q(s, ã) − log p(ã)) / τ) − Q(s, a)).
    "loss_actor_bc", α log π − log π(a|s), clones the data's actions: the paper trains by it in place of
    "loss_actor" at first.

    Args:
        actor_network: a `ProbabilisticActor` whose distribution has `rsample`.
        qvalue_network: critics that write "state_action_value". A list is trained in place. One is a template
            for `num_qvalue_nets` (2): train `loss.qvalue_network.parameters()`, and not its own.
        temperature: τ.
        min_q_weight: w.
        max_q_backup: value s' by each critic's best of `num_random` actions.
        deterministic_backup: leave −α log π(a'|s') out of the next value, min Q̄(s', a').
        num_random: the ã drawn from each of π(·|s), π(·|s') and the uniform distribution on the bounds.
        with_lagrange: scale the penalty's excess over `lagrange_thresh` by a multiplier, which
            "loss_alpha_prime" learns.
        delay_actor: take next actions from a target of the actor.
        delay_qvalue: keep targets Q̄ of the critics. Otherwise Q̄ is Q.
        **options: those of `SACLoss`.
    """

    min_action: Tensor
    max_action: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        if num_random < 1 or not temperature > 0:
            raise UsageError(
                f"num_random and temperature must be above 0, not {num_random} and {temperature}."
            )
        of_policy = getattr(flattened(actor_network)[-1], "distribution_kwargs", {})
        bounds = bounds_of(self._action_spec) or (of_policy.get("low", -1), of_policy.get("high", 1))
        low, high = (as_bound(bound).to(self._device()) for bound in bounds)
        bounded = (high - low).isfinite()
        self.register_buffer("min_action", low.where(bounded, -1))
        self.register_buffer("max_action", high.where(bounded, 1))
        self.temperature, self.min_q_weight, self.num_random = temperature, min_q_weight, num_random
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self.with_lagrange, self.lagrange_thresh = with_lagrange, lagrange_thresh
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros((), device=self._device()))
        self.make_targets(actor_network=delay_actor, qvalue_network=delay_qvalue)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen, alpha = self._unpack(batch), self.alpha
        rows, policy = seen.rows, seen.now.distribution(self.actor_network)
        action, log_pi = draw_from(policy, rows.shape)
        policy_q = self._q_of(self.qvalue_network, seen.now, action, rows.shape, frozen=True).min(0).values
        cloning = log_prob(policy, read(batch, self.tensor_keys.action), rows.shape)
        q = self._q(seen)
        error = q - self._backup(seen, alpha)
        self._prioritize(seen, error.detach().square().amax(0))
        terms = {
            "loss_actor": rows.reduce(alpha * log_pi - policy_q),
            "loss_actor_bc": rows.reduce(alpha * log_pi - cloning),
            "loss_qvalue": rows.reduce(self._distance(error).sum(0)),
            **self._penalty_terms(rows, self.min_q_weight * (self._soft_maximum(seen, action) - q)),
            **self._alpha_terms(rows, alpha, log_pi, self._entropy_goal(action, rows)),
        }
        return TensorDict(terms)

    @torch.no_grad()
    def _backup(self, seen: Transitions, alpha: Tensor) -> Tensor:
        rows, following = seen.rows.shape, seen.following
        actor, critics = self._target("actor_network"), self._target("qvalue_network")
        if self.max_q_backup:
            actions, log_pi = draw(actor, following, rows, (self.num_random,))
            q = self._q_of(critics, following.repeated(self.num_random), actions, log_pi.shape)
            return self._returns(seen, q.amax(1).amin(0))
        action, log_pi = draw(actor, following, rows)
        q = self._q_of(critics, following, action, rows).amin(0)
        return self._returns(seen, q if self.deterministic_backup else q - alpha * log_pi)

    def _soft_maximum(self, seen: Transitions, like: Tensor) -> Tensor:
        """τ log Σ exp((Q − log p) / τ) over the proposed actions, [members, *rows]."""
        rows, times = seen.rows.shape, (self.num_random,)
        with torch.no_grad():
            low, high = self.min_action.to(like.dtype), self.max_action.to(like.dtype)
            uniform = low + (high - low) * torch.rand(
                (*times, *like.shape), dtype=like.dtype, device=like.device
            )
            log_uniform = -(high - low).log().expand_as(uniform).reshape((*times, *rows, -1)).sum(-1)
            current, log_current = draw(self.actor_network, seen.now, rows, times)
            following, log_following = draw(self.actor_network, seen.following, rows, times)
            # After a termination the next observation may be anything, even NaN.
            following, log_following = following.nan_to_num(), log_following.nan_to_num(nan=torch.inf)
            actions = torch.cat([uniform, current, following])
            log_p = torch.cat([log_uniform, log_current, log_following])
        q = self._q_of(
            self.qvalue_network, seen.now.repeated(len(actions)), actions, log_p.shape, self._held()
        )
        return ((q - log_p) / self.temperature).logsumexp(1) * self.temperature

    def _penalty_terms(self, rows: Rows, penalty: Tensor) -> dict[str, Tensor]:
        if not self.with_lagrange:
            return {"loss_cql": rows.reduce(penalty.sum(0))}
        multiplier = self.log_alpha_prime.exp().clamp(max=_MAX_ALPHA_PRIME)
        excess = penalty - self.lagrange_thresh
        return {
            "loss_cql": multiplier.detach() * rows.reduce(excess.sum(0)),
            "loss_alpha_prime": -multiplier * rows.reduce(excess.detach().mean(0)),
        }
