"""One LSTM or GRU layer along time, with rows that restart in mid-sequence.

torch's own layers can neither restart a row nor return the state of every step. Here a plain loop is
the definition, and float32 on a CPU takes kernels that are held to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from canter.capturing import is_traced
from canter.modules import gates as kernels


def cell(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """The state after one step on `x` [rows, features]. It is (h, c) for an LSTM and (h,) for a GRU."""
    if len(state) == 2:
        return torch.lstm_cell(x, tuple(state), *weights)
    return (torch.gru_cell(x, state[0], *weights),)


def unroll(
    x: Tensor, starts: Sequence[Tensor], restart: Tensor, weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The state after each step of `x` [T, rows, features], with each part [T, rows, H].

    A row takes its state from `starts`, shaped likewise, at step 0 and wherever `restart` [T, rows] is
    true. `weights` are the layer's, in torch's order: input, hidden, and their biases if it has any.
    """
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype is torch.float32
    if not is_plain or is_traced() or torch.is_autocast_enabled("cpu"):
        return unroll_by_steps(x, starts, restart, weights)
    w_input, w_hidden, *biases = weights
    b_input, b_hidden = biases or (None, w_hidden.new_zeros(len(w_hidden)))
    return _Unroll.apply(linear(x, w_input, b_input), w_hidden, b_hidden, restart.contiguous(), *starts)


def unroll_by_steps(
    x: Tensor, starts: Sequence[Tensor], restart: Tensor, weights: Sequence[Tensor]
) -> Sequence[Tensor]:
    state: Sequence[Tensor] = [part[0] for part in starts]
    states = []
    for x_now, fresh, *start in zip(x, restart.unsqueeze(-1), *starts, strict=True):
        state = cell(x_now, [torch.where(fresh, *pair) for pair in zip(start, state, strict=True)], weights)
        states.append(state)
    return [torch.stack(part) for part in zip(*states, strict=True)]


class _Unroll(torch.autograd.Function):
    """Each step is one product and one kernel. All else is done for the whole sequence at once."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, weight: Tensor, bias: Tensor, restart: Tensor, *starts: Tensor
    ) -> tuple[Tensor, ...]:
        step = kernels.lstm_forward if len(starts) == 2 else kernels.gru_forward
        projected, before = projected.contiguous(), torch.stack(starts).contiguous()
        gates, after = torch.empty_like(projected), torch.empty_like(before)
        arrays = [x.detach().numpy() for x in (restart, projected, bias.contiguous(), gates, before, after)]
        transposed = weight.T
        for t, (h, product) in enumerate(zip(before[0], gates, strict=True)):
            torch.mm(h, transposed, out=product)
            step(t, *arrays)
        ctx.save_for_backward(weight, restart, gates, before, after if len(starts) == 2 else projected)
        ctx.set_materialize_grads(False)
        return tuple(part.clone() for part in after)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, restart, gates, before, kept = ctx.saved_tensors
        is_lstm = len(before) == 2
        step = kernels.lstm_backward if is_lstm else kernels.gru_backward
        d_gates, d_before, d_after = (torch.empty_like(x) for x in (gates, before, before))
        for part, gradient in zip(d_after, gradients, strict=True):
            part.zero_() if gradient is None else part.copy_(gradient)
        arrays = [x.detach().numpy() for x in (restart, gates, before, kept, d_gates, d_before, d_after)]
        for t, (d_h, d_product) in reversed(list(enumerate(zip(d_before[0], d_gates, strict=True)))):
            step(t, *arrays)
            d_h.addmm_(d_product, weight)

        d_weight = d_gates.flatten(0, 1).T @ before[0].flatten(0, 1)
        d_bias = d_gates.sum((0, 1))
        if not is_lstm:  # The reset gate scales the hidden share of the third block, but not the input's.
            d_gates[..., -before.shape[-1] :] = d_after[0]
        d_starts: Any = [None] * len(before)
        if any(ctx.needs_input_grad[4:]):
            d_before[:, 1:] *= restart[1:].unsqueeze(-1)
            d_starts = d_before
        return d_gates, d_weight, d_bias, None, *d_starts
