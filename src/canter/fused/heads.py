"""Action distributions on a network's output: log-probabilities, entropy, and their gradients.

A policy-gradient loss differs from the next only in its derivative by each row's log-probability.
So a head's `backward` takes that, and serves them all.
"""

import math
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.fused.mlp import gradient_array

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
NO_MASK = np.empty((0, 0), bool)

# Less likely actions get probability 0: their gradients would be denormals, which slow the products down.
_LEAST_LOGIT = -60.0


class CategoricalHead:
    """A categorical distribution on logits [rows, n], with int64 actions [rows].

    As in `MaskedCategorical`, a row whose mask allows nothing is left unmasked.
    """

    def evaluate(
        self, logits: np.ndarray, action: np.ndarray, mask: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        """Each action's log-probability, and the mean entropy."""
        rows, n = logits.shape
        if action.dtype.kind not in "iu" or action.size != rows:
            raise UsageError(
                f"A categorical policy takes one integer action a row, not {action.dtype} of shape "
                f"{list(action.shape)}. Give indices rather than one-hot vectors."
            )
        self._action = action.astype(np.int64, order="C", copy=False).reshape(rows)
        self._probs, self._entropy_grad = np.empty((rows, n)), np.empty((rows, n))
        log_prob = np.empty(rows)
        entropy, bad_row = _categorical_forward(
            logits, checked_mask(mask, logits), self._action, self._probs, self._entropy_grad, log_prob
        )
        if bad_row >= 0:
            raise UsageError(
                f"The action {self._action[bad_row]} is not one of the policy's {n}, or action_mask "
                "forbids it. Train on the actions and masks that the policy acted with."
            )
        return log_prob, entropy

    def backward(self, log_prob_grad: np.ndarray, entropy_grad: float) -> np.ndarray:
        """The gradient of the logits, from those of the two results of the last `evaluate`."""
        grad = np.empty(self._probs.shape, np.float32)
        _categorical_backward(
            self._probs, self._entropy_grad, self._action, log_prob_grad, entropy_grad, grad
        )
        return grad


class GaussianHead:
    """A diagonal Gaussian on means [rows, n] with a learned `log_std` [n], and actions [rows, n]."""

    def __init__(self, log_std: torch.Tensor) -> None:
        self._source = LogStd(log_std)

    def evaluate(
        self, mean: np.ndarray, action: np.ndarray, mask: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        """Each action's log-probability, and the entropy."""
        if action.dtype.kind != "f" or action.shape != mean.shape or mask is not None:
            raise UsageError(
                f"This Gaussian policy takes float actions of shape {list(mean.shape)} and no action_mask. "
                f"It got {action.dtype} of shape {list(action.shape)}{'' if mask is None else ' and a mask'}."
            )
        self._log_std = self._source.fitting(mean)
        self._noise = np.empty(mean.shape)
        log_prob = np.empty(len(mean))
        action = np.ascontiguousarray(action, np.float32)
        return log_prob, _gaussian_forward(mean, self._log_std, action, self._noise, log_prob)

    def backward(self, log_prob_grad: np.ndarray, entropy_grad: float) -> np.ndarray:
        """The gradient of the means, as in `CategoricalHead`. It also overwrites `log_std.grad`."""
        grad = np.empty(self._noise.shape, np.float32)
        log_std_grad = gradient_array(self._source.parameter).reshape(-1)
        _gaussian_backward(self._noise, self._log_std, log_prob_grad, entropy_grad, grad, log_std_grad)
        return grad


def checked_mask(mask: np.ndarray | None, logits: np.ndarray) -> np.ndarray:
    """`mask` as the kernels take it, which check no bounds."""
    if mask is None:
        return NO_MASK
    if mask.dtype != bool or mask.shape != logits.shape:
        raise UsageError(
            f"action_mask must be bool of shape {list(logits.shape)}, one entry for each action, "
            f"not {mask.dtype} of shape {list(mask.shape)}."
        )
    return np.ascontiguousarray(mask)


class LogStd:
    """A flat NumPy view of a `log_std` parameter, renewed when the parameter has moved."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter = parameter
        self._address = 0

    def fitting(self, mean: np.ndarray) -> np.ndarray:
        """The view, once it is known to fit `mean`."""
        parameter = self.parameter
        if parameter.data_ptr() != self._address or len(self._array) != mean.shape[1]:
            if parameter.dtype != torch.float32 or parameter.numel() != mean.shape[1] or not parameter.is_cpu:
                raise UsageError(
                    f"log_std must hold {mean.shape[1]} float32 values on the CPU, one for each output of "
                    f"the actor, not {parameter.numel()} of {parameter.dtype} on {parameter.device}."
                )
            self._array: np.ndarray = parameter.detach().view(-1).numpy()
            self._address = parameter.data_ptr()
        return self._array

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.parameter,)


@kernel
def _categorical_forward(
    logits: np.ndarray,
    mask: np.ndarray,
    action: np.ndarray,
    probs: np.ndarray,
    entropy_grad: np.ndarray,
    log_prob: np.ndarray,
) -> tuple[float, int]:
    """Returns the mean entropy, and a row whose action is illegal or else -1."""
    rows, n = logits.shape
    entropy_sum = 0.0
    for i in range(rows):
        masked = False
        for j in range(mask.shape[1]):
            masked |= mask[i, j]
        if action[i] < 0 or action[i] >= n or (masked and not mask[i, action[i]]):
            return 0.0, i
        top = -math.inf
        for j in range(n):
            if (not masked or mask[i, j]) and logits[i, j] > top:
                top = logits[i, j]
        total = weighted = 0.0
        for j in range(n):
            shifted = logits[i, j] - top
            if (masked and not mask[i, j]) or shifted < _LEAST_LOGIT:
                weight = shifted = 0.0
            else:
                weight = math.exp(shifted)
            probs[i, j], entropy_grad[i, j] = weight, shifted
            total += weight
            weighted += weight * shifted
        log_total, share = math.log(total), 1 / total
        for j in range(n):
            probs[i, j] *= share
            entropy_grad[i, j] = probs[i, j] * (weighted * share - entropy_grad[i, j])
        log_prob[i] = logits[i, action[i]] - top - log_total
        entropy_sum += log_total - weighted * share
    return entropy_sum / rows, -1


@kernel
def _categorical_backward(
    probs: np.ndarray,
    entropy_by_logit: np.ndarray,
    action: np.ndarray,
    log_prob_grad: np.ndarray,
    entropy_grad: float,
    grad: np.ndarray,
) -> None:
    rows, n = probs.shape
    row_entropy_grad = entropy_grad / rows
    for i in range(rows):
        for j in range(n):
            chosen = 1.0 if j == action[i] else 0.0
            grad[i, j] = log_prob_grad[i] * (chosen - probs[i, j]) + row_entropy_grad * entropy_by_logit[i, j]


@kernel
def _gaussian_forward(
    mean: np.ndarray, log_std: np.ndarray, action: np.ndarray, noise: np.ndarray, log_prob: np.ndarray
) -> float:
    """Fills `noise` with (action − mean) / std, and returns the entropy."""
    rows, n = mean.shape
    log_normaliser = n * HALF_LOG_TWO_PI
    for j in range(n):
        log_normaliser += log_std[j]
    for i in range(rows):
        log_prob[i] = -log_normaliser
    for j in range(n):
        inverse_std = math.exp(-np.float64(log_std[j]))
        for i in range(rows):
            noise[i, j] = (action[i, j] - mean[i, j]) * inverse_std
            log_prob[i] -= 0.5 * noise[i, j] * noise[i, j]
    return log_normaliser + 0.5 * n


@kernel
def _gaussian_backward(
    noise: np.ndarray,
    log_std: np.ndarray,
    log_prob_grad: np.ndarray,
    entropy_grad: float,
    mean_grad: np.ndarray,
    log_std_grad: np.ndarray,
) -> None:
    rows, n = noise.shape
    for j in range(n):
        inverse_std = math.exp(-np.float64(log_std[j]))
        total = entropy_grad
        for i in range(rows):
            mean_grad[i, j] = log_prob_grad[i] * noise[i, j] * inverse_std
            total += log_prob_grad[i] * (noise[i, j] * noise[i, j] - 1)
        log_std_grad[j] = total
