"""Specs, with TorchRL's further names."""

from typing import Any

import torch
from tensordict import TensorDictBase

from canter.core import specs
from canter.core.specs import MultiOneHot
from canter.core.specs import Unbounded as UnboundedContinuous
from canter.core.specs.continuous import Interval as ContinuousBox
from canter.core.specs.discrete import Options as CategoricalBox

__all__ = [
    "DEVICE_TYPING",
    "CategoricalBox",
    "Composite",
    "ContinuousBox",
    "MultiOneHot",
    "UnboundedContinuous",
]

DEVICE_TYPING = torch.device | str | int


class Composite(specs.Composite):
    """Projects in place, and so do the groups in it."""

    def __setitem__(self, key: Any, spec: Any) -> None:
        super().__setitem__(key, adopted(spec))

    def project(self, value: TensorDictBase) -> TensorDictBase:
        return value.update(super().project(value))

    def is_empty(self) -> bool:
        return not self.leaves()


def adopted(spec: Any) -> Any:
    """`spec`, as this module's `Composite` if it is canter's."""
    if type(spec) is not specs.Composite:
        return spec
    return Composite(dict(spec.items()), shape=spec.shape, device=spec.device, names=spec.names)
