"""Diagonal Gaussians, plain and squashed. They validate no values and read nothing back from a device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints, register_kl
from torch.nn.functional import softplus

from canter.core.errors import UsageError

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_LOG_FOUR = math.log(4)


class _Gaussian(Distribution):
    """The parameters and shapes of N(loc, scale²), whose last `event_dims` dimensions are one event."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012
    has_rsample = True
    _validate_args = False

    def __init__(self, loc: Tensor, scale: Tensor | float, event_dims: int, loc_limit: float | None) -> None:
        if loc is None or scale is None:
            raise UsageError(
                f"{type(self).__name__} got no {'loc' if loc is None else 'scale'}. "
                "Check that the actor's network writes the keys that its in_keys name."
            )
        if loc_limit is not None:
            loc = (loc / loc_limit).tanh() * loc_limit
        spread = scale if isinstance(scale, Tensor) else torch.full_like(loc, scale)
        if spread.shape != loc.shape:
            loc, spread = torch.broadcast_tensors(loc, spread)
        if not 0 <= event_dims <= loc.ndim:
            raise UsageError(f"An event cannot span {event_dims} dimensions of shape {tuple(loc.shape)}.")
        self.loc: Tensor = loc
        self.scale: Tensor = spread
        self._event_dims = event_dims

    @property
    def batch_shape(self) -> torch.Size:
        return self.loc.shape[: self.loc.ndim - self._event_dims]

    @property
    def event_shape(self) -> torch.Size:
        return self.loc.shape[self.loc.ndim - self._event_dims :]

    @property
    def base_dist(self) -> Normal:
        """The Gaussian of each element, before any squashing."""
        return Normal(self.loc, self.scale, validate_args=False)

    def _noise(self, sample_shape: Sequence[int]) -> Tensor:
        return torch.randn((*sample_shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)

    def _sum_event(self, values: Tensor) -> Tensor:
        if self._event_dims == 1:
            return values.sum(-1)
        return values.flatten(-self._event_dims).sum(-1) if self._event_dims else values

    def _check_shape(self, value: Tensor) -> None:
        if self._event_dims and value.shape[-1:] != self.loc.shape[-1:]:
            raise UsageError(
                f"A value of shape {tuple(value.shape)} does not end in this {type(self).__name__}'s "
                f"event shape, {tuple(self.event_shape)}."
            )


class IndependentNormal(_Gaussian):
    """The diagonal Gaussian N(loc, scale²).

    Args:
        loc: the Gaussian's mean.
        scale: its standard deviation.
        tanh_loc: keep `loc` within ±`upscale`, as upscale · tanh(loc / upscale).
        event_dim: densities are summed over this many last dimensions.
    """

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor | float,
        upscale: float = 5.0,
        tanh_loc: bool = False,
        event_dim: int = 1,
    ) -> None:
        super().__init__(loc, scale, event_dim, upscale if tanh_loc else None)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self._event_dims)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = deterministic_sample = mean

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.addcmul(self.loc, self.scale, self._noise(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_shape(value)
        z = (value - self.loc) / self.scale
        return -self._sum_event(torch.addcmul(self.scale.log(), z, z, value=0.5) + _HALF_LOG_TWO_PI)

    def entropy(self) -> Tensor:
        return self._sum_event(self.scale.log() + (0.5 + _HALF_LOG_TWO_PI))


class TanhNormal(_Gaussian):
    """tanh(x) for x ~ N(loc, scale²), stretched to (low, high) (Haarnoja et al. 2018, appendix C).

    log p = log N(x) − log(1 − tanh² x) − log((high − low) / 2), summed over the last `event_dims` dimensions.
    Rounding loses x where tanh saturates, so `log_prob` of the tensor that `rsample` last returned uses the x
    that was drawn. Any other value is inverted, and one on a bound counts as just inside it. The mean, mode
    and entropy have no closed form.

    Args:
        loc: the Gaussian's mean.
        scale: its standard deviation.
        low: the lower bound of a sample, which must be finite.
        high: the upper bound, likewise.
        event_dims: by default 1, or 0 for a scalar.
        tanh_loc: keep `loc` within ±`upscale`, as upscale · tanh(loc / upscale).
        safe_tanh: has no effect, since a sample always stays inside the bounds.
    """

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor | float,
        upscale: float = 5.0,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        event_dims: int | None = None,
        tanh_loc: bool = False,
        *,
        safe_tanh: bool = True,
    ) -> None:
        if event_dims is None:
            event_dims = 0 if loc is not None and loc.ndim == 0 else 1
        super().__init__(loc, scale, event_dims, upscale if tanh_loc else None)
        if isinstance(low, int | float) and isinstance(high, int | float):
            if not -math.inf < low < high < math.inf:
                raise UsageError(f"TanhNormal needs finite bounds with low < high, not {low} and {high}.")
            self._is_stretched = low != -1 or high != 1
        else:
            low = torch.as_tensor(low, dtype=loc.dtype, device=loc.device)
            high = torch.as_tensor(high, dtype=loc.dtype, device=loc.device)
            self._is_stretched = True
        self.low, self.high = low, high
        self._radius = (high - low) / 2
        self._centre = low + self._radius
        self._last_draw: tuple[Tensor, Tensor, Tensor, bool] | None = None

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.interval(self.low, self.high), self._event_dims)

    @property
    def deterministic_sample(self) -> Tensor:
        return self._squash(self.loc)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self._squash(torch.addcmul(self.loc, self.scale, self._noise(sample_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        z = self._noise(sample_shape)
        x = torch.addcmul(self.loc, self.scale, z)
        value = self._squash(x)
        self._last_draw = value, x, z, torch.is_grad_enabled()
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        draw = self._last_draw
        # Noise drawn without gradients cannot stand for (x − loc) / scale where gradients are wanted.
        if draw is not None and value is draw[0] and (draw[3] or not torch.is_grad_enabled()):
            _, x, z, _ = draw
        else:
            self._check_shape(value)
            x = inside_unit((value - self._centre) / self._radius if self._is_stretched else value).atanh()
            z = (x - self.loc) / self.scale
        # −log(1 − tanh² x) = 2 log(2 cosh x) − log 4, and log(2 cosh x) = x + log(1 + exp(−2x)).
        log_two_cosh = torch.add(x, softplus(x, beta=-2), alpha=-2)
        log_radius = self._radius.log() if isinstance(self._radius, Tensor) else math.log(self._radius)
        constant = log_radius + (_HALF_LOG_TWO_PI + _LOG_FOUR)
        energy = torch.addcmul(self.scale.log(), z, z, value=0.5).sub(log_two_cosh, alpha=2)
        return -self._sum_event(energy + constant)

    def _squash(self, x: Tensor) -> Tensor:
        y = inside_unit(x.tanh())
        return y * self._radius + self._centre if self._is_stretched else y


def inside_unit(y: Tensor) -> Tensor:
    """`y` kept just inside (−1, 1), where atanh is finite."""
    limit = 1 - torch.finfo(y.dtype).resolution
    return y.clamp(-limit, limit)


@register_kl(IndependentNormal, IndependentNormal)
@register_kl(TanhNormal, TanhNormal)
def _gaussian_kl(p: _Gaussian, q: _Gaussian) -> Tensor:
    """Squashing both sides alike leaves the divergence as it is, so two TanhNormals must share bounds."""
    variance_ratio = (p.scale / q.scale).square()
    distance = ((p.loc - q.loc) / q.scale).square()
    return 0.5 * p._sum_event(variance_ratio + distance - 1 - variance_ratio.log())
