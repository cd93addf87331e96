"""What an env observes and takes: all that an agent must know of it."""

from collections import OrderedDict
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core.record import Key, as_key
from canter.envs.adapters.spaces import SpaceCodec
from canter.training.spaces.actions import Actions
from canter.training.spaces.features import Features


@dataclass(frozen=True)
class Interface:
    observation_space: spaces.Space
    action_space: spaces.Space
    mask_key: Key | None = None  # Where a step holds the mask of legal actions.
    one_hot_action: bool = False  # The env takes its Discrete action as a one-hot vector.
    atari: bool = False  # Observations are stacks of ALE's preprocessed frames.

    @cached_property
    def observation_codec(self) -> SpaceCodec:
        return SpaceCodec(self.observation_space, "observation", categorical=True)

    @cached_property
    def action_codec(self) -> SpaceCodec:
        return SpaceCodec(self.action_space, "action", categorical=True)

    @cached_property
    def features(self) -> Features:
        return Features(self.observation_codec.spec.leaves(), self.mask_key)

    @cached_property
    def actions(self) -> Actions:
        return Actions(self.action_codec.spec.leaves())

    @property
    def discrete(self) -> bool:
        return self.actions.discrete

    @property
    def has_images(self) -> bool:
        return bool(self.features.image_scales)

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {name: _describe(values[name]) for name in ("observation_space", "action_space")}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Interface":
        built: dict[str, Any] = {name: _build(values[name]) for name in ("observation_space", "action_space")}
        if isinstance(values["mask_key"], list):
            built["mask_key"] = as_key(tuple(values["mask_key"]))
        return cls(**values | built)


def _describe(space: Any) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            return {"kind": "Dict", "spaces": [[name, _describe(member)] for name, member in space.items()]}
        case spaces.Tuple():
            return {"kind": "Tuple", "spaces": [_describe(member) for member in space]}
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
        case "Box":
            shape, dtype = tuple(arguments["shape"]), arguments["dtype"]
            low, high = (np.full(shape, arguments[side], dtype) for side in ("low", "high"))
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
