"""One update of PPO, A2C or REINFORCE without autograd."""

import math

import numpy as np
from torch import nn

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Record
from canter.fused.adam import FusedAdam
from canter.fused.heads import CategoricalHead, GaussianHead
from canter.fused.mlp import FusedMLP

_KEYS = ("observation", "action", "action_log_prob", "advantage", "value_target")

# As in ClipPPOLoss.
_LEAST_ADVANTAGE_STD = 1e-6
_MAX_LOG_RATIO = 40.0


class FusedPolicyGradient:
    """The gradient of `ClipPPOLoss(loss_critic_type="l2")`, and an optimiser step (Schulman et al., 2017).

    Without a `clip_epsilon` it is that of `A2CLoss`, and so, with no entropy bonus, that of `ReinforceLoss`.
    The actor gives logits when `log_std` is None, and otherwise the mean of a diagonal Gaussian.
    `clip_epsilon`, `entropy_coeff` and `critic_coeff` may be changed between updates.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        log_std: nn.Parameter | None,
        optimizer: FusedAdam,
        *,
        clip_epsilon: float | None = None,
        entropy_coeff: float = 0.01,
        critic_coeff: float = 1.0,
        normalize_advantage: bool = False,
    ) -> None:
        self._actor = FusedMLP(actor)
        self._critic = FusedMLP(critic, scratch_of=self._actor)
        self._head = CategoricalHead() if log_std is None else GaussianHead(log_std)
        if self._critic.out_features != 1:
            raise UsageError(f"The critic must give one value a row, not {self._critic.out_features}.")
        trained = [id(p) for p in (*actor.parameters(), *critic.parameters(), log_std) if p is not None]
        if len(set(trained)) != len(trained):
            raise UsageError("The fused update needs an actor and a critic that share no weights.")
        if set(trained) != set(map(id, optimizer.parameters)):
            raise UsageError(
                "Give the optimiser the parameters of the actor and the critic, and any log_std."
            )
        self.optimizer = optimizer
        self.clip_epsilon = clip_epsilon
        self.entropy_coeff = entropy_coeff
        self.critic_coeff = critic_coeff
        self.normalize_advantage = normalize_advantage

    def update(self, batch: Record, rows: np.ndarray, view: np.ndarray | None = None) -> dict[str, float]:
        """Step on those `rows` of `batch`, and return the loss's figures from before the step.

        `batch` holds "observation" [n, d], "action" [n] or [n, a], "action_log_prob", "advantage" and
        "value_target" ([n] or [n, 1]), and perhaps "action_mask" [n, a]. `view` holds only those `rows`.
        """
        observation, action, old_log_prob, advantage, value_target, mask = _minibatch(batch, rows)

        log_prob, entropy = self._head.evaluate(self._actor.forward(observation), action, mask)
        if self.normalize_advantage and len(advantage) > 1:
            standardize(advantage)
        if self.clip_epsilon is None:
            log_prob_grad = (advantage / -len(advantage)).astype(log_prob.dtype, copy=False)
            figures = {"loss_objective": float(log_prob_grad @ log_prob)}
        else:
            log_prob_grad = np.empty_like(log_prob)
            objective, kl_approx, clip_fraction = _clipped_surrogate(
                log_prob, old_log_prob, advantage, float(self.clip_epsilon), log_prob_grad
            )
            figures = {"loss_objective": objective, "kl_approx": kl_approx, "clip_fraction": clip_fraction}
        self._actor.backward(self._head.backward(log_prob_grad, -float(self.entropy_coeff)))

        value = self._critic.forward(with_view(observation, view))
        value_grad = np.empty_like(value)
        loss_critic = squared_error(value, value_target, float(self.critic_coeff), value_grad)
        self._critic.backward(value_grad)

        return figures | {
            "loss_critic": loss_critic,
            "loss_entropy": -self.entropy_coeff * entropy,
            "entropy": entropy,
            "grad_norm": self.optimizer.step(),
        }


def with_view(observation: np.ndarray, view: np.ndarray | None) -> np.ndarray:
    """A critic's input. A `view` [n, v] is what it sees and the actor does not."""
    return observation if view is None else np.concatenate([observation, view], 1)


def _minibatch(batch: Record, rows: np.ndarray) -> list[np.ndarray]:
    """Copies of `rows` of the entries in `_KEYS`, and then of the mask or None."""
    if missing := [key for key in _KEYS if key not in batch]:
        raise UsageError(f"The batch lacks {missing}. An update needs {list(_KEYS)}.")
    rows = np.asarray(rows)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
        raise UsageError(f"rows must list one or more indices, not {rows.dtype} of shape {list(rows.shape)}.")
    size = len(batch["observation"])
    columns = []
    for key in (*_KEYS, "action_mask"):
        column = batch.get(key)
        if column is not None:
            is_scalar = key in _KEYS[2:]
            if (
                not isinstance(column, np.ndarray)
                or len(column) != size
                or (is_scalar and column.size != size)
            ):
                raise UsageError(
                    f"{key!r} must be a NumPy array with one entry for each of the {size} observations, "
                    f"not {type(column).__name__} of shape {list(column.shape)}."
                )
            column = column.take(rows).astype(np.float32, copy=False) if is_scalar else column.take(rows, 0)
        columns.append(column)
    return columns  # type: ignore[return-value]


@kernel
def standardize(values: np.ndarray) -> None:
    """values = (values − mean) / std, with the unbiased std of two or more values."""
    n = len(values)
    mean = squares = 0.0
    for i in range(n):
        mean += values[i]
    mean /= n
    for i in range(n):
        squares += (values[i] - mean) * (values[i] - mean)
    std = math.sqrt(squares / (n - 1))
    scale = 1 / (_LEAST_ADVANTAGE_STD if std < _LEAST_ADVANTAGE_STD else std)
    for i in range(n):
        values[i] = (values[i] - mean) * scale


@kernel
def squared_error(value: np.ndarray, target: np.ndarray, coeff: float, grad: np.ndarray) -> float:
    """coeff × mean((value − target)²) for value [rows, 1] and target [rows]. Writes its gradient."""
    rows = len(target)
    total, slope = 0.0, 2 * coeff / rows
    for i in range(rows):
        error = np.float64(value[i, 0]) - target[i]
        total += error * error
        grad[i, 0] = slope * error
    return coeff * total / rows


@kernel
def _clipped_surrogate(
    log_prob: np.ndarray, old_log_prob: np.ndarray, advantage: np.ndarray, epsilon: float, grad: np.ndarray
) -> tuple[float, float, float]:
    """−mean(min(r A, clip(r, 1 ± ε) A)), the KL estimate and the clipped share. Writes the gradient."""
    rows = len(log_prob)
    low, high, share = 1 - epsilon, 1 + epsilon, 1 / rows
    gain_sum = log_ratio_sum = clipped_rows = 0.0
    for i in range(rows):
        log_ratio = log_prob[i] - old_log_prob[i]
        is_capped = log_ratio > _MAX_LOG_RATIO
        log_ratio = _MAX_LOG_RATIO if is_capped else log_ratio
        ratio = math.exp(log_ratio)
        clipped = low if ratio < low else high if ratio > high else ratio
        gain, clipped_gain = ratio * advantage[i], clipped * advantage[i]
        is_flat = clipped_gain < gain
        gain_sum += clipped_gain if is_flat else gain
        grad[i] = 0.0 if is_flat or is_capped else -gain * share
        log_ratio_sum += log_ratio
        clipped_rows += 0.0 if clipped == ratio else 1.0
    return -gain_sum / rows, -log_ratio_sum / rows, clipped_rows / rows
