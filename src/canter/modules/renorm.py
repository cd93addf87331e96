"""Batch renormalisation."""

import math

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError


class BatchRenorm1d(nn.Module):
    """Batch renormalisation (Ioffe, 2017) of `[batch, features]` or `[batch, features, length]`.

    Training gives (x − μ) / σ · r + d by the batch's μ and σ, where the constants r and d correct those towards the
    running statistics. Evaluation uses the running statistics alone. A learned scale and shift follow.

    Args:
        num_features: the size of the second dimension.
        momentum: the share of each batch in the running statistics.
        eps: added to variances.
        max_r: r stays between 1 / `max_r` and `max_r`.
        max_d: d stays within ±`max_d`.
        warmup_steps: for this many batches it is plain batch norm, with r = 1 and d = 0.
        smooth: bring r and d in gradually over those batches.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.01,
        eps: float = 1e-5,
        max_r: float = 3.0,
        max_d: float = 5.0,
        warmup_steps: int = 10000,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        for name, value, least, most in (
            ("num_features", num_features, 1, math.inf),
            ("momentum", momentum, 0, 1),
            ("eps", eps, 0, math.inf),
            ("max_r", max_r, 1, math.inf),
            ("max_d", max_d, 0, math.inf),
            ("warmup_steps", warmup_steps, 0, math.inf),
        ):
            if not least <= value <= most:
                raise UsageError(f"BatchRenorm1d's {name} must be in [{least}, {most}], not {value}.")
        self.num_features, self.momentum, self.eps = num_features, momentum, eps
        self.max_r, self.max_d, self.warmup_steps, self.smooth = max_r, max_d, warmup_steps, smooth
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[1] != self.num_features:
            raise UsageError(f"BatchRenorm1d takes [batch, {self.num_features}, ...], not {list(x.shape)}.")
        shape = (-1, *[1] * (x.ndim - 2))
        if self.training:
            mean, scale, shift = self._by_batch(x, shape)
        else:
            mean, shift = self.running_mean.clone(), self.bias  # A later call in training writes to it.
            scale = self.weight * (self.running_var + self.eps).rsqrt()
        return torch.addcmul(shift.view(shape), x - mean.view(shape), scale.view(shape))

    def _by_batch(self, x: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """What is subtracted from each feature, what it is then multiplied by, and what is added."""
        if x.dtype != self.running_mean.dtype:  # As under autocast.
            x = x.to(self.running_mean.dtype)
        dims, count = [0, *range(2, x.ndim)], x.numel() // self.num_features
        if count < 2:
            raise UsageError("In training, BatchRenorm1d needs two rows or more. To act, call eval() first.")
        mean = x.mean(dims)
        variance = (x - mean.view(shape)).square().mean(dims)
        deviation = (variance + self.eps).sqrt()
        with torch.no_grad():
            seen, running = self.num_batches_tracked, (self.running_var + self.eps).sqrt()
            is_gradual = self.smooth and self.warmup_steps > 0
            share = (seen / self.warmup_steps).clamp(max=1) if is_gradual else seen >= self.warmup_steps
            r = 1 + share * ((deviation / running).clamp(1 / self.max_r, self.max_r) - 1)
            d = share * ((mean - self.running_mean) / running).clamp(-self.max_d, self.max_d)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (count / (count - 1)), self.momentum)
            seen.add_(1)
        return mean, self.weight * r / deviation, self.weight * d + self.bias
