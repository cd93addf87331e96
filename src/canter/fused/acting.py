"""Flat policies that act with the fused forward pass. All their randomness comes from one generator."""

import math

import numpy as np
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Record
from canter.fused.heads import HALF_LOG_TWO_PI, LogStd, checked_mask
from canter.fused.mlp import FusedMLP

_NO_DRAWS = np.empty(0)


class CategoricalActing:
    """Draws "action" [rows] from the actor's logits, among those that an "action_mask" allows."""

    def __init__(self, actor: nn.Module, rng: np.random.Generator, *, deterministic: bool = False) -> None:
        self._network = FusedMLP(actor)
        self.rng = rng
        self.deterministic = deterministic

    def __call__(self, record: Record, /) -> Record:
        logits = self._network.forward(record["observation"])
        draws = None if self.deterministic else self.rng.random(len(logits))
        action, log_prob = choose(logits, record.get("action_mask"), draws)
        return {"action": action, "action_log_prob": log_prob}


class GaussianActing:
    """Draws "action" [rows, n] around the actor's output. It is neither clipped nor squashed."""

    def __init__(
        self,
        actor: nn.Module,
        log_std: torch.Tensor,
        rng: np.random.Generator,
        *,
        deterministic: bool = False,
    ) -> None:
        self._network = FusedMLP(actor)
        self._log_std = LogStd(log_std)
        self.rng = rng
        self.deterministic = deterministic

    def __call__(self, record: Record, /) -> Record:
        mean = self._network.forward(record["observation"])
        log_std = self._log_std.fitting(mean)
        noise = np.zeros(mean.shape) if self.deterministic else self.rng.standard_normal(mean.shape)
        action, log_prob = np.empty_like(mean), np.empty(len(mean), np.float32)
        _perturb(mean, log_std, noise, action, log_prob)
        return {"action": action, "action_log_prob": log_prob}


def choose(
    logits: np.ndarray, mask: np.ndarray | None, draws: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's action and its log-probability: by float64 `draws` [rows] from [0, 1), or else the mode."""
    rows = len(logits)
    action, log_prob = np.empty(rows, np.int64), np.empty(rows, np.float32)
    bad_row = _choose(
        logits, checked_mask(mask, logits), _NO_DRAWS if draws is None else draws, action, log_prob
    )
    if bad_row < 0:
        return action, log_prob
    raise UsageError(
        f"The policy's logits in row {bad_row} are {logits[bad_row]}, which is no distribution. "
        "Look for NaN or infinity in the observation; if there is none, training has diverged: lower the lr."
    )


def epsilon_greedy(
    scores: np.ndarray, mask: np.ndarray | None, epsilon: float, rng: np.random.Generator
) -> np.ndarray:
    """Each row's legal action of the highest score or, with probability `epsilon`, any legal one."""
    rows = len(scores)
    action = np.empty(rows, np.int64)
    _epsilon_greedy(scores, checked_mask(mask, scores), epsilon, rng.random(rows), action)
    return action


@kernel
def _epsilon_greedy(
    scores: np.ndarray, mask: np.ndarray, epsilon: float, draws: np.ndarray, action: np.ndarray
) -> None:
    rows, n = scores.shape
    for i in range(rows):
        legal = 0
        for j in range(mask.shape[1]):
            legal += mask[i, j]
        # Below epsilon a draw is still uniform, so it also says which legal action to take.
        explores = draws[i] < epsilon
        to_skip, chosen = int(draws[i] / epsilon * (legal or n)) if explores else 0, -1
        for j in range(n):
            if not legal or mask[i, j]:
                if chosen < 0 or (to_skip >= 0 if explores else scores[i, j] > scores[i, chosen]):
                    chosen = j
                to_skip -= 1
        action[i] = chosen


@kernel
def _choose(
    logits: np.ndarray, mask: np.ndarray, draws: np.ndarray, action: np.ndarray, log_prob: np.ndarray
) -> int:
    """Returns a row that has no distribution, or else -1."""
    rows, n = logits.shape
    for i in range(rows):
        masked = False  # As in MaskedCategorical, a row that allows nothing is left unmasked.
        for j in range(mask.shape[1]):
            masked |= mask[i, j]
        top, chosen = -math.inf, -1
        for j in range(n):
            if (not masked or mask[i, j]) and logits[i, j] > top:
                top, chosen = logits[i, j], j
        total = 0.0
        for j in range(n):
            if not masked or mask[i, j]:
                total += math.exp(logits[i, j] - top)
        if not total >= 1:
            return i
        if len(draws):
            # Should rounding leave something over after the last action, the mode stands.
            left = draws[i] * total
            for j in range(n):
                if not masked or mask[i, j]:
                    left -= math.exp(logits[i, j] - top)
                    if left < 0:
                        chosen = j
                        break
        action[i] = chosen
        log_prob[i] = logits[i, chosen] - top - math.log(total)
    return -1


@kernel
def _perturb(
    mean: np.ndarray, log_std: np.ndarray, noise: np.ndarray, action: np.ndarray, log_prob: np.ndarray
) -> None:
    rows, n = mean.shape
    for j in range(n):
        std = math.exp(log_std[j])
        for i in range(rows):
            action[i, j] = mean[i, j] + std * noise[i, j]
    for i in range(rows):
        total = 0.0
        for j in range(n):
            total -= 0.5 * noise[i, j] * noise[i, j] + log_std[j] + HALF_LOG_TWO_PI
        log_prob[i] = total
