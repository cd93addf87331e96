"""Specs and replay buffers."""

from canter.core.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    OneHot,
    TensorSpec,
    Unbounded,
)
from canter.data.buffers import ReplayBuffer
from canter.data.multi_step import MultiStep
from canter.data.prioritized_buffers import PrioritizedReplayBuffer, TensorDictPrioritizedReplayBuffer
from canter.data.samplers.prioritized import PrioritizedSampler
from canter.data.samplers.slices import PrioritizedSliceSampler, SliceSampler
from canter.data.samplers.uniform import RandomSampler, SamplerWithoutReplacement
from canter.data.storages.columns import LazyTensorStorage
from canter.data.storages.given import TensorStorage
from canter.data.storages.lists import CompressedListStorage, ListStorage
from canter.data.storages.memmap import LazyMemmapStorage
from canter.data.tensordict_buffers import TensorDictReplayBuffer
from canter.data.writers import RoundRobinWriter, TensorDictMaxValueWriter, TensorDictRoundRobinWriter

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "CompressedListStorage",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "MultiCategorical",
    "MultiStep",
    "OneHot",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomSampler",
    "ReplayBuffer",
    "RoundRobinWriter",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "TensorDictMaxValueWriter",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
    "TensorSpec",
    "TensorStorage",
    "Unbounded",
]
