"""What all temporal-difference updates share: the target, a critic's distance from it, and target networks."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Record

_NO_FLOATS, _NO_INTEGERS = np.empty(0, np.float32), np.empty(0, np.int64)


class TemporalDifference:
    """Fits values to y = r + γⁿ v', or to r after a termination, as every off-policy loss does.

    n is the batch's "steps_to_next_obs", and each row counts by its "priority_weight", if there are such.
    The loss is multiplied by `share`.
    """

    def __init__(self, gamma: float, loss_function: str, share: float = 1.0) -> None:
        if loss_function not in ("l2", "smooth_l1"):
            raise UsageError(f'A fused update takes the "l2" or the "smooth_l1" loss, not {loss_function!r}.')
        self._gamma, self._is_huber, self._share = float(gamma), loss_function == "smooth_l1", share

    def aim(self, batch: Record, next_value: np.ndarray) -> None:
        """Set the targets from `next_value` [rows]."""
        rows = len(next_value)
        reward, terminated = batch["next", "reward"], batch["next", "terminated"]
        steps, self._weight = batch.get("steps_to_next_obs", _NO_INTEGERS), weights_of(batch, rows)
        if not reward.shape == terminated.shape == (rows, 1) or steps.shape not in ((0,), (rows,)):
            raise UsageError(f"The batch needs one reward, flag and step count for each of its {rows} rows.")
        self._target = np.empty(rows, np.float32)
        _returns(reward, terminated, steps, self._gamma, next_value, self._target)

    def fit(self, values: np.ndarray, action: np.ndarray | None) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss on `values` [rows, n] at `action` [rows] or in column 0, its gradient and the absolute errors."""
        if action is None:
            action = _NO_INTEGERS
        elif action.shape != self._target.shape or action.dtype.kind != "i":
            raise UsageError(
                f"Actions must be one index a row, not {action.dtype} of shape {list(action.shape)}."
            )
        if len(values) != len(self._target):
            raise UsageError(f"The batch has {len(values)} observations, but {len(self._target)} next ones.")
        grad, errors = np.zeros(values.shape, np.float32), np.empty(len(values), np.float32)
        loss, bad_row = _fit(
            values, action, self._target, self._weight, self._is_huber, self._share, grad, errors
        )
        if bad_row >= 0:
            raise UsageError(f"The action {action[bad_row]} is not one of the network's {values.shape[1]}.")
        return loss, grad, errors


def weights_of(batch: Record, rows: int) -> np.ndarray:
    """The importance weights [rows]; empty if there are none."""
    weight = batch.get("priority_weight", _NO_FLOATS)
    if weight.shape not in ((0,), (rows,)):
        raise UsageError(f"priority_weight must have shape [{rows}], not {list(weight.shape)}.")
    return weight


def row_shares(batch: Record, rows: int) -> np.ndarray:
    """What each row counts for in a weighted mean."""
    weight = weights_of(batch, rows)
    return weight / rows if len(weight) else np.full(rows, 1 / rows, np.float32)


class FusedTargets:
    """`SoftUpdate` for pairs of a network and its target that have no buffers."""

    def __init__(self, pairs: Iterable[tuple[nn.Module, nn.Module]], tau: float) -> None:
        self._tau = tau
        self._sources: list[torch.Tensor] = []
        self._targets: list[torch.Tensor] = []
        for network, target in pairs:
            self._sources += network.parameters()
            self._targets += target.parameters()

    @torch.no_grad()
    def step(self) -> None:
        if self._tau == 1:
            torch._foreach_copy_(self._targets, self._sources)
        else:
            torch._foreach_lerp_(self._targets, self._sources, self._tau)


@kernel
def _returns(
    reward: np.ndarray,
    terminated: np.ndarray,
    steps: np.ndarray,
    gamma: float,
    next_value: np.ndarray,
    target: np.ndarray,
) -> None:
    for i in range(len(target)):
        discount = gamma ** steps[i] if len(steps) else gamma
        target[i] = reward[i, 0] if terminated[i, 0] else reward[i, 0] + discount * next_value[i]


@kernel
def _fit(
    values: np.ndarray,
    action: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    is_huber: bool,
    share: float,
    grad: np.ndarray,
    errors: np.ndarray,
) -> tuple[float, int]:
    """Returns the loss, and a row whose action is out of range or else -1."""
    rows, total = len(target), 0.0
    for i in range(rows):
        column = action[i] if len(action) else 0
        if not 0 <= column < values.shape[1]:
            return total, i
        error = np.float64(values[i, column]) - target[i]
        size = abs(error)
        if not is_huber:
            distance, slope = error * error, 2 * error
        elif size > 1:
            distance, slope = size - 0.5, error / size
        else:
            distance, slope = 0.5 * error * error, error
        counts = share / rows * (weight[i] if len(weight) else 1.0)
        total += counts * distance
        grad[i, column] = counts * slope
        errors[i] = size
    return total, -1
