"""Values as distributions over fixed bins, so that a critic can learn them by classification."""

import math

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError

_SPREAD = 0.75  # The deviation of a target's Gaussian, in bins.


class ValueBins(nn.Module):
    """Turns logits over `count` bins into values, and values into the probabilities to learn.

    The bins lie evenly in asinh of the value, so they are narrow near 0 and wider towards ±`limit`. A value's
    probabilities are a small Gaussian around it (Farebrother et al., 2024). Away from the limits, their mean is
    that value.

    Args:
        count: the number of bins.
        limit: the outermost bins' value. One beyond it counts as that.
        curvature: the outermost bins are cosh of this times as wide as the innermost.
    """

    places: Tensor
    centres: Tensor

    def __init__(self, count: int = 48, limit: float = 1.5, curvature: float = 1.0) -> None:
        super().__init__()
        if not (count >= 2 and 0 < limit < math.inf and 0 < curvature <= 20):
            raise UsageError(
                "ValueBins needs a count of 2 or more, a limit above 0 and a curvature between 0 and 20: "
                f"got {count}, {limit} and {curvature}."
            )
        self.count, self.limit = count, limit
        self._stretch, self._deviation = math.sinh(curvature) / limit, _SPREAD * 2 * curvature / (count - 1)
        places = torch.linspace(-curvature, curvature, count)
        # A Gaussian's mean grows by this factor under sinh. Left in, it would compound with each backup.
        growth = math.exp(self._deviation**2 / 2)
        self.register_buffer("places", places / self._deviation, persistent=False)
        self.register_buffer("centres", places.sinh() / (self._stretch * growth), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        """The mean value: `[..., count]` to `[...]`."""
        return (logits.softmax(-1) * self.centres).sum(-1)

    def probabilities(self, values: Tensor) -> Tensor:
        """`[...]` to `[..., count]`."""
        place = (values.clip(-self.limit, self.limit) * self._stretch).asinh() / self._deviation
        # Far bins get a tiny chance and not a denormal one, which would slow every product that follows.
        return (-0.5 * (place.unsqueeze(-1) - self.places).square()).clamp(min=-30).softmax(-1)

    def cross_entropy(self, logits: Tensor, values: Tensor) -> Tensor:
        """Of `logits` against the probabilities of `values`, whose shape broadcasts against theirs."""
        return -(self.probabilities(values) * logits.log_softmax(-1)).sum(-1)

    def extra_repr(self) -> str:
        return f"count={self.count}, limit={self.limit}"
