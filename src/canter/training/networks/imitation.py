"""The loss by which each kind of head learns to take given actions."""

import math
from typing import Any

import torch
from torch import Tensor

from canter.training.networks.heads import CategoricalHead, QValueHead, SquashedHead
from canter.training.networks.lasting import BinnedQHead
from canter.training.networks.parts import PartsHead

SPREAD = 0.3  # The deviation with which a taught actor starts to explore.
_DOUBT = 0.05  # The share of the probability that the other actions keep, for the same purpose.
_Q_TEMPERATURE, _BINNED_TEMPERATURE = 0.05, 0.01  # Values need only be in order, so their gaps stay small.
_BOUND = 0.98  # tanh never reaches 1.


def imitation(head: Any, output: Tensor, action: Tensor, mask: Tensor | None, sets_spread: bool) -> Any:
    """The loss, and how far the deterministic actions are from `action`, which is 0 if they are the same."""
    if isinstance(head, PartsHead):
        errors, choices = (head._mode(output, mask) - action).detach().square(), len(head._counts)
        distance = torch.cat([errors[:, :choices].clamp(max=1), errors[:, choices:]], -1).mean()
        return -head._parts(output, mask, SPREAD).log_prob(action).mean(), distance
    if isinstance(head, QValueHead):
        temperature = _BINNED_TEMPERATURE if isinstance(head, BinnedQHead) else _Q_TEMPERATURE
        return _of_choices(head._values(output) / temperature, action, mask, 0.0)
    if isinstance(head, CategoricalHead):
        return _of_choices(output, action, mask, _DOUBT)
    mode = head._mode(output, None)
    is_at_bound = (action.abs() <= 1) & (action.abs() >= _BOUND) & (mode * action.sign() >= _BOUND)
    error = torch.where(is_at_bound, 0, mode - action).detach()
    # The gradient of the squared error, but without that of any tanh, which vanishes where an actor has run off.
    loss = (error * output[..., : action.shape[-1]]).mean()
    if sets_spread and isinstance(head, SquashedHead):
        loss = loss + 0.01 * (head._loc_and_scale(output)[1].log() - math.log(SPREAD)).square().mean()
    return loss, error.square().mean()


def _of_choices(logits: Tensor, action: Tensor, mask: Tensor | None, doubt: float) -> tuple[Tensor, Tensor]:
    legal = torch.ones_like(logits) if mask is None else mask.to(logits.dtype)
    logits = logits - 1e9 * (1 - legal)
    log_probs = logits.log_softmax(-1)
    of_all = (log_probs * legal).sum(-1) / legal.sum(-1).clamp(min=1)
    loss = -((1 - doubt) * log_probs.gather(-1, action[:, None])[:, 0] + doubt * of_all).mean()
    return loss, (logits.argmax(-1) != action).to(logits.dtype).mean()
