"""Specs: the shape, dtype and range of what an env takes and gives."""

from canter.core.specs.base import TensorSpec
from canter.core.specs.composite import Composite, stack_specs
from canter.core.specs.continuous import Bounded, Unbounded
from canter.core.specs.discrete import Binary, Categorical, MultiCategorical, MultiOneHot, OneHot

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "MultiCategorical",
    "MultiOneHot",
    "OneHot",
    "TensorSpec",
    "Unbounded",
    "stack_specs",
]
