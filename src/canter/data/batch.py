"""Users' containers taken apart into flat records, and put together again."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensorclass

from canter.core.arrays import NUMPY_DTYPES, TORCH_DTYPES
from canter.core.errors import UsageError
from canter.core.record import Key, Record, nest
from canter.data.arrays import to_device
from canter.data.classes import class_named, name_of

# For the path of each container: its kind, and the batch dimensions that a TensorDict has beyond the rows.
# A tensorclass's kind also has its name, and that of a dict its keys that are integers, each after a space.
# TensorDicts with no such dimensions are left out, so the structure of a flat record is empty.
Structure: TypeAlias = dict[tuple[str, ...], tuple[str, tuple[int, ...]]]

BARE_KEY = "data"  # The key of a tensor that came in no container.
_CPU = torch.device("cpu")
_PLAIN_TENSORDICT = ("tensordict", ())


class NotTensorsError(UsageError):
    """The data holds something that no array can."""


class Batch(NamedTuple):
    """Rows to write, oldest first. With several `lanes` (envs), a step of each comes before the next step."""

    record: Record
    structure: Structure
    size: int
    lanes: int = 1
    objects: Sequence[Any] | None = None  # In place of the record, for items that are not only tensors.

    def rows(self, picked: np.ndarray) -> "Batch":
        record = {key: array[picked] for key, array in self.record.items()}
        return Batch(
            record, self.structure, len(picked), 1, self.objects and [self.objects[i] for i in picked]
        )


def split(data: Any, dims: int, convert: bool = True) -> tuple[Record, Structure]:
    """Views of the tensors in `data`, whose first `dims` dimensions count rows.

    With `convert`, NumPy arrays and numbers are taken as tensors.
    """
    record: Record = {}
    structure: Structure = {}
    _split(data, (), dims, convert, record, structure)
    return record, structure


def _split(
    data: Any, path: tuple[str, ...], dims: int, convert: bool, record: Record, into: Structure
) -> None:
    # A stack of strings is a TensorDict too, with no entries: taken as one, it would silently vanish.
    if type(data) is TensorDict or (
        isinstance(data, TensorDictBase) and not isinstance(data, NonTensorStack)
    ):
        if type(data) is not TensorDict:
            _refuse_unlike_members(data, path)
        if len(shape := data.batch_size) < dims:
            raise UsageError(
                f"A TensorDict of batch size {list(shape)} cannot give {dims} dimensions of rows."
            )
        if len(shape) > dims:
            into[path] = ("tensordict", tuple(shape[dims:]))
        children = data.items()
    elif type(data) is dict and data and all(isinstance(name, str) for name in data):
        into[path], children = ("dict", ()), data.items()
    elif convert and type(data) is dict and data and _has_distinct_names(data):
        numbers = [str(name) for name in data if type(name) is int]
        into[path], children = (
            (" ".join(["dict", *numbers]), ()),
            ((str(k), child) for k, child in data.items()),
        )
    elif convert and is_tensorclass(data) and not isinstance(data, NonTensorData | NonTensorStack):
        into[path] = (f"tensorclass {name_of(type(data))}", tuple(data.batch_size[dims:]))
        fields = ((name, getattr(data, name)) for name in data.__dataclass_fields__)
        children = ((name, child) for name, child in fields if child is not None)
    elif type(data) in (list, tuple) and data:
        into[path], children = (type(data).__name__, ()), ((str(i), child) for i, child in enumerate(data))
    else:
        if not path:
            into[path] = ("tensor", ())
        key = path if len(path) > 1 else path[0] if path else BARE_KEY
        record[key] = _as_array(data, key, convert)
        return
    for name, child in children:
        if type(child) is torch.Tensor:  # By far the commonest case, so it is spared a call.
            try:
                record[(*path, name) if path else name] = child.numpy()
                continue
            except (TypeError, RuntimeError):  # Another device or dtype, or a gradient.
                pass
        _split(child, (*path, name), dims, convert, record, into)


def _has_distinct_names(data: dict[Any, Any]) -> bool:
    return all(type(name) in (str, int) for name in data) and len(set(map(str, data))) == len(data)


def _refuse_unlike_members(data: TensorDictBase, path: tuple[str, ...]) -> None:
    """A lazy stack shows only what all its members share, so storing it could lose entries."""
    shapes = [
        {key: value.shape for key, value in member.items(include_nested=True)}
        for member in getattr(data, "tensordicts", ())
    ]
    if any(member != shapes[0] for member in shapes):
        raise NotTensorsError(
            f"The members of the lazy stack{f' at {path}' if path else ''} differ in keys or shapes. "
            "Make them alike, or use a ListStorage."
        )


def _as_array(value: Any, key: Key, convert: bool) -> Any:
    if convert and isinstance(value, np.ndarray | np.generic) and value.dtype in TORCH_DTYPES:
        return np.asarray(value)
    if convert and isinstance(value, bool | int | float):
        value = torch.tensor(value, device=_CPU)
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        return value.numpy(force=True) if value.is_cpu and value.dtype in NUMPY_DTYPES else value.detach()
    raise NotTensorsError(
        f"{key!r} is a {type(value).__name__}, but this storage holds only dense tensors, alone or in "
        "TensorDicts, tensorclasses, lists, tuples and dicts. Leave it out, or use a ListStorage."
    )


def as_batch(record: Record, structure: Structure, dims: int) -> Batch:
    """The rows of `record`, whose arrays start with [rows] or, if `dims` is 2, with [envs, time]."""
    if not record:
        raise UsageError("The data holds no tensor, so there is nothing to store.")
    first_key, first = next(iter(record.items()))
    leading = first.shape[:dims]
    for key, array in record.items():
        if array.shape[:dims] != leading or len(leading) != dims:
            raise UsageError(
                f"Every entry must start with the same {'[envs, time]' if dims == 2 else 'number of rows'}, "
                f"but {key!r} has shape {list(array.shape)}"
                + (f" and {first_key!r} has {list(first.shape)}." if key != first_key else ".")
                + " Use add for a single item."
            )
    if dims == 1:
        return Batch(record, structure, leading[0])
    lanes, size = leading[0], leading[0] * leading[1]
    if lanes == 1:
        return Batch({key: array[0] for key, array in record.items()}, structure, size)
    by_time = {key: array.swapaxes(0, 1).reshape(size, *array.shape[2:]) for key, array in record.items()}
    return Batch(by_time, structure, size, lanes)


def stack_records(records: Sequence[Record]) -> Record:
    """One record with a row for each of `records`, which must be alike."""
    first = records[0]
    for place, record in enumerate(records):
        for key in first.keys() ^ record.keys():
            raise UsageError(f"Only one of items 0 and {place} has {key!r}. All need the same keys.")
        for key, array in record.items():
            if array.shape != first[key].shape:
                raise UsageError(
                    f"{key!r} has shape {list(array.shape)} in item {place} and {list(first[key].shape)} in "
                    "item 0. Give them one shape, or use a ListStorage."
                )
    stacked = {}
    for key in first:
        arrays = [record[key] for record in records]
        tensor = next((array for array in arrays if isinstance(array, torch.Tensor)), None)
        stacked[key] = (
            np.stack(arrays) if tensor is None else torch.stack([to_device(a, tensor.device) for a in arrays])
        )
    return stacked


def row_shape(structure: Structure) -> tuple[int, ...]:
    """The batch dimensions that each stored TensorDict has."""
    return structure.get((), _PLAIN_TENSORDICT)[1]


def join(record: Record, structure: Structure, shape: tuple[int, ...], device: torch.device) -> Any:
    """The containers that `split` took apart, around `record`, whose arrays start with `shape`."""
    tree = nest(record)
    if not structure:
        return TensorDict(tree, torch.Size(shape), device=device, non_blocking=False)
    return _build(tree, (), structure, shape, device)


def _build(
    tree: Any, path: tuple[str, ...], structure: Structure, shape: tuple[int, ...], device: Any
) -> Any:
    if not isinstance(tree, dict):
        return tree
    if path and path not in structure and row_shape(structure):  # A group that sampling has added.
        return tree
    kind, extra = structure.get(path, _PLAIN_TENSORDICT)
    built = {name: _build(child, (*path, name), structure, shape, device) for name, child in tree.items()}
    kind, *details = kind.split()
    match kind:
        case "tensorclass":
            return class_named(details[0])(**built, batch_size=shape + extra, device=device)
        case "tensordict":
            return TensorDict(built, shape + extra, device=device)
        case "tensor":
            return built[BARE_KEY]
        case "dict":
            return {int(name) if name in details else name: child for name, child in built.items()}
    members = [built[str(place)] for place in range(len(built))]
    return members if kind == "list" else tuple(members)
