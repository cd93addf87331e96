"""Specs: the shape, dtype and range of what an env takes and gives."""

from canter.core.specs.base import TensorSpec
from canter.core.specs.composite import Composite
from canter.core.specs.continuous import Bounded, Unbounded
from canter.core.specs.discrete import Binary, Categorical, MultiCategorical, OneHot

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "MultiCategorical",
    "OneHot",
    "TensorSpec",
    "Unbounded",
]
