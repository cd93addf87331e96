"""Replay buffers, storages, writers and samplers, with TorchRL's further keywords."""

import operator
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict

from canter import data
from canter.core.errors import UsageError
from canter.core.record import nest
from canter.data.samplers.base import Sampler
from canter.data.storages.base import Storage
from canter.torchrl.parts.keywords import Keywords

__all__ = [
    "CompressedListStorage",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "PrioritizedReplayBuffer",
    "PrioritizedSliceSampler",
    "ReplayBuffer",
    "RoundRobinWriter",
    "Sampler",
    "SliceSampler",
    "Storage",
    "TensorDictMaxValueWriter",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
    "TensorStorage",
]


class ReplayBuffer(Keywords, data.ReplayBuffer):
    _no_effect: ClassVar[Any] = ("pin_memory", "compilable", "delayed_init")
    _fixed: ClassVar[Any] = {"checkpointer": None, "service_backend": "direct"}

    _storage = property(lambda buffer: buffer.storage)
    _sampler = property(lambda buffer: buffer.sampler)
    _writer = property(lambda buffer: buffer.writer)

    def __init__(self, *, shared: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.shared = shared

    def __getstate__(self) -> dict[str, Any]:
        if self.shared:
            raise UsageError(
                "A buffer lives in one process, so another would get a copy that shares nothing. "
                "Give it to a collector as replay_buffer=, which writes its workers' steps into it."
            )
        return vars(self)


class TensorDictReplayBuffer(ReplayBuffer, data.TensorDictReplayBuffer):
    pass


class PrioritizedReplayBuffer(ReplayBuffer, data.PrioritizedReplayBuffer):
    pass


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer, data.TensorDictPrioritizedReplayBuffer):
    pass


class _Storage(Keywords, Storage):
    def contains(self, index: int) -> bool:
        return 0 <= operator.index(index) < len(self)

    def dumps(self, path: Any) -> None:
        self._in_a_buffer().dumps(path)

    def loads(self, path: Any) -> None:
        self._in_a_buffer().loads(path)

    def _in_a_buffer(self) -> data.ReplayBuffer:
        if any(kind._follows_writes for kind in self._sampler_kinds):
            raise UsageError("A prioritized or slice sampler reads this storage. Save and load its buffer.")
        buffer = data.ReplayBuffer(storage=self, generator=0)  # Which takes no draw from torch.
        self._sampler_kinds.pop()  # It is gone in a moment, and must not keep another sampler off.
        return buffer


class ListStorage(_Storage, data.ListStorage):
    _no_effect: ClassVar[Any] = ("compilable",)
    _fixed: ClassVar[Any] = {"device": None}


class CompressedListStorage(ListStorage, data.CompressedListStorage):
    _fixed: ClassVar[Any] = {"device": "cpu", "compression_fn": None, "decompression_fn": None}


class TensorStorage(_Storage, data.TensorStorage):
    _no_effect: ClassVar[Any] = ("compilable",)
    _fixed: ClassVar[Any] = {"ndim": 1}


class LazyTensorStorage(_Storage, data.LazyTensorStorage):
    _no_effect: ClassVar[Any] = ("compilable", "consolidated", "shared_init", "cleanup_memmap")

    @property
    def _storage(self) -> TensorDict:
        """The tensors themselves, at their full length, which TorchRL's programs look at."""
        if self._store_once or self.ndim != 1:
            raise UsageError("These rows do not lie as TorchRL's would. Read them as storage[:].")
        return TensorDict(
            nest({key: self._shown(array) for key, array in self._arrays.items()}), [self._capacity]
        )

    def _shown(self, array: Any) -> Any:
        return array


class LazyMemmapStorage(LazyTensorStorage, data.LazyMemmapStorage):
    _no_effect: ClassVar[Any] = ("compilable", "shared_init", "auto_cleanup")

    def __init__(self, max_size: int, *, device: Any = "cpu", **options: Any) -> None:
        if device not in (None, "auto") and torch.device(device).type != "cpu":
            raise UsageError(
                f"A file's rows are on the CPU, and not on {device}. To move samples, give the buffer "
                "transform=lambda batch: batch.to(device)."
            )
        super().__init__(max_size, **options)

    def _shown(self, array: Any) -> Any:
        tensor: Any = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
        tensor.filename = self._path and str(self._path)
        return tensor


class RoundRobinWriter(Keywords, data.RoundRobinWriter):
    _no_effect: ClassVar[Any] = ("compilable",)
    _fixed: ClassVar[Any] = {"track_generations": False}


class TensorDictRoundRobinWriter(RoundRobinWriter, data.TensorDictRoundRobinWriter):
    pass


class TensorDictMaxValueWriter(RoundRobinWriter, data.TensorDictMaxValueWriter):
    pass


class SliceSampler(Keywords, data.SliceSampler):
    _no_effect: ClassVar[Any] = ("cache_values", "compile", "use_gpu")
    _fixed: ClassVar[Any] = {"span": False, "pad_output": False, "truncated_key": ("next", "truncated")}


class PrioritizedSliceSampler(SliceSampler, data.PrioritizedSliceSampler):
    pass
