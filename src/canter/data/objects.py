"""Copying, stacking and saving items that are not made of tensors alone."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import (
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_tensor_collection,
    lazy_stack,
)

from canter.core.arrays import TORCH_DTYPES, to_host
from canter.core.errors import UsageError


def copy_tensors(item: Any) -> Any:
    """`item` with new containers, tensors and arrays. Objects of other classes are shared."""
    if isinstance(item, torch.Tensor) or is_tensor_collection(item):
        return item.detach().clone()
    if isinstance(item, np.ndarray):
        return item.copy()
    if type(item) is dict:
        return {key: copy_tensors(value) for key, value in item.items()}
    if type(item) in (list, tuple) or _is_named_tuple(item):
        return _like(item, [copy_tensors(value) for value in item])
    return item


def largest_array(item: Any) -> int:
    """The bytes of the largest tensor or array that `item` is, or that its containers hold."""
    if isinstance(item, dict | TensorDict):
        item = list(item.values())
    if isinstance(item, list | tuple):
        return max(map(largest_array, item), default=0)
    return item.nbytes if isinstance(item, torch.Tensor | np.ndarray) else 0


def stack(items: Sequence[Any], nested: bool = False) -> Any:
    """One container of stacked tensors where `items` are alike; a list wherever they are not."""
    if not items or any(type(item) is not type(items[0]) for item in items):
        return list(items)
    first = items[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        if all(item.shape == first.shape for item in items):
            return torch.stack(list(items)) if isinstance(first, torch.Tensor) else np.stack(items)
    elif is_tensor_collection(first):
        if all(item.batch_size == first.batch_size for item in items):
            one_device = all(item.device == first.device for item in items)
            return lazy_stack([item if one_device else item.copy().clear_device_() for item in items])
    elif type(first) is dict:
        if first and all(item.keys() == first.keys() for item in items):
            return {key: stack([item[key] for item in items], nested=True) for key in first}
    elif type(first) in (list, tuple) or _is_named_tuple(first):
        if first and all(len(item) == len(first) for item in items):
            return _like(first, [stack(values, nested=True) for values in zip(*items, strict=True)])
    elif nested and isinstance(first, bool | int | float | np.number | np.bool_):
        return torch.tensor(items)
    return list(items)


def encode(item: Any) -> tuple[str, Any]:
    """`item` as a tagged tree that an archive can hold. Only objects of unknown classes are pickled."""
    if item is None or type(item) in (bool, int, float, str, bytes):
        return "plain", item
    if isinstance(item, torch.Tensor):
        return "tensor", (item.detach(), str(item.device))
    if isinstance(item, np.ndarray | np.generic) and item.dtype in TORCH_DTYPES:
        return "array" if isinstance(item, np.ndarray) else "scalar", np.asarray(item)
    if isinstance(item, NonTensorData | NonTensorStack):
        return "non-tensor", (encode(item.tolist()), item.ndim)
    if isinstance(item, TensorDictBase):
        if hasattr(item, "tensordicts"):  # A lazy stack, whose members may differ in shape.
            return "lazy", ([encode(member) for member in item.unbind(item.stack_dim)], item.stack_dim)
        entries = {name: encode(value) for name, value in item.items()}
        return "tensordict", (entries, tuple(item.shape), None if item.device is None else str(item.device))
    if type(item) is dict:
        return "dict", [(encode(key), encode(value)) for key, value in item.items()]
    if type(item) in (list, tuple):
        return type(item).__name__, [encode(value) for value in item]
    try:
        return "pickle", pickle.dumps(item)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"The buffer holds a {type(item).__name__} that cannot be saved: {error}") from error


def decode(node: tuple[str, Any], allow_pickle: bool) -> Any:
    """The inverse of `encode`. The result shares no memory with `node`."""
    tag, content = node
    match tag:
        case "plain":
            return content
        case "tensor":
            return content[0].to(usable_device(content[1]), copy=True)
        case "array":
            return np.array(to_host(content))
        case "scalar":
            return np.array(to_host(content))[()]
        case "non-tensor":
            return _non_tensor(decode(content[0], allow_pickle), content[1])
        case "lazy":
            return lazy_stack([decode(member, allow_pickle) for member in content[0]], content[1])
        case "tensordict":
            entries = {name: decode(value, allow_pickle) for name, value in content[0].items()}
            return TensorDict(entries, content[1], device=content[2] and usable_device(content[2]))
        case "dict":
            return {decode(key, allow_pickle): decode(value, allow_pickle) for key, value in content}
        case "list" | "tuple":
            values = [decode(value, allow_pickle) for value in content]
            return values if tag == "list" else tuple(values)
    if not allow_pickle:
        raise UsageError(
            "This buffer holds pickled Python objects, and loading those can run any code. "
            "If you trust where it came from, pass allow_pickle=True."
        )
    return pickle.loads(content)


def usable_device(name: str) -> torch.device:
    """The device called `name`, or the CPU on a machine that lacks it."""
    device, accelerator = torch.device(name), torch.accelerator.current_accelerator(check_available=True)
    return device if accelerator is not None and accelerator.type == device.type else torch.device("cpu")


def _non_tensor(value: Any, dims: int) -> Any:
    return (
        NonTensorStack(*(_non_tensor(inner, dims - 1) for inner in value)) if dims else NonTensorData(value)
    )


def _is_named_tuple(item: Any) -> bool:
    return isinstance(item, tuple) and hasattr(item, "_make")


def _like(model: Any, values: list[Any]) -> Any:
    return model._make(values) if _is_named_tuple(model) else type(model)(values)
