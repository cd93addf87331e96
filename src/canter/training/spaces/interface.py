"""What an env observes and takes: all that an agent must know of it."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.core.errors import UsageError
from canter.core.masks import MaskReader
from canter.core.record import Key, as_key, key_parts
from canter.core.spaces import SpaceCodec, walk_space
from canter.training.spaces.actions import Actions
from canter.training.spaces.features import Features
from canter.training.spaces.sequences import PRESENT, Padding, sequences_in

# Of the rules by which spaces are read. Weights mean something only under the rules that they were trained by.
VERSION = 2
_SPACES = ("observation_space", "action_space")
_LATER_FIELDS = {"frame_stack": 1, "from_data": False}  # Stored only where they differ from these.


@dataclass(frozen=True)
class Interface:
    observation_space: spaces.Space
    action_space: spaces.Space
    mask_key: Key | None = None  # Where a step holds the mask of legal actions.
    one_hot_action: bool = False  # The env takes its Discrete action as a one-hot vector.
    atari: bool = False  # Observations are stacks of ALE's preprocessed frames.
    version: int = VERSION
    in_parts: bool = False  # Each choice, and the continuous numbers, have a head of their own.
    by_key: bool = False  # The user's network takes the observation's entries as they are.
    capacity: int = 1  # The most entities in a Sequence.
    largest: tuple[
        tuple[Key, float], ...
    ] = ()  # The magnitudes that the first steps showed, which set scales.
    frame_stack: int = 1
    from_data: bool = False  # No env gave the spaces, so the action's bounds are only those that were seen.

    @cached_property
    def padding(self) -> Padding:
        return Padding(self.observation_space, self.capacity)

    @cached_property
    def observation_codec(self) -> SpaceCodec:
        """For observations that have been through `padding`."""
        return SpaceCodec(self.padding.space, "observation", categorical=True)

    @cached_property
    def action_codec(self) -> SpaceCodec:
        return SpaceCodec(self.action_space, "action", categorical=True)

    @cached_property
    def features(self) -> Features:
        return Features(
            self.observation_codec.spec.leaves(),
            self.mask_keys,
            self.actions.legal if self.mask_key else None,
            version=self.version,
            sequences=self.sequences,
            largest=dict(self.largest),
            by_key=self.by_key,
            frame_stack=self.frame_stack,
        )

    @cached_property
    def actions(self) -> Actions:
        return Actions(self.action_space, self.action_codec, self.in_parts, self.version)

    @cached_property
    def read_mask(self) -> MaskReader:
        return MaskReader(self.action_space)

    @cached_property
    def mask_keys(self) -> list[Key]:
        """`mask_key`, or the keys below it in the order of the actions that they mask."""
        if self.mask_key is None:
            return []
        prefix = key_parts(self.mask_key)
        inside = [key for key in self.observation_codec.keys if key_parts(key)[: len(prefix)] == prefix]
        order = {key_parts(key): place for place, key in enumerate(self.action_codec.keys)}

        def place(key: Key) -> int:
            path = key_parts(key)[len(prefix) :]
            return next((order[path[:end]] for end in range(len(path), 0, -1) if path[:end] in order), 0)

        return sorted(inside, key=place) or [self.mask_key]

    @property
    def mask_beside(self) -> Key | None:
        """`mask_key`, unless the observation itself holds the mask."""
        return (
            self.mask_key if self.mask_key and self.mask_keys[0] not in self.observation_codec.keys else None
        )

    @cached_property
    def sequences(self) -> list[tuple[str, ...]]:
        """What the keys of each Sequence start with."""
        key_at = self.observation_codec.key_at
        return [key_parts(key_at((*path, PRESENT)))[:-1] for path in sequences_in(self.observation_space)]

    @property
    def observation_starts(self) -> dict[Key, torch.Tensor]:
        """They fit any number of entities."""
        return starts_in(self.observation_codec.keys, Padding(self.observation_space, 1).space)

    @property
    def discrete(self) -> bool:
        return self.actions.discrete

    @property
    def has_images(self) -> bool:
        return bool(self.features.image_scales)

    def scaled_by(self, seen: Mapping[Key, float]) -> "Interface":
        """With the largest magnitudes that were `seen` in its images and entities."""
        keys = self.features.measured_keys
        return replace(self, largest=tuple((key, seen[key]) for key in keys if key in seen))

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values = {name: each for name, each in values.items() if _LATER_FIELDS.get(name, ...) != each}
        return values | {name: _describe(values[name]) for name in _SPACES}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Interface":
        if (version := values.get("version", 1)) > VERSION:
            raise UsageError(
                f"The run's spaces have format {version}, and this canter reads up to {VERSION}. Upgrade canter."
            )
        built: dict[str, Any] = {name: _build(values[name]) for name in _SPACES}
        built["mask_key"] = values["mask_key"] and _key(values["mask_key"])
        built["largest"] = stored_largest(values)
        return cls(**{**values, **built, "version": version})


def same_space(one: spaces.Space, other: spaces.Space) -> bool:
    """Gymnasium's own comparison forgives small changes of bounds, and another order of keys."""
    return _describe(one) == _describe(other)


def starts_in(keys: list[Key], space: spaces.Space) -> dict[Key, torch.Tensor]:
    """The first option of each choice that does not count from 0."""
    starts = zip(keys, (getattr(leaf, "start", 0) for _, leaf in walk_space(space)), strict=True)
    return {key: torch.tensor(np.asarray(start, np.int64)) for key, start in starts if np.any(start)}


def stored_largest(values: Mapping[str, Any]) -> tuple[tuple[Key, float], ...]:
    return tuple((_key(key), size) for key, size in values.get("largest", ()))


def _key(stored: Any) -> Key:
    return as_key(stored if isinstance(stored, str) else tuple(stored))


def _describe(space: Any) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            return {"kind": "Dict", "spaces": [[name, _describe(member)] for name, member in space.items()]}
        case spaces.Tuple():
            return {"kind": "Tuple", "spaces": [_describe(member) for member in space]}
        case spaces.Sequence():
            return {"kind": "Sequence", "space": _describe(space.feature_space), "stack": space.stack}
        case spaces.Box():
            arguments = {"low": _brief(space.low), "high": _brief(space.high), "shape": space.shape}
            return {"kind": "Box", **arguments, "dtype": space.dtype.name}
        case spaces.Discrete():
            return {
                "kind": "Discrete",
                "n": int(space.n),
                "start": int(space.start),
                "dtype": space.dtype.name,
            }
        case spaces.MultiDiscrete():
            arguments = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"kind": "MultiDiscrete", **arguments, "dtype": space.dtype.name}
    return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}


def _build(description: dict[str, Any]) -> spaces.Space:
    arguments = dict(description)
    match kind := arguments.pop("kind"):
        case "Dict":
            return spaces.Dict(OrderedDict((name, _build(member)) for name, member in arguments["spaces"]))
        case "Tuple":
            return spaces.Tuple([_build(member) for member in arguments["spaces"]])
        case "Sequence":
            return spaces.Sequence(_build(arguments["space"]), stack=arguments["stack"])
        case "Box":
            shape, dtype = tuple(arguments["shape"]), arguments["dtype"]
            low, high = (np.full(shape, np.array(arguments[side], dtype)) for side in ("low", "high"))
            return spaces.Box(low, high, shape, dtype)
    classes = {
        "Discrete": spaces.Discrete,
        "MultiDiscrete": spaces.MultiDiscrete,
        "MultiBinary": spaces.MultiBinary,
    }
    return classes[kind](**arguments)


def _brief(bound: np.ndarray) -> Any:
    """One number where all are the same, as for an image."""
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()
