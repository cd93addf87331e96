"""The distribution of a deterministic policy with bounded actions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution

from canter.core.errors import UsageError
from canter.modules.gaussian import inside_unit


class TanhDelta(Distribution):
    """All the mass at tanh(`param`), stretched to (`low`, `high`).

    Args:
        param: the value before it is squashed.
        event_dims: the number of last dimensions that make one action.
        atol: `log_prob` is infinite for a value this near to the point, and minus infinity for any other.
        rtol: adds to `atol`, in proportion to the point.
        safe: has no effect, since the point always stays inside the bounds.
    """

    arg_constraints = {}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self,
        param: Tensor,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        event_dims: int = 1,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        safe: bool = True,
    ) -> None:
        # Tensors are not read, which would stall a GPU and a capture.
        if not (isinstance(low, Tensor) or isinstance(high, Tensor) or low < high):
            raise UsageError(f"low must be below high: got {low} and {high}.")
        split = param.ndim - event_dims
        super().__init__(param.shape[:split], param.shape[split:], validate_args=False)
        self.param, self.low, self.high, self.atol, self.rtol = param, low, high, atol, rtol

    @property
    def mode(self) -> Tensor:
        radius = (self.high - self.low) / 2
        return inside_unit(self.param.tanh()) * radius + (self.low + radius)

    mean = deterministic_sample = mode

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.mode.expand((*sample_shape, *self.param.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        near = torch.isclose(value, self.mode, self.rtol, self.atol)
        near = near.flatten(-len(self.event_shape)).all(-1) if self.event_shape else near
        return torch.where(near, math.inf, -math.inf)
