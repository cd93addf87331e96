"""The spec of a TensorDict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from canter.core.record import Key, as_key, key_parts
from canter.core.specs.base import Device, Shape, TensorSpec, as_shape, generator_from_torch, joined_shape

if TYPE_CHECKING:
    from tensordict import TensorDict, TensorDictBase


class Composite:
    """The spec of a TensorDict: specs by key, possibly nested, whose shapes all start with `shape`.

    Args:
        specs: specs by key. A key may be a tuple, and a value may be a dict of specs.
        shape: the batch size of the TensorDicts that it describes.
        device: if given, every entry is moved there.
        names: of the dimensions of `shape`, in the TensorDicts that `rand` and `zero` give.
        **named_specs: more specs, by name.
    """

    def __init__(
        self,
        specs: Mapping[Any, Any] | None = None,
        /,
        *,
        shape: Shape | None = None,
        device: Device = None,
        names: Sequence[str | None] | None = None,
        **named_specs: Any,
    ) -> None:
        self.shape = as_shape(shape)
        self.device = None if device is None else torch.device(device)
        self.names: list[str | None] = [None] * self.ndim if names is None else list(names)
        if len(self.names) != self.ndim:
            raise ValueError(f"Give one name for each dimension of {list(self.shape)}: got {self.names}.")
        self._specs: dict[str, Any] = {}
        for key, spec in (*(specs or {}).items(), *named_specs.items()):
            self[key] = spec

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __setitem__(self, key: Any, spec: Any) -> None:
        name, *rest = key_parts(as_key(key))
        if rest:
            if name not in self._specs:
                self[name] = {}
            self._specs[name][tuple(rest)] = spec
            return
        if isinstance(spec, Mapping):
            spec = type(self)(spec, shape=self.shape, names=self.names)
        if not isinstance(spec, TensorSpec | Composite):
            raise TypeError(f"The entry {name!r} of a Composite must be a spec, not {type(spec).__name__}.")
        if spec.shape[: self.ndim] != self.shape:
            raise ValueError(
                f"The shape of {name!r}, {list(spec.shape)}, must start with {list(self.shape)}. "
                "Give the spec those leading dimensions, for instance with spec.expand(...)."
            )
        self._specs[name] = spec if self.device in (None, spec.device) else spec.to(self.device)

    def __getitem__(self, index: Any) -> Any:
        if not _is_key(index):
            return self._indexed(index)
        if index not in self:
            raise KeyError(f"No spec for {index!r}; the keys are {self.keys(True, True)}.")
        name, *rest = key_parts(as_key(index))
        return self._specs[name][tuple(rest)] if rest else self._specs[name]

    def __delitem__(self, key: Any) -> None:
        *groups, name = key_parts(as_key(key))
        del (self[tuple(groups)] if groups else self)._specs[name]
        if groups and not len(self[tuple(groups)]):
            del self[tuple(groups)]

    def __contains__(self, key: Any) -> bool:
        return as_key(key) in self.keys(include_nested=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def set(self, key: Any, spec: Any) -> Composite:
        self[key] = spec
        return self

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def update(self, other: Composite | Mapping[Any, Any]) -> Composite:
        """Add the specs of `other`, merging groups that both have."""
        for key, spec in other.items():
            if isinstance(spec, Composite) and isinstance(self.get(key), Composite):
                self[key].update(spec)
            else:
                self[key] = spec.clone() if isinstance(spec, Composite) else spec
        return self

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> list[tuple[Key, Any]]:
        items: list[tuple[Key, Any]] = []
        for name, spec in self._specs.items():
            is_group = isinstance(spec, Composite)
            if not (is_group and leaves_only):
                items.append((name, spec))
            if is_group and include_nested:
                items += [((name, *key_parts(key)), inner) for key, inner in spec.items(True, leaves_only)]
        return items

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[Key]:
        return [key for key, _ in self.items(include_nested, leaves_only)]

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        return [spec for _, spec in self.items(include_nested, leaves_only)]

    def leaves(self) -> dict[Key, TensorSpec]:
        """The spec of every tensor, by its full key."""
        return dict(self.items(include_nested=True, leaves_only=True))

    def _rand_from(self, rng: np.random.Generator, shape: Shape | None = None) -> TensorDict:
        return self._filled(lambda spec: spec._rand_from(rng, shape), shape)

    def rand(self, shape: Shape | None = None) -> TensorDict:
        """Random values, with the batch size `(*shape, *self.shape)`."""
        return self._rand_from(generator_from_torch(), shape)

    def zero(self, shape: Shape | None = None) -> TensorDict:
        """Zeros, with the batch size `(*shape, *self.shape)`."""
        return self._filled(lambda spec: spec.zero(shape), shape)

    def is_in(self, value: TensorDictBase) -> bool:
        """Whether `value` has every key, each inside its spec. It may have more."""
        entries = ((spec, value.get(key, None)) for key, spec in self.leaves().items())
        return all(entry is not None and spec.is_in(entry) for spec, entry in entries)

    def project(self, value: TensorDictBase) -> TensorDictBase:
        """A new TensorDict, with each entry moved to the nearest value in its spec."""
        projected = value.copy()
        for key, spec in self.leaves().items():
            projected.set(key, spec.project(value[key]))
        return projected

    def expand(self, *shape: Any) -> Composite:
        """This spec broadcast to `shape`, which is the whole new batch size."""
        size = torch.zeros(()).expand(self.shape).expand(joined_shape(shape)).shape
        names = [None] * (len(size) - self.ndim) + self.names
        return self._mapped(lambda spec: spec.expand((*size, *spec.shape[self.ndim :])), size, names)

    def clone(self) -> Composite:
        return self._mapped(lambda spec: spec.clone(), self.shape, self.names)

    def to(self, device: Device) -> Composite:
        if isinstance(device, torch.dtype):
            raise TypeError("A Composite has no single dtype: call to(dtype) on the entries that need it.")
        return (
            self
            if device is None
            else type(self)(self.clone()._specs, shape=self.shape, device=device, names=self.names)
        )

    def _indexed(self, index: Any) -> Composite:
        from tensordict import TensorDict

        layout = TensorDict(batch_size=self.shape, names=self.names if any(self.names) else None)[index]
        parts = index if isinstance(index, tuple) else (index,)
        # An ellipsis stands for the Composite's dimensions, not for those of its entries.
        has_ellipsis = any(part is Ellipsis for part in parts)
        return self._mapped(
            lambda spec: spec[(*parts, *[slice(None)] * ((spec.ndim - self.ndim) * has_ellipsis))],
            layout.batch_size,
            layout.names,
        )

    def _mapped(self, change: Callable[[Any], Any], shape: Shape, names: Sequence[str | None]) -> Composite:
        specs = {name: change(spec) for name, spec in self._specs.items()}
        return type(self)(specs, shape=shape, device=self.device, names=names)

    def _filled(self, fill: Callable[[Any], Any], shape: Shape | None) -> TensorDict:
        from tensordict import TensorDict

        leading = as_shape(shape)
        return TensorDict(
            {name: fill(spec) for name, spec in self._specs.items()},
            batch_size=(*leading, *self.shape),
            device=self.device,
            names=[None] * len(leading) + self.names if any(self.names) else None,
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Composite) and (self.shape, self._specs) == (other.shape, other._specs)

    def __repr__(self) -> str:
        entries = "".join(f"{name}={spec!r}, " for name, spec in self._specs.items())
        return f"Composite({entries}shape={list(self.shape)})"


def _is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(index) and _is_key(index[0]))


def stack_specs(specs: Sequence[Any], name: str = "spec") -> Any:
    """One spec with a new first dimension. The specs may differ in their bounds only."""
    first = specs[0]
    shape = (len(specs), *first.shape)
    for index, spec in enumerate(specs):
        if _form(spec) != _form(first):
            raise ValueError(
                f"Envs in one batch must match, but {name} is {first} in 0 and {spec} in {index}."
            )
    if isinstance(first, Composite):
        entries = {key: stack_specs([spec[key] for spec in specs], repr(key)) for key in first}
        return Composite(entries, shape=shape, device=first.device, names=[None, *first.names])
    stacked = first.expand(shape)
    for attribute, value in first._parameters().items():
        if isinstance(value, torch.Tensor):
            setattr(stacked, attribute, torch.stack([getattr(spec, attribute) for spec in specs]))
    return stacked


def _form(spec: Any) -> tuple[Any, ...]:
    if isinstance(spec, Composite):
        return spec.shape, set(spec)
    return spec.shape, type(spec), spec.dtype, getattr(spec, "n", None)
