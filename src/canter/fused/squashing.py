"""Policies whose actions pass through tanh, with gradients that go back through those actions.

Each gives actions [rows, n] and a bonus [rows] that adds to their value. Noise comes from torch's generator,
in the order in which the losses draw it.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.fused.heads import HALF_LOG_TWO_PI
from canter.fused.mlp import FusedMLP, gradient_array

LOG_STD_RANGE = (-20.0, 2.0)
_INSIDE_UNIT = 1 - 1e-6  # As in TanhNormal.
_LOG_FOUR = math.log(4)

# Given the loss's gradient by the action and each row's share of the loss, fills the actor's gradients.
Backward: TypeAlias = Callable[[np.ndarray, np.ndarray], dict[str, float]]


class Temperature:
    """The weight α of the entropy, and the gradient of "loss_alpha" unless `log_alpha` needs none."""

    def __init__(self, log_alpha: torch.Tensor, target_entropy: float | None) -> None:
        self._log_alpha, self._target_entropy = log_alpha, target_entropy

    @property
    def alpha(self) -> float:
        return float(np.exp(self._log_alpha.item()))

    def backward(self, entropy: float, default_target: float) -> dict[str, float]:
        excess = entropy - (default_target if self._target_entropy is None else self._target_entropy)
        if self._log_alpha.requires_grad:
            gradient_array(self._log_alpha)[...] = excess
        return {"loss_alpha": self._log_alpha.item() * excess, "alpha": self.alpha, "entropy": entropy}


class TanhPolicy:
    """DDPG's actor. The next action is the `target`'s; TD3's `smoothing` is a deviation and a limit of noise."""

    def __init__(
        self, actor: nn.Module, target: nn.Module, smoothing: tuple[float, float] | None = None
    ) -> None:
        self._actor, self._target, self._smoothing = FusedMLP(actor), FusedMLP(target), smoothing

    def noise(self, shape: tuple[int, ...]) -> None:
        """What `act` takes: it may run in another thread, and so draws nothing itself."""

    def act(self, observation: np.ndarray, noise: None) -> tuple[np.ndarray, Any, Backward]:
        action = np.tanh(self._actor.forward(observation))

        def backward(action_grad: np.ndarray, shares: np.ndarray) -> dict[str, float]:
            self._actor.backward(action_grad * (1 - action * action))
            return {}

        return action, 0.0, backward

    def act_next(self, observation: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, Any]:
        action = np.tanh(self._target.forward(observation))
        if self._smoothing is None:
            return action, 0.0
        deviation, limit = self._smoothing
        return (action + (deviation * _noise(shape)).clip(-limit, limit)).clip(-1, 1), 0.0


class TanhNormalPolicy:
    """SAC's actor, which gives means and then log deviations. The bonus is −α log π."""

    def __init__(self, actor: nn.Module, temperature: Temperature) -> None:
        self._actor, self._next_actor, self._temperature = FusedMLP(actor), FusedMLP(actor), temperature

    def noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return _noise(shape)

    def act(self, observation: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, Any, Backward]:
        output, alpha = self._actor.forward(observation), self._temperature.alpha
        action, log_prob = tanh_normal(output, noise)

        def backward(action_grad: np.ndarray, shares: np.ndarray) -> dict[str, float]:
            grad = np.empty_like(output)
            _tanh_normal_backward(output, noise, action, action_grad, alpha * shares, grad)
            self._actor.backward(grad)
            return self._temperature.backward(-float(log_prob.sum()) / len(log_prob), -action.shape[1])

        return action, -alpha * log_prob, backward

    def act_next(self, observation: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, Any]:
        action, log_prob = tanh_normal(self._next_actor.forward(observation), _noise(shape))
        return action, -self._temperature.alpha * log_prob


def tanh_normal(output: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """tanh(mean + deviation × noise) and its log-probability, for `output` [rows, 2n] and `noise` [rows, n]."""
    if output.shape != (len(noise), 2 * noise.shape[1]):
        raise UsageError(
            f"The actor gives {list(output.shape)} values for actions of shape {list(noise.shape)}."
        )
    action, log_prob = np.empty_like(noise), np.empty(len(noise), np.float32)
    _tanh_normal(output, noise, action, log_prob)
    return action, log_prob


def _noise(shape: tuple[int, ...]) -> np.ndarray:
    return torch.randn(shape, dtype=torch.float32, device="cpu").numpy()


@kernel
def _within(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


@kernel
def _tanh_normal(output: np.ndarray, noise: np.ndarray, action: np.ndarray, log_prob: np.ndarray) -> None:
    rows, n = noise.shape
    for i in range(rows):
        total = 0.0
        for j in range(n):
            log_std = _within(np.float64(output[i, n + j]), *LOG_STD_RANGE)
            x = output[i, j] + math.exp(log_std) * noise[i, j]
            # With e = exp(−2|x|): tanh |x| = (1 − e) / (1 + e), and 1 − tanh² x = 4e / (1 + e)².
            e = math.exp(-2 * abs(x))
            action[i, j] = _within(math.copysign((1 - e) / (1 + e), x), -_INSIDE_UNIT, _INSIDE_UNIT)
            log_slope = _LOG_FOUR - 2 * abs(x) - 2 * math.log(1 + e)
            total -= 0.5 * noise[i, j] * noise[i, j] + log_std + HALF_LOG_TWO_PI + log_slope
        log_prob[i] = total


@kernel
def _tanh_normal_backward(
    output: np.ndarray,
    noise: np.ndarray,
    action: np.ndarray,
    action_grad: np.ndarray,
    log_prob_grad: np.ndarray,
    grad: np.ndarray,
) -> None:
    rows, n = noise.shape
    for i in range(rows):
        for j in range(n):
            y, log_std = np.float64(action[i, j]), output[i, n + j]
            of_x = action_grad[i, j] * (1 - y * y) + 2 * y * log_prob_grad[i]
            grad[i, j] = of_x
            is_free = LOG_STD_RANGE[0] <= log_std <= LOG_STD_RANGE[1]
            grad[i, n + j] = of_x * math.exp(log_std) * noise[i, j] - log_prob_grad[i] if is_free else 0.0
