"""Finding a module's entries in a batch or a spec, with errors that say what is missing."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.core.specs import Composite, TensorSpec

Spec = TensorSpec | Composite


def read(data: TensorDictBase, key: Key, reader: nn.Module, remedy: str = "") -> torch.Tensor:
    value = data.get(key, None)
    if value is None:
        present = list(data.keys(include_nested=True, leaves_only=True))
        raise UsageError(
            f"{type(reader).__name__} needs {key!r}, but its input holds {present}. {remedy}".strip()
        )
    return value


def flag_like(flag: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A flag, with or without its last dimension of 1, spread over `shape`, which starts as it does."""
    leading = flag.shape[:-1] if flag.shape[-1:] == (1,) else flag.shape
    if leading != tuple(shape[: len(leading)]):
        raise UsageError(f"A flag of shape {tuple(flag.shape)} does not fit rows of shape {tuple(shape)}.")
    return flag.bool().reshape((*leading, *[1] * (len(shape) - len(leading)))).expand(shape)


def spec_at(spec: Any, key: Key) -> TensorSpec:
    """The spec of `key`, from that spec itself or from a Composite that holds it."""
    if isinstance(spec, Composite):
        if key not in spec.leaves():
            raise UsageError(f"The spec has no entry {key!r}: it holds {spec.keys(True, True)}.")
        return spec[key]
    if not isinstance(spec, TensorSpec):
        found = f"{type(spec).__module__}.{type(spec).__name__}"
        raise UsageError(f"{key!r} needs one of canter's specs, such as env.action_spec, not a {found}.")
    return spec


def as_composite(spec: Spec | None, key: Key) -> Composite | None:
    """The spec of a module's outputs. A spec of one tensor describes `key`."""
    if spec is None or isinstance(spec, Composite):
        return spec
    return Composite({key: spec_at(spec, key)})


def without_repeats(bound: torch.Tensor) -> torch.Tensor:
    """`bound` less the leading dimensions that only repeat it, so that a batched env's fits any batch."""
    while bound.ndim and len(bound) and (bound == bound[0]).all():
        bound = bound[0]
    return bound.detach().clone()
