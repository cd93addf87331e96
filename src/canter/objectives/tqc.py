"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import next_key
from canter.objectives.base import ValueEstimators
from canter.objectives.off_policy import Transitions, action_for
from canter.objectives.shapes import ShapeError
from canter.objectives.soft import ContinuousSoftLoss, draw
from canter.objectives.step import Step, read


class TQCLoss(ContinuousSoftLoss):
    """Truncated quantile critics (Kuznetsov et al., 2020): `SACLoss` with critics that give quantiles of the return.

    The quantiles of all target critics at (s', a') are pooled, and the highest are dropped. "loss_qvalue" sums each
    critic's mean quantile Huber loss against r + γ (z − α log π(a'|s')) for the remaining z. The actor follows
    the mean of all quantiles. Each call draws a', and then a.

    Args:
        actor_network: a `ProbabilisticActor` whose distribution has `rsample`.
        qvalue_network: critics that write "state_action_value", `[..., quantiles]`. A list is trained in place. One
            is a template for `num_qvalue_nets` (5): train `loss.qvalue_network.parameters()`, and not its own.
        top_quantiles_to_drop_per_net: this many times the number of critics are dropped.
        delay_qvalue: keep targets of the critics.
        **options: those of `SACLoss`, but for `loss_function`.
    """

    _default_ensemble_size = 5
    _value_estimators = (ValueEstimators.TD0,)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: Any,
        *,
        top_quantiles_to_drop_per_net: int = 2,
        delay_qvalue: bool = True,
        **options: Any,
    ) -> None:
        if "loss_function" in options:
            raise TypeError("TQCLoss takes no loss_function: it is always the quantile Huber loss.")
        super().__init__(actor_network, qvalue_network, **options)
        if top_quantiles_to_drop_per_net < 0 or top_quantiles_to_drop_per_net % 1:
            raise UsageError(
                f"top_quantiles_to_drop_per_net must be a whole number from 0, not {top_quantiles_to_drop_per_net}."
            )
        self.top_quantiles_to_drop_per_net = int(top_quantiles_to_drop_per_net)
        self.make_targets(qvalue_network=delay_qvalue)

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen, alpha = self._unpack(batch), self.alpha
        rows, loss_qvalue = seen.rows, self._qvalue_term(seen, alpha)
        action, log_pi = draw(self.actor_network, seen.now, rows.shape)
        q = self._quantiles(self.qvalue_network, seen.now, action, rows.shape, frozen=True).mean((0, -1))
        terms = {
            "loss_actor": rows.reduce(alpha * log_pi - q),
            "loss_qvalue": loss_qvalue,
            **self._alpha_terms(rows, alpha, log_pi, self._entropy_goal(action, rows)),
        }
        return TensorDict(terms)

    def _qvalue_term(self, seen: Transitions, alpha: Tensor) -> Tensor:
        action = read(seen.batch, self.tensor_keys.action)
        quantiles = self._quantiles(self.qvalue_network, seen.now, action, seen.rows.shape, self._held())
        with torch.no_grad():
            target = self._target_atoms(seen, alpha)
        count = quantiles.shape[-1]
        levels = (torch.arange(count, device=quantiles.device, dtype=quantiles.dtype)[:, None] + 0.5) / count
        error = target.unsqueeze(-2) - quantiles.unsqueeze(-1)  # [members, *rows, quantiles, atoms]
        weight = torch.where(error.detach() < 0, 1 - levels, levels)
        self._prioritize(seen, error.detach().abs().mean((-2, -1)).amax(0))
        return seen.rows.reduce((weight * self._distance(error)).mean((-2, -1)).sum(0))

    def _target_atoms(self, seen: Transitions, alpha: Tensor) -> Tensor:
        """[*rows, atoms], ascending."""
        keys, rows = self.tensor_keys, seen.rows.shape
        action, log_pi = draw(self.actor_network, seen.following, rows)
        quantiles = self._quantiles(self._target("qvalue_network"), seen.following, action, rows)
        kept = len(quantiles) * (quantiles.shape[-1] - self.top_quantiles_to_drop_per_net)
        if kept < 1:
            raise UsageError(
                f"Each critic gives {quantiles.shape[-1]} quantiles, and top_quantiles_to_drop_per_net is "
                f"{self.top_quantiles_to_drop_per_net}, so none is left. Give the critics more outputs."
            )
        atoms = quantiles.movedim(0, -2).flatten(-2).sort(-1).values[..., :kept].movedim(-1, 0)
        needed = *map(next_key, (keys.reward, keys.done, keys.terminated)), keys.steps_to_next_obs
        for_each_atom = seen.batch.select(*needed, strict=False).expand(kept, *seen.batch.shape)
        next_value = (atoms - alpha * log_pi).reshape(read(for_each_atom, needed[0]).shape)
        target = self.value_estimator.value_estimate(for_each_atom, next_value=next_value)
        return target.reshape(atoms.shape).movedim(0, -1).contiguous()

    def _quantiles(self, critics: Any, step: Step, action: Tensor, rows: Any, frozen: Any = False) -> Tensor:
        keys = self.tensor_keys
        values = critics.values(
            step, keys.state_action_value, action_for(critics, keys.action, action), frozen
        )
        if values.shape[1:-1] != rows:
            raise ShapeError(
                f"A critic's quantiles have shape {list(values.shape[1:])}, but the reward calls for "
                f"{list(rows)} and one more dimension."
            )
        return values
