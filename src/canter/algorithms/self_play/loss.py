"""AlphaZero's loss, and its gradient for the fused backend."""

import numpy as np
import torch
from torch import Tensor

from canter.algorithms.self_play.networks import BoardPolicy, FusedBoardPolicy
from canter.core.record import Record

_ILLEGAL = -1e9  # A logit. With -inf, 0 · log 0 would be NaN.


def loss_terms(policy: BoardPolicy, batch: Record, value_coef: float) -> dict[str, Tensor]:
    """The cross-entropy to the search's policy over the legal moves, and the value's squared error."""
    logits, value = policy(batch["observation"])
    log_probs = torch.where(batch["legal"], logits, _ILLEGAL).log_softmax(-1)
    return {
        "loss_policy": -(batch["policy"] * log_probs).sum(-1).mean(),
        "loss_value": value_coef * (value - batch["value_target"]).square().mean(),
    }


def fused_gradient(policy: FusedBoardPolicy, batch: Record, value_coef: float) -> dict[str, float]:
    """Write the gradient of the sum of `loss_terms` into the weights' `.grad`, and return the terms."""
    logits, value = policy(batch["observation"])
    logits = np.where(batch["legal"], logits, np.float32(_ILLEGAL))
    logits -= logits.max(1, keepdims=True)
    weights = np.exp(logits)
    total, error, rows = weights.sum(1, keepdims=True), value - batch["value_target"], len(value)
    gradients = (weights / total - batch["policy"], 2 * value_coef * error * (1 - value * value))
    policy.backward(np.column_stack(gradients) / rows)
    return {
        "loss_policy": -float((batch["policy"] * (logits - np.log(total))).sum()) / rows,
        "loss_value": value_coef * float(error @ error) / rows,
    }
