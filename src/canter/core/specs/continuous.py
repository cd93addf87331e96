"""Specs of numbers in an interval."""

from typing import Any, NamedTuple

import numpy as np
import torch

from canter.core.specs.base import Device, Shape, TensorSpec, as_shape


class Interval(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Bounded(TensorSpec):
    """Values in `[low, high]`, element by element. Either bound may be infinite.

    Args:
        low: a number, or an array that broadcasts to `shape`.
        high: likewise, and nowhere below `low`.
        shape: by default that of the bounds.
        device: by default that of `low`, or the CPU.
        dtype: by default torch's default float.
    """

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if device is None and isinstance(low, torch.Tensor):
            device = low.device
        dtype = dtype or torch.get_default_dtype()
        low, high = (torch.as_tensor(bound, dtype=dtype).detach() for bound in (low, high))
        shape = torch.broadcast_shapes(low.shape, high.shape) if shape is None else as_shape(shape)
        super().__init__(shape, device, dtype)
        try:
            self.low, self.high = (bound.to(self.device).expand(self.shape).clone() for bound in (low, high))
        except RuntimeError as error:
            shapes = f"{list(low.shape)} and {list(high.shape)}"
            raise ValueError(f"Bounds of shapes {shapes} do not broadcast to {list(self.shape)}.") from error
        if not (_comparable(low) <= _comparable(high)).all():
            raise ValueError(f"Every low bound must be at most its high bound, and not NaN: got {self}.")

    @property
    def space(self) -> Interval:
        return Interval(self.low, self.high)

    def _parameters(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high}

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        if not self.dtype.is_floating_point:
            wide: Any = np.uint64 if self.dtype is torch.uint64 else np.int64
            first, last = (bound.cpu().numpy().astype(wide) for bound in self.space)
            return rng.integers(first, last, shape, wide, endpoint=True)
        low, high = self.low.cpu().double().numpy(), self.high.cpu().double().numpy()
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        start, end, share = np.where(has_low, low, 0.0), np.where(has_high, high, 0.0), rng.random(shape)
        # Weighted this way round, the widest finite bounds do not overflow.
        uniform = np.clip(start * (1 - share) + end * share, low, high)
        if has_low.all() and has_high.all():
            return uniform
        normal = rng.standard_normal(shape)
        cases = [has_low & has_high, has_low, has_high]
        return np.select(cases, [uniform, start + np.abs(normal), end - np.abs(normal)], normal)

    def _inside(self, value: torch.Tensor) -> torch.Tensor:
        value = _comparable(value)
        return (value >= _comparable(self.low)) & (value <= _comparable(self.high))

    def project(self, value: torch.Tensor) -> torch.Tensor:
        return torch.clamp(value, self.low, self.high)


class Unbounded(TensorSpec):
    """Any value of the dtype but NaN.

    Args:
        shape: the whole shape, with the env's batch dimensions.
        device: where values are made; by default the CPU.
        dtype: by default torch's default float.
    """

    def __init__(
        self, shape: Shape | None = (1,), device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(shape, device, dtype or torch.get_default_dtype())

    @property
    def space(self) -> Interval:
        low, high = self._limits()
        return Interval(self.zero().fill_(low), self.zero().fill_(high))

    def _limits(self) -> tuple[Any, Any]:
        if self.dtype is torch.bool:
            return 0, 1
        info = torch.finfo(self.dtype) if self.dtype.is_floating_point else torch.iinfo(self.dtype)
        return info.min, info.max

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        if self.dtype.is_floating_point:
            return rng.standard_normal(shape)
        low, high = self._limits()
        return rng.integers(low, high, shape, endpoint=True)

    def _inside(self, value: torch.Tensor) -> torch.Tensor:
        return ~value.isnan()

    def project(self, value: torch.Tensor) -> torch.Tensor:
        return value


def _comparable(values: torch.Tensor) -> torch.Tensor:
    """torch cannot compare unsigned numbers of more than a byte."""
    return values.double() if values.dtype in (torch.uint16, torch.uint32, torch.uint64) else values
