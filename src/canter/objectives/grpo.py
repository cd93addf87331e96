"""Group relative policy optimisation (Shao et al., 2024), on plain tensors."""

import torch
from torch import Tensor

_LEAST_DEVIATION = 1e-8


def group_advantages(rewards: Tensor) -> Tensor:
    """Each of `[groups, members]` rewards, in standard deviations from its group's mean."""
    shifted = rewards.double() - rewards[:, :1]  # The mean of equal rewards may round; that of zeros cannot.
    deviation = shifted.std(1, correction=0, keepdim=True).clamp(min=_LEAST_DEVIATION)
    return ((shifted - shifted.mean(1, keepdim=True)) / deviation).float()


def grpo_sums(
    log_probs: Tensor,
    sampled: Tensor,
    reference: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
    clip: float,
) -> dict[str, Tensor]:
    """The clipped loss, the KL estimate and the count of clipped ratios, summed over the tokens in `mask`.

    `advantages` is `[rows]` and all else `[rows, tokens]`. `sampled` and `reference` are the log-probabilities
    under the model that wrote the tokens, and under the frozen one. Sums add up over micro-batches; means do not.
    """
    # Outside the mask, the ratio is 1 and the advantage 0, which add nothing to any sum.
    ratio, advantages = (log_probs - sampled).where(mask, 0).exp(), advantages[:, None].where(mask, 0)
    clipped = ratio.clamp(1 - clip, 1 + clip)
    sums = {
        "loss_actor": -torch.minimum(ratio * advantages, clipped * advantages).sum(),
        "clip_fraction": (ratio != clipped).sum(),
    }
    if reference is not None:
        log_ratio = (reference - log_probs).where(mask, 0)
        sums["kl"] = (log_ratio.expm1() - log_ratio).sum()
    return sums
