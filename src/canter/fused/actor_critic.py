"""The gradients of the losses whose critics value one continuous action."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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

    With `two_threads`, whole passes run side by side, to the same result. That beats sharing out each
    product, which sends every layer's output from one core's cache to the other's.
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
        two_threads: bool = False,
    ) -> None:
        self._policy, self._subset, self._takes_least = policy, subset, judges == "least"
        self._judges = _fused(critics[:1] if judges == "first" else critics, take_turns=not self._takes_least)
        self._critics = _fused(critics, take_turns=not two_threads)
        self._targets = _fused(targets, take_turns=True)
        self._difference = TemporalDifference(gamma, loss_function, 1 / len(critics) if subset else 1.0)
        self._helper = ThreadPoolExecutor(1, "canter-update") if two_threads else None

    def __call__(self, batch: Record, trains_actor: bool = True) -> dict[str, Any]:
        """Overwrite the gradients. Returns the loss's figures and each row's absolute "td_error"."""
        pairs = np.concatenate((batch["observation"], batch["action"]), 1)
        passes = [self._start(critic.forward, pairs) for critic in self._critics]
        shape = batch["action"].shape
        actor_term = self._start(self._actor_term, batch, self._policy.noise(shape)) if trains_actor else dict
        self._difference.aim(batch, self._next_value(batch["next", "observation"], shape))
        # Without the actor's term, the helper is free to take every other critic.
        fits = [
            (self._start if index % 2 and not trains_actor else partial)(self._fit, critic, passes[index])
            for index, critic in enumerate(self._critics)
        ]
        losses, errors = zip(*[fit() for fit in (*fits[::2], *fits[1::2])], strict=True)
        return actor_term() | {"loss_qvalue": sum(losses), "td_error": np.maximum.reduce(errors)}

    def _start(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """What gives the function's result. Without a helper, it runs only then."""
        return (
            self._helper.submit(function, *arguments).result
            if self._helper
            else partial(function, *arguments)
        )

    def _next_value(self, observation: np.ndarray, action_shape: tuple[int, ...]) -> np.ndarray:
        action, bonus = self._policy.act_next(observation, action_shape)
        targets = self._targets
        if self._subset:
            targets = [
                targets[i] for i in torch.randperm(len(targets), device="cpu")[: self._subset].tolist()
            ]
        pairs, least = np.concatenate((observation, action), 1), np.full(len(action), np.inf, np.float32)
        for target in targets:
            np.minimum(least, target.forward(pairs)[:, 0], out=least)
        return least + bonus

    def _fit(self, critic: FusedMLP, values: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
        loss, grad, errors = self._difference.fit(values(), None)
        critic.backward(grad)
        return loss, errors

    def _actor_term(self, batch: Record, noise: Any) -> dict[str, Any]:
        observation = batch["observation"]
        action, bonus, backward = self._policy.act(observation, noise)
        shares = row_shares(batch, len(action))
        judge = self._least_value if self._takes_least else self._mean_value
        value, grad = judge(np.concatenate((observation, action), 1), -shares[:, None])
        figures = backward(np.ascontiguousarray(grad[:, observation.shape[1] :]), shares)
        return figures | {"loss_actor": -(shares @ (value + bonus))}

    def _mean_value(self, pairs: np.ndarray, value_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, grad = np.zeros(len(pairs), np.float32), np.zeros_like(pairs)
        for critic in self._judges:
            value += critic.forward(pairs)[:, 0]
            grad += critic.backward(value_grad, weights=False, input=True)
        return value / len(self._judges), grad / len(self._judges)

    def _least_value(self, pairs: np.ndarray, value_grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = np.concatenate([critic.forward(pairs) for critic in self._judges], 1)
        least, grad = values.argmin(1), np.empty_like(pairs)
        for index, critic in enumerate(self._judges):
            rows = (least == index).nonzero()[0]  # Through the others, this critic's gradient is zero.
            grad[rows] = critic.backward(value_grad, weights=False, input=True, rows=rows)
        return values[np.arange(len(least)), least], grad


def _fused(modules: Sequence[nn.Module], take_turns: bool) -> list[FusedMLP]:
    first = FusedMLP(modules[0])
    return [first, *(FusedMLP(module, scratch_of=first if take_turns else None) for module in modules[1:])]
