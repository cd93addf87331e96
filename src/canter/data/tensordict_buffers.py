"""Replay buffers whose samples carry their own index and weight, and whose rows may carry their priority."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from canter.core.errors import UsageError
from canter.core.record import Key, Record, as_key, to_tensor
from canter.data.arrays import to_numpy
from canter.data.batch import Batch, row_shape
from canter.data.buffers import ReplayBuffer
from canter.data.indices import index_of, rows_at
from canter.data.samplers.prioritized import PrioritizedSampler
from canter.data.samplers.slices import SliceSampler
from canter.data.writers import TensorDictRoundRobinWriter

_LABELS = ("index", "priority_weight")


class TensorDictReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` of TensorDicts. Samples carry "index", and "priority_weight" if they are prioritized.

    Args:
        priority_key: with a prioritized sampler, the entry that gives rows their priority, both when they are
            written and in `update_tensordict_priority`.
        **arguments: those of `ReplayBuffer`.
    """

    def __init__(self, *, priority_key: Key = "td_error", **arguments: Any) -> None:
        self.priority_key = as_key(priority_key)
        super().__init__(**{"writer": TensorDictRoundRobinWriter(), **arguments})

    @torch.compiler.disable
    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Give the rows of a sample the priorities under its `priority_key`: each row the largest of its own."""
        if not isinstance(self.sampler, PrioritizedSampler):
            return
        index, priority = data.get("index", None), data.get(self.priority_key, None)
        if index is None or priority is None:
            raise UsageError(
                f"The data lacks {'index' if index is None else self.priority_key!r}. Pass a sample of this "
                f"buffer into which a loss has written {self.priority_key!r}."
            )
        if not len(rows := rows_at(self.storage, index)):
            return
        priorities = _largest_of_each(priority, len(rows))
        if data.ndim > 1 or row_shape(self.storage._structure):
            # A row's index is repeated over its dimensions, and the last counts.
            order = priorities.argsort()
            rows, priorities = rows[order], priorities[order]
        self.update_priority_flat(rows, priorities)

    def _admit(self, batch: Batch) -> tuple[Batch, np.ndarray | None]:
        kind = batch.structure.get((), ("tensordict",))[0]
        if kind != "tensordict" or not all(map(is_tensor_collection, batch.objects or ())):
            raise TypeError(f"A {type(self).__name__} takes TensorDicts. For other data, use a ReplayBuffer.")
        record, key, columns = batch.record, self.priority_key, self.storage._columns
        for label in _LABELS:  # Left from sampling, and about to be wrong.
            record.pop(label, None)
        if not isinstance(self.sampler, PrioritizedSampler) or not batch.size:
            return batch, None
        priorities = _largest_of_each(record[key], batch.size) if key in record else None
        # Any write may bring priorities or not. They are also a column if the first write brought them.
        if columns and key not in columns:
            record.pop(key, None)
        elif columns and priorities is None:
            dtype, shape = columns[key]
            default = (batch.size, *shape), self.sampler._max_priority
            record[key] = (np.full if isinstance(dtype, np.dtype) else torch.full)(*default, dtype=dtype)
        return batch, priorities

    def _labelled(self, content: Any, form: Any, rows: np.ndarray, extras: Record, sampled: bool) -> Any:
        as_column = sampled and isinstance(self.sampler, SliceSampler)
        labels = {**extras, "index": index_of(self.storage, rows.copy(), as_column)}
        if form is not None:
            inner = row_shape(form[0])
        elif is_tensor_collection(content):
            inner = tuple(content.shape[1:])
        else:
            return content
        if inner:
            for label in _LABELS:
                if label in labels:
                    value = to_tensor(labels[label])
                    value = value.reshape(len(rows), *[1] * len(inner), *value.shape[1:])
                    labels[label] = value.expand(len(rows), *inner, *value.shape[1 + len(inner) :]).clone()
        if form is not None:
            return content | labels
        for key, value in labels.items():
            content.set(key, to_tensor(value))
        return content


def _largest_of_each(priority: Any, count: int) -> np.ndarray:
    values = to_numpy(priority).astype(np.float64)
    if values.size == count:
        return values.reshape(count)
    if not values.size or values.size % count:
        raise UsageError(f"Priorities of shape {list(values.shape)} do not fit {count} rows.")
    values = values.reshape(count, -1)
    return np.where(values.min(1) < 0, values.min(1), values.max(1))  # A negative one must still be noticed.
