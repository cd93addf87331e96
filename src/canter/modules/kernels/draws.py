"""Drawing actions from a network's output, on NumPy arrays. The caller brings the random numbers."""

import math

import numpy as np

from canter.core.errors import UsageError
from canter.core.jit import kernel

NO_BOUNDS = np.empty((2, 0), np.float32)
_NO_DRAWS, _NO_MASK = np.empty(0), np.empty((0, 0), bool)
_INSIDE_UNIT = np.float32(1 - 1e-6)  # As in TanhNormal.
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def checked_mask(mask: np.ndarray | None, logits: np.ndarray) -> np.ndarray:
    """`mask` as the kernels take it, which check no bounds."""
    if mask is None:
        return _NO_MASK
    if mask.dtype != bool or mask.shape != logits.shape:
        raise UsageError(
            f"action_mask must be bool of shape {list(logits.shape)}, one entry for each action, "
            f"not {mask.dtype} of shape {list(mask.shape)}."
        )
    return np.ascontiguousarray(mask)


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
def _inside_unit(y: np.float32) -> np.float32:
    return _INSIDE_UNIT if y > _INSIDE_UNIT else -_INSIDE_UNIT if y < -_INSIDE_UNIT else y


@kernel
def perturb(
    loc: np.ndarray, scale: np.ndarray, bounds: np.ndarray, action: np.ndarray, log_prob: np.ndarray
) -> None:
    """Turn the standard noise in `action` into actions. `bounds` are as for `stages.GaussianDraw`.

    The log-probability is that of the action as stored in float32, which is what a loss will see.
    """
    rows, n = loc.shape
    for i in range(rows):
        total = 0.0
        for j in range(n):
            action[i, j] = loc[i, j] + scale[i, j] * action[i, j]
            x, slope = np.float64(action[i, j]), 1.0
            if bounds.shape[1]:
                centre, radius = bounds[0, j % bounds.shape[1]], bounds[1, j % bounds.shape[1]]
                action[i, j] = _inside_unit(np.float32(math.tanh(x))) * radius + centre
                y = np.float64(_inside_unit((action[i, j] - centre) / radius))
                x, slope = np.arctanh(y), radius * (1 - y * y)
            z = (x - loc[i, j]) / scale[i, j]
            total -= 0.5 * z * z + math.log(scale[i, j] * slope) + _HALF_LOG_TWO_PI
        log_prob[i] = total
