"""What all specs of one tensor share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch

Shape: TypeAlias = int | Sequence[int]
Device: TypeAlias = torch.device | str | int | None


def as_shape(shape: Shape | None) -> torch.Size:
    if shape is None:
        return torch.Size()
    return torch.Size([int(shape)] if isinstance(shape, int | np.integer) else [int(size) for size in shape])


def joined_shape(sizes: tuple[Any, ...]) -> torch.Size:
    """The shape meant by `expand(2, 3)` or `expand((2, 3))`."""
    return as_shape(sizes[0] if len(sizes) == 1 else sizes)


def generator_from_torch() -> np.random.Generator:
    """A NumPy generator that `torch.manual_seed` controls."""
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))


class TensorSpec(ABC):
    """The base of the specs that describe one tensor: its `shape`, `dtype`, `device` and range.

    `shape` includes the env's batch dimensions. Indexing, `expand` and `unsqueeze` act on it as on a
    tensor's.
    """

    # Trailing dimensions that make up one value, and so cannot be indexed or expanded.
    _value_dims = 0

    def __init__(self, shape: Shape | None, device: Device, dtype: torch.dtype) -> None:
        self.shape = as_shape(shape)
        self.device = torch.device("cpu" if device is None else device)
        self.dtype = dtype

    @abstractmethod
    def _draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
        """Random values of the full `shape`, in any NumPy dtype."""

    @abstractmethod
    def _inside(self, value: torch.Tensor) -> torch.Tensor:
        """Which elements of `value` are allowed."""

    @abstractmethod
    def project(self, value: torch.Tensor) -> torch.Tensor:
        """The allowed value nearest to `value`."""

    def _parameters(self) -> dict[str, Any]:
        """The attributes that set the range. Tensors among them have the spec's shape."""
        return {}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _rand_from(self, rng: np.random.Generator, shape: Shape | None = None) -> torch.Tensor:
        """Random values of shape `(*shape, *self.shape)` from the given generator."""
        values = np.asarray(self._draw(rng, (*as_shape(shape), *self.shape)))
        return torch.from_numpy(values).to(self.device, self.dtype)

    def rand(self, shape: Shape | None = None) -> torch.Tensor:
        """Random values of shape `(*shape, *self.shape)`, seeded by torch's global generator."""
        return self._rand_from(generator_from_torch(), shape)

    def zero(self, shape: Shape | None = None) -> torch.Tensor:
        """Zeros of shape `(*shape, *self.shape)`, whether or not the range holds them."""
        return torch.zeros((*as_shape(shape), *self.shape), dtype=self.dtype, device=self.device)

    def is_in(self, value: torch.Tensor) -> bool:
        """Whether `value` has this dtype, ends in this shape and lies in the range."""
        return self._violation(value) is None

    def _violation(self, value: torch.Tensor) -> str | None:
        """How `value` breaks this spec, in words; None when it does not."""
        if value.ndim < self.ndim or value.shape[value.ndim - self.ndim :] != self.shape:
            return f"has shape {list(value.shape)}, which does not end in {list(self.shape)}"
        if value.dtype != self.dtype:
            return f"has dtype {value.dtype}, not {self.dtype}"
        outside = ~self._inside(value)
        if not outside.any():
            return None
        index = outside.nonzero()[0].tolist()
        return f"holds {value[tuple(index)].tolist()} at index {index}"

    def expand(self, *shape: Any) -> Self:
        """This spec broadcast to `shape`, which is the whole new shape."""
        return self._rearranged(lambda tensor: tensor.expand(joined_shape(shape)))

    def unsqueeze(self, dim: int) -> Self:
        return self._rearranged(lambda tensor: tensor.unsqueeze(dim))

    def __getitem__(self, index: Any) -> Self:
        return self._rearranged(lambda tensor: tensor[index])

    def clone(self) -> Self:
        return self._mapped(torch.clone)

    def to(self, destination: torch.dtype | Device) -> Self:
        """This spec with another dtype, or on another device."""
        if destination is None:
            return self
        if isinstance(destination, torch.dtype):
            spec = self._mapped(lambda tensor: tensor.to(destination))
            spec.dtype = destination
        else:
            spec = self._mapped(lambda tensor: tensor.to(torch.device(destination)))
            spec.device = torch.device(destination)
        return spec

    def _rearranged(self, rearrange: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        shape = rearrange(torch.zeros(()).expand(self.shape)).shape
        if self._value_dims and shape[-self._value_dims :] != self.shape[-self._value_dims :]:
            raise ValueError(f"The last dimension of {self} is one value: it cannot become {list(shape)}.")
        spec = self._mapped(lambda tensor: rearrange(tensor).clone())
        spec.shape = shape
        return spec

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        spec = copy.copy(self)
        for name, value in self._parameters().items():
            if isinstance(value, torch.Tensor):
                setattr(spec, name, change(value))
        return spec

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        if (self.shape, self.dtype, self.device) != (other.shape, other.dtype, other.device):
            return False
        pairs = zip(self._parameters().values(), other._parameters().values(), strict=True)
        return all(torch.equal(torch.as_tensor(ours), torch.as_tensor(theirs)) for ours, theirs in pairs)

    def __repr__(self) -> str:
        ranges = "".join(f"{name}={_brief(value)}, " for name, value in self._parameters().items())
        return f"{type(self).__name__}({ranges}shape={list(self.shape)}, dtype={self.dtype})"


def _brief(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value)
    values = value.detach().cpu().double().numpy()
    if values.size and (values == values.flat[0]).all():
        return f"{values.flat[0]:g}"
    return np.array2string(values, threshold=12, separator=", ", formatter={"all": "{:g}".format})
