import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter.objectives.grpo import group_advantages, grpo_sums


@given(st.lists(st.lists(st.integers(-50, 50), min_size=3, max_size=3), min_size=1, max_size=4))
def test_advantages_are_standard_scores_within_each_group(groups):
    expected = [
        [(reward - statistics.fmean(group)) / (statistics.pstdev(group) or 1) for reward in group]
        for group in groups
    ]
    torch.testing.assert_close(group_advantages(torch.tensor(groups).double()), torch.tensor(expected))


@given(st.floats(-1e300, 1e300), st.integers(2, 9))
def test_equal_rewards_give_exactly_zero(reward, size):
    assert group_advantages(torch.full((1, size), reward, dtype=torch.float64)).tolist() == [[0] * size]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(0, 1000))
def test_the_sums_and_their_gradient_are_those_of_a_loop_over_tokens(lengths, seed):
    torch.manual_seed(seed)
    mask = torch.arange(5) < torch.tensor(lengths)[:, None]
    new, old, reference = (-torch.rand(3, len(lengths), 5).double()).masked_fill(~mask, math.nan)
    new, advantages = new.clone().requires_grad_(), torch.randn(len(lengths)).double()
    loss = kl = clipped = 0
    for row, length in enumerate(lengths):
        for step in range(length):
            ratio = new[row, step].exp() / old[row, step].exp()
            loss -= min(ratio * advantages[row], min(max(ratio, 0.8), 1.2) * advantages[row])
            inverse = reference[row, step].exp() / new[row, step].exp()
            kl += inverse - inverse.log() - 1
            clipped += not 0.8 <= ratio <= 1.2

    sums = grpo_sums(new, old, reference, advantages, mask, 0.2)
    assert {name: total.item() for name, total in sums.items()} == pytest.approx(
        {"loss_actor": loss.item(), "kl": kl.item(), "clip_fraction": clipped}
    )
    torch.testing.assert_close(
        torch.autograd.grad(sums["loss_actor"] + sums["kl"], new), torch.autograd.grad(loss + kl, new)
    )
