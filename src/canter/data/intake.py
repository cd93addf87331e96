"""What users write, made into the batches that a storage takes."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensor_collection, is_tensorclass

from canter.core.errors import UsageError
from canter.core.record import Record, as_key
from canter.data.batch import Batch, NotTensorsError, as_batch, split, stack_records


class Destination(Protocol):
    """What is needed of a storage."""

    ndim: int
    _takes_any_item: bool


def batches_of_rows(data: Any, storage: Destination) -> list[Batch]:
    """For `extend`: a list holds items, and any other container holds their entries, stacked."""
    if isinstance(data, TensorDictBase):
        if not data.ndim:
            raise UsageError("This TensorDict has no batch dimension. Give it one, or use add for one item.")
        if data.ndim < storage.ndim:
            data = data.unsqueeze(0)
        if isinstance(data, LazyStackedTensorDict):  # Its members may differ in keys and shapes.
            return _batches_of_items(data.unbind(0), storage)
    elif is_sequence_of_items(data):
        return _batches_of_items(data, storage)
    any_item = storage._takes_any_item
    if any_item and is_tensorclass(data):
        return _batches_of_items(data, storage)
    try:
        record, structure = split(data, storage.ndim, convert=not (any_item and isinstance(data, tuple)))
    except NotTensorsError:
        if not any_item or isinstance(data, dict | str):
            raise
        return _batches_of_items(data, storage)
    return [as_batch(record, structure, storage.ndim)]


def batches_of_item(data: Any, storage: Destination) -> list[Batch]:
    """For `add`: one item or, with two dimensions, one step of each env."""
    if storage._takes_any_item:
        return _batches_of_items([data], storage)
    envs = storage.ndim == 2 and not (isinstance(data, TensorDictBase) and not data.ndim)
    record, structure = split(data, int(envs))
    new_axes = (slice(None), None) if envs else (None,) * storage.ndim
    if envs and not all(array.ndim for array in record.values()):
        raise UsageError("With ndim=2, add takes one step of each env: every entry must start with [envs].")
    return [as_batch({key: array[new_axes] for key, array in record.items()}, structure, storage.ndim)]


def is_sequence_of_items(data: Any) -> bool:
    if isinstance(data, tuple):  # As `unbind` returns it.
        return all(isinstance(item, TensorDictBase) and not item.ndim for item in data)
    return isinstance(data, list | range)


def tensors_in(item: Any, path: tuple[str, ...] = ()) -> Record:
    """The tensors of an item that holds other things too, for samplers to read."""
    record: Record = {}
    if isinstance(item, dict | TensorDictBase):
        for name in item.keys():  # noqa: SIM118
            try:
                value = item.get(name)
            except RuntimeError:  # A lazy stack of unlike shapes.
                continue
            if isinstance(name, str) and isinstance(value, torch.Tensor):
                record[as_key((*path, name))] = value
            elif isinstance(name, str) and (isinstance(value, dict) or is_tensor_collection(value)):
                record |= tensors_in(value, (*path, name))
    return record


def _batches_of_items(items: Iterable[Any], storage: Destination) -> list[Batch]:
    if not storage._takes_any_item:
        parts = [split(item, storage.ndim - 1) for item in items]
        records = [record for record, _ in parts]
        return [as_batch(stack_records(records), parts[0][1], storage.ndim)] if parts else []
    batches = []
    for item in items:
        try:
            record, structure = split(item, 0, convert=False)
            batches.append(as_batch({key: array[None] for key, array in record.items()}, structure, 1))
        except UsageError:
            record = {key: tensor[None] for key, tensor in tensors_in(item).items()}
            batches.append(Batch(record, {}, 1, objects=[item]))
    return batches
