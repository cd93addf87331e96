"""Specs of choices among a few options."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch

from canter.core.specs.base import Device, Shape, TensorSpec, as_shape


class Options(NamedTuple):
    n: int


class _Choice(TensorSpec):
    """Whole numbers from 0 to `n - 1`."""

    def __init__(self, n: int, shape: Shape | None, device: Device, dtype: torch.dtype) -> None:
        if int(n) != n or n < 1:
            raise ValueError(f"{type(self).__name__} needs a whole number of options, at least 1: got {n}.")
        super().__init__(shape, device, dtype)
        self.n = int(n)

    @property
    def space(self) -> Options:
        return Options(self.n)

    def _parameters(self) -> dict[str, Any]:
        return {"n": self.n}

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        return rng.integers(self.n, size=shape)

    def _inside(self, value: torch.Tensor) -> torch.Tensor:
        return value == _nearest_option(value, self.n)

    def project(self, value: torch.Tensor) -> torch.Tensor:
        return _nearest_option(value, self.n).to(self.dtype)


class Categorical(_Choice):
    """One of `n` options, as an index.

    Args:
        n: the number of options, which are 0 to `n - 1`.
        shape: that of the indices; by default `[]`.
    """

    def __init__(
        self, n: int, shape: Shape | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        super().__init__(n, shape, device, dtype)


class OneHot(_Choice):
    """One of `n` options, as a vector with a single one. The shape ends in `n`.

    Args:
        n: the number of options.
        shape: by default `[n]`.
    """

    _value_dims = 1

    def __init__(
        self, n: int, shape: Shape | None = None, device: Device = None, dtype: torch.dtype = torch.bool
    ) -> None:
        super().__init__(n, _ending_in(n, shape), device, dtype)

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        return rng.integers(self.n, size=(*shape[:-1], 1)) == np.arange(self.n)

    def _inside(self, value: torch.Tensor) -> torch.Tensor:
        return ((value == 0) | (value == 1)).all(-1) & (value.sum(-1) == 1)

    def project(self, value: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.one_hot(value.double().argmax(-1), self.n).to(self.dtype)


class Binary(_Choice):
    """`n` independent bits. The shape ends in `n`, and `spec.n` is 2, the options of one bit.

    Args:
        n: the number of bits. It may be left out if `shape` is given.
        shape: by default `[n]`.
    """

    _value_dims = 1

    def __init__(
        self,
        n: int | None = None,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int8,
    ) -> None:
        if n is None and shape is None:
            raise TypeError("Binary needs n or shape.")
        super().__init__(2, shape if n is None else _ending_in(n, shape), device, dtype)


class MultiCategorical(TensorSpec):
    """Several independent choices: element `i` is an index below `nvec[i]`.

    Args:
        nvec: the number of options of each choice.
        shape: by default that of `nvec`, in whose last dimension it must end.
    """

    def __init__(
        self, nvec: Any, shape: Shape | None = None, device: Device = None, dtype: torch.dtype = torch.int64
    ) -> None:
        counts = torch.atleast_1d(torch.as_tensor(nvec, dtype=torch.int64))
        if (counts < 1).any():
            raise ValueError(f"Every choice needs at least one option: got nvec={counts.tolist()}.")
        shape = counts.shape if shape is None else _ending_in(counts.shape[-1], shape)
        super().__init__(shape, device, dtype)
        self.nvec = counts.to(self.device).expand(self.shape).clone()

    def to(self, destination: torch.dtype | Device) -> Self:
        spec = super().to(destination)
        spec.nvec = self.nvec.to(spec.device)  # The counts may not fit the new dtype.
        return spec

    def _parameters(self) -> dict[str, Any]:
        return {"nvec": self.nvec}

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        return rng.integers(self.nvec.cpu().numpy(), size=shape)

    def _inside(self, value: torch.Tensor) -> torch.Tensor:
        return value == _nearest_option(value, self.nvec)

    def project(self, value: torch.Tensor) -> torch.Tensor:
        return _nearest_option(value, self.nvec).to(self.dtype)


class MultiOneHot(TensorSpec):
    """Several independent choices, as their one-hot vectors joined end to end."""

    _value_dims = 1

    def __init__(self, nvec: Any, device: Device = None, dtype: torch.dtype = torch.bool) -> None:
        self.nvec = [int(count) for count in nvec]
        super().__init__(sum(self.nvec), device, dtype)

    def _parameters(self) -> dict[str, Any]:
        return {"nvec": self.nvec}

    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        return np.concatenate([OneHot(count)._draw(rng, shape) for count in self.nvec], -1)

    def _inside(self, value: torch.Tensor) -> torch.Tensor:
        return (value == self.project(value)).all(-1)

    def project(self, value: torch.Tensor) -> torch.Tensor:
        parts = value.split(self.nvec, -1)
        return torch.cat([OneHot(part.shape[-1], dtype=self.dtype).project(part) for part in parts], -1)


def _nearest_option(value: torch.Tensor, count: int | torch.Tensor) -> torch.Tensor:
    whole = value.nan_to_num().round().clamp(0, 2**53) if value.is_floating_point() else value
    return whole.long().clamp(min=0).clamp(max=count - 1)


def _ending_in(size: int, shape: Shape | None) -> torch.Size:
    shape = as_shape(size if shape is None else shape)
    if not shape or shape[-1] != size:
        raise ValueError(f"The shape must end in {size}: got {list(shape)}.")
    return shape
