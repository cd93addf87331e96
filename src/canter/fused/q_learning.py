"""The gradients of the losses whose critics value all discrete actions at once.

A batch holds "observation", "action" [rows] and perhaps "action_mask", and under "next" the observation, the
mask, "reward" and "terminated". As in the modules, a row whose mask allows nothing is left unmasked.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from canter.core.jit import kernel
from canter.core.record import Record
from canter.fused.heads import checked_mask
from canter.fused.mlp import FusedMLP
from canter.fused.squashing import Temperature
from canter.fused.temporal import TemporalDifference, row_shares

# Less likely actions get probability 0: their gradients would be denormals, which slow the products down.
_LEAST_LOG_PROB = -60.0


class FusedQLearning:
    """The gradient of `DQNLoss`. A `dueling` network gives the advantages and then the state's value.

    Make it after the optimiser, which moves the parameters.
    """

    def __init__(
        self,
        network: nn.Module,
        target: nn.Module,
        gamma: float,
        loss_function: str,
        *,
        double: bool = False,
        dueling: bool = False,
    ) -> None:
        self._network, self._target = FusedMLP(network, pinned=True), FusedMLP(target, pinned=True)
        self._difference = TemporalDifference(gamma, loss_function)
        self._double, self._dueling = double, dueling

    def __call__(self, batch: Record, trains_actor: bool = True) -> dict[str, Any]:
        """Overwrite the network's gradients. Returns the "loss" and each row's absolute "td_error"."""
        following, difference = batch["next", "observation"], self._difference
        next_values = self._values(self._target, following)
        scores = self._values(self._network, following) if self._double else next_values
        next_value = np.empty(len(scores), np.float32)
        _value_of_best(
            scores, checked_mask(batch.get(("next", "action_mask")), scores), next_values, next_value
        )
        difference.aim(batch, next_value)
        loss, grad, errors = difference.fit(
            self._values(self._network, batch["observation"]), batch["action"]
        )
        if self._dueling:
            grad, of_values = np.empty((len(grad), grad.shape[1] + 1), np.float32), grad
            _duel_backward(of_values, grad)
        self._network.backward(grad)
        return {"loss": loss, "td_error": errors}

    def _values(self, network: FusedMLP, observation: np.ndarray) -> np.ndarray:
        output = network.forward(observation)
        if not self._dueling:
            return output
        values = np.empty((len(output), output.shape[1] - 1), np.float32)
        _duel(output, values)
        return values


class FusedDiscreteSAC:
    """The gradient of `DiscreteSACLoss`, for an actor that gives logits."""

    def __init__(
        self,
        actor: nn.Module,
        critics: Sequence[nn.Module],
        targets: Sequence[nn.Module],
        gamma: float,
        loss_function: str,
        temperature: Temperature,
        target_entropy_weight: float,
    ) -> None:
        self._actor = FusedMLP(actor)
        self._critics = [FusedMLP(critic, scratch_of=self._actor) for critic in critics]
        self._targets = [FusedMLP(target, scratch_of=self._actor) for target in targets]
        self._difference = TemporalDifference(gamma, loss_function)
        self._temperature, self._entropy_weight = temperature, target_entropy_weight

    def __call__(self, batch: Record, trains_actor: bool = True) -> dict[str, Any]:
        """Overwrite all gradients. Returns the loss's figures and each row's absolute "td_error"."""
        observation, following = batch["observation"], batch["next", "observation"]
        difference = self._difference
        least = np.full((len(observation), self._actor.out_features), np.inf, np.float32)
        for target in self._targets:
            np.minimum(least, target.forward(following), out=least)
        difference.aim(batch, self._soft_values(following, batch.get(("next", "action_mask")), least)[0])

        least[:], loss_qvalue, largest = np.inf, 0.0, np.zeros(len(least), np.float32)
        for critic in self._critics:
            values = critic.forward(observation)
            np.minimum(least, values, out=least)
            loss, grad, errors = difference.fit(values, batch["action"])
            critic.backward(grad)
            loss_qvalue, largest = loss_qvalue + loss, np.maximum(largest, errors)

        value, grad, entropy, most_entropy = self._soft_values(observation, batch.get("action_mask"), least)
        shares = row_shares(batch, len(value))
        self._actor.backward(grad * -shares[:, None])
        figures = self._temperature.backward(entropy, self._entropy_weight * most_entropy)
        return figures | {
            "loss_actor": -(shares @ value),
            "loss_qvalue": loss_qvalue,
            "td_error": largest,
        }

    def _soft_values(
        self, observation: np.ndarray, mask: np.ndarray | None, q: np.ndarray
    ) -> tuple[Any, ...]:
        logits = self._actor.forward(observation)
        value, grad = np.empty(len(q), np.float32), np.zeros(q.shape, np.float32)
        entropies = _soft_values(logits, checked_mask(mask, q), q, self._temperature.alpha, value, grad)
        return value, grad, *entropies


@kernel
def _has_choice(mask: np.ndarray, row: int) -> bool:
    found = False
    for j in range(mask.shape[1]):
        found |= mask[row, j]
    return found


@kernel
def _value_of_best(scores: np.ndarray, mask: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        masked, best = _has_choice(mask, i), -1
        for j in range(scores.shape[1]):
            if (not masked or mask[i, j]) and (best < 0 or scores[i, j] > scores[i, best]):
                best = j
        out[i] = values[i, best]


@kernel
def _duel(output: np.ndarray, values: np.ndarray) -> None:
    rows, n = values.shape
    for i in range(rows):
        total = 0.0
        for j in range(n):
            total += output[i, j]
        for j in range(n):
            values[i, j] = output[i, j] + (output[i, n] - total / n)


@kernel
def _duel_backward(of_values: np.ndarray, grad: np.ndarray) -> None:
    rows, n = of_values.shape
    for i in range(rows):
        total = 0.0
        for j in range(n):
            total += of_values[i, j]
        for j in range(n):
            grad[i, j] = of_values[i, j] - total / n
        grad[i, n] = total


@kernel
def _soft_values(
    logits: np.ndarray, mask: np.ndarray, q: np.ndarray, alpha: float, value: np.ndarray, grad: np.ndarray
) -> tuple[float, float]:
    """value = Σ π (q − α log π) and its gradient by the logits. Returns the mean entropy and the most it could be."""
    rows, n = logits.shape
    entropy = most_entropy = 0.0
    for i in range(rows):
        masked, top, legal = _has_choice(mask, i), -math.inf, 0
        for j in range(n):
            if not masked or mask[i, j]:
                top, legal = max(top, logits[i, j]), legal + 1
        total = 0.0
        for j in range(n):
            if not masked or mask[i, j]:
                total += math.exp(logits[i, j] - top)
        shift, mean = top + math.log(total), 0.0
        for j in range(n):
            if not masked or mask[i, j]:
                log_prob = logits[i, j] - shift
                prob = 0.0 if log_prob < _LEAST_LOG_PROB else math.exp(log_prob)
                grad[i, j] = prob
                mean += prob * (q[i, j] - alpha * log_prob)
                entropy -= prob * log_prob
        for j in range(n):
            if not masked or mask[i, j]:
                grad[i, j] *= q[i, j] - alpha * (logits[i, j] - shift) - mean
        value[i] = mean
        most_entropy += math.log(legal)
    return entropy / rows, most_entropy / rows
