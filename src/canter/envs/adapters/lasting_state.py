"""What an env carries from one episode to the next, which replaying the running episode does not bring back."""

import warnings
import zlib
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import wrappers

from canter.core import snapshot
from canter.envs.adapters.stacks import foreign_layers, layers

_STATISTICS = {wrappers.NormalizeObservation: "obs_rms", wrappers.NormalizeReward: "return_rms"}
_LARGEST_WATCHED_ARRAY = 2**16  # In bytes.
_MOST_NAMED = 3


def offers_state(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def offered(layer: Any) -> list[Any] | None:
    """A frozen copy of its `state_dict()`."""
    state = layer.state_dict()
    try:
        return snapshot.freeze(dict(state) if isinstance(state, Mapping) else state)
    except snapshot.OpaqueStateError as error:
        warnings.warn(
            f"{type(layer).__name__}.state_dict() is not saved. {error} "
            "Give numbers, strings, arrays, tensors and generators, in lists, tuples and dicts.",
            stacklevel=2,
        )
        return None


def save(env: Any) -> dict[str, Any]:
    """The statistics of Gymnasium's normalisers, and the marks by which `load` sees that something else is lost."""
    statistics = [
        [vars(getattr(layer, name)), getattr(layer, "discounted_reward", None)]
        for layer, name in _normalizers(env)
    ]
    return {"statistics": snapshot.freeze(statistics), "marks": _marks(env)}


def load(env: Any, saved: Mapping[str, Any]) -> list[str]:
    """The names of the attributes that are not as they were."""
    for (layer, name), (moments, running) in zip(
        _normalizers(env), snapshot.thaw(saved["statistics"]), strict=False
    ):
        vars(getattr(layer, name)).update(moments)
        if running is not None:
            layer.discounted_reward = running
    marks = _marks(env)
    return [name for name, mark in saved["marks"].items() if marks.get(name, mark) != mark]


def warn_of_loss(names: Collection[str]) -> None:
    if names:
        warnings.warn(
            f"The env's {', '.join(sorted(names)[:_MOST_NAMED])} could not be put back as saved, so it may go on "
            "differently. To have it saved, give the env state_dict() and load_state_dict(state).",
            stacklevel=3,
        )


def has_normalizers(env: Any) -> bool:
    return bool(_normalizers(env))


def _normalizers(env: Any) -> list[tuple[Any, str]]:
    return [
        (layer, name)
        for layer in layers(env)
        for kind, name in _STATISTICS.items()
        if isinstance(layer, kind)
    ]


def _marks(env: Any) -> dict[str, str]:
    """Attributes are only compared. Setting one could hand the env a port or a handle of a process that is gone."""
    marks = {}
    for layer in (layer for layer in foreign_layers(env).values() if not offers_state(layer)):
        for name, value in vars(layer).items():
            if (mark := _mark(value)) is not None and name != "_np_random_seed":
                marks[f"{type(layer).__name__}.{name}"] = mark
    return marks


def _mark(value: Any) -> str | None:
    if isinstance(value, int | float | np.number):
        return str(value)
    if (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "biuf"
        and value.nbytes <= _LARGEST_WATCHED_ARRAY
    ):
        return str(zlib.crc32(value.tobytes()))
    return str(len(value)) if isinstance(value, list | dict | set | deque) else None
