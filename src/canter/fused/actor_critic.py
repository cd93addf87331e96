"""The gradients of the losses whose critics value one continuous action."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from canter.core.record import Record
from canter.fused.mlp import FusedMLP
from canter.fused.squashing import TanhNormalPolicy, TanhPolicy
from canter.fused.temporal import TemporalDifference, row_shares


class FusedActorCritic:
    """The gradient of `DDPGLoss`, `TD3Loss`, `SACLoss` or `REDQLoss`. Critics read the observation and the action.

    The actor follows the `judges`: the "first" critic, the "least" of them or their "mean". The next value
    is the least of all targets, and the critics' losses add up; or, as in REDQ, it is the least of a random
    `subset` of that size, and the losses are averaged.
    """

    def __init__(
        self,
        policy: TanhPolicy | TanhNormalPolicy,
        critics: Sequence[nn.Module],
        targets: Sequence[nn.Module],
        gamma: float,
        loss_function: str,
        *,
        judges: Literal["first", "least", "mean"],
        subset: int | None = None,
    ) -> None:
        self._policy, self._judges, self._subset = policy, judges, subset
        first = FusedMLP(critics[0])
        # To find the least, every critic's pass must be kept. Otherwise they take turns in one place.
        self._critics = [
            first,
            *(FusedMLP(c, scratch_of=None if judges == "least" else first) for c in critics[1:]),
        ]
        self._targets = [FusedMLP(target, scratch_of=first) for target in targets]
        self._difference = TemporalDifference(gamma, loss_function)

    def __call__(self, batch: Record, trains_actor: bool = True) -> dict[str, Any]:
        """Overwrite the gradients. Returns the loss's figures and each row's absolute "td_error"."""
        figures = self._actor_term(batch) if trains_actor else {}
        return figures | {"loss_qvalue": self._critic_term(batch), "td_error": self._difference.errors}

    def _actor_term(self, batch: Record) -> dict[str, Any]:
        observation = batch["observation"]
        action, bonus, backward = self._policy.act(observation)
        shares = row_shares(batch, len(action))
        judge = self._least_value if self._judges == "least" else self._mean_value
        value, grad = judge(np.concatenate((observation, action), 1), -shares[:, None])
        figures = backward(np.ascontiguousarray(grad[:, observation.shape[1] :]), shares)
        return figures | {"loss_actor": -(shares @ (value + bonus))}

    def _mean_value(self, pairs: np.ndarray, value_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        critics = self._critics[:1] if self._judges == "first" else self._critics
        value, grad = np.zeros(len(pairs), np.float32), np.zeros_like(pairs)
        for critic in critics:
            value += critic.forward(pairs)[:, 0]
            grad += critic.backward(value_grad, weights=False, input=True)
        return value / len(critics), grad / len(critics)

    def _least_value(self, pairs: np.ndarray, value_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = np.concatenate([critic.forward(pairs) for critic in self._critics], 1)
        least, grad = values.argmin(1), np.empty_like(pairs)
        for index, critic in enumerate(self._critics):
            rows = (least == index).nonzero()[0]  # Through the others, this critic's gradient is zero.
            grad[rows] = critic.backward(value_grad, weights=False, input=True, rows=rows)
        return values[np.arange(len(least)), least], grad

    def _critic_term(self, batch: Record) -> float:
        following, difference, targets = batch["next", "observation"], self._difference, self._targets
        action, bonus = self._policy.act_next(following)
        if self._subset:
            targets = [
                targets[i] for i in torch.randperm(len(targets), device="cpu")[: self._subset].tolist()
            ]
        pairs, least = np.concatenate((following, action), 1), np.full(len(action), np.inf, np.float32)
        for target in targets:
            np.minimum(least, target.forward(pairs)[:, 0], out=least)
        difference.aim(batch, least + bonus)

        pairs, total = np.concatenate((batch["observation"], batch["action"]), 1), 0.0
        for critic in self._critics:
            loss, grad = difference.fit(
                critic.forward(pairs), None, 1 / len(self._critics) if self._subset else 1.0
            )
            critic.backward(grad)
            total += loss
        return total
