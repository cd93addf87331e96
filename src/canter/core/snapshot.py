"""Copies of plain state, in a form that loads without unpickling: tensors, scalars, lists and dicts."""

import random
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from canter.core.record import Record, as_key, key_parts, to_array, to_tensor
from canter.core.specs import Composite, TensorSpec

_SEQUENCES = {"list": list, "tuple": tuple}
_CONFIGURATION = (TensorSpec, Composite, torch.device, torch.dtype, np.dtype, torch.Size)


class OpaqueStateError(TypeError):
    """The value is not plain state."""


def freeze(value: Any) -> list[Any]:
    """A copy of `value` as `[kind, payload]`, from which `thaw` builds it again."""
    if value is None or type(value) in (bool, int, float, str):
        return ["scalar", value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array" if isinstance(value, np.ndarray) else "number", torch.from_numpy(np.array(value))]
    if isinstance(value, torch.Tensor):
        return ["tensor", value.detach().clone()]
    if isinstance(value, np.random.Generator):
        return ["generator", freeze(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState):
        return ["random state", freeze(value.get_state(legacy=False))]
    if isinstance(value, random.Random):
        return ["random", freeze(value.getstate())]
    if isinstance(value, torch.Generator):
        return ["torch generator", [str(value.device), value.get_state()]]
    if isinstance(value, torch.nn.Module):
        return ["module", freeze(dict(value.state_dict()))]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, [freeze(item) for item in value]]
    if type(value) is deque:
        return ["deque", freeze((list(value), value.maxlen))]
    if type(value) is dict:
        return ["dict", freeze(list(value.items()))]
    raise OpaqueStateError(f"A {type(value).__name__} is not plain state.")


def thaw(frozen: list[Any], current: Any = None) -> Any:
    """The value that was frozen. Generators and modules are restored into `current`, which others may share."""
    kind, payload = frozen
    match kind:
        case "array" | "number":
            array = payload.cpu().numpy().copy()
            return array if kind == "array" else array[()]
        case "tensor":
            return payload.to(current.device if isinstance(current, torch.Tensor) else None, copy=True)
        case "generator":
            state = thaw(payload)
            if not isinstance(current, np.random.Generator):
                current = np.random.Generator(getattr(np.random, state["bit_generator"])())
            current.bit_generator.state = state
        case "random state":
            current = current or np.random.RandomState()
            current.set_state(thaw(payload))
        case "random":
            current = current or random.Random()
            current.setstate(thaw(payload))
        case "torch generator":
            current = current or torch.Generator(payload[0])
            current.set_state(payload[1].cpu())
        case "module":
            current.load_state_dict(thaw(payload))
        case "list" | "tuple":
            known = current if isinstance(current, list | tuple) and len(current) == len(payload) else None
            return _SEQUENCES[kind](map(thaw, payload, known or [None] * len(payload)))
        case "deque":
            return deque(*thaw(payload))
        case "dict":
            return dict(thaw(payload))
        case _:
            return payload
    return current


def freeze_attributes(attributes: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The attributes that are plain state, frozen, and the names of those that may hide other state."""
    frozen, opaque = {}, []
    for name, value in attributes.items():
        if isinstance(value, _CONFIGURATION):
            continue
        try:
            frozen[name] = freeze(value)
        except OpaqueStateError:
            if not callable(value):
                opaque.append(name)
    return frozen, opaque


def freeze_record(record: Record) -> list[Any]:
    return [[list(key_parts(key)), to_tensor(array).clone()] for key, array in record.items()]


def thaw_record(frozen: list[Any], device: torch.device | None = None) -> Record:
    return {as_key(tuple(key)): to_array(tensor.to(device or "cpu", copy=True)) for key, tensor in frozen}
