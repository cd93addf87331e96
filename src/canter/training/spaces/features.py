"""An env's observations as the inputs of a network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Array, Key, Record, key_parts
from canter.core.specs import Binary, Categorical, MultiCategorical, TensorSpec
from canter.training.spaces.images import Image
from canter.training.spaces.stacking import FrameStack

OBSERVATION_EPS, OBSERVATION_CLIP = 1e-8, 10.0  # Of the vector's standardisation.
_MOST_ONE_HOTS = 2**22
_WIDEST_ENTITY_RANGE = 1e6  # Bounds further apart say nothing of the usual values.


class Features:
    """Joins all vectors, and all choices as one-hots, into a float32 `observation`.

    Images become `image_0`, `image_1` and so on, channels first and in their own dtype. Sequences become
    `entities_0` and so on. With `by_key`, each entry keeps its shape and values instead, as `entry_0` and so on.
    It works on NumPy arrays and on tensors, so it can be exported.

    Args:
        mask_keys: where a step holds its flags of legal options, which `legal` turns into the `action_mask`.
        sequences: the key under which each padded Sequence lies.
        largest: the largest magnitude that the env's first steps showed under each key, if it matters.
        frame_stack: a call gives one frame, and `stack` joins this many. The shapes and sizes are those of a stack.
    """

    def __init__(
        self,
        specs: dict[Key, TensorSpec],
        mask_keys: Sequence[Key] = (),
        legal: Callable[[Array], Array] | None = None,
        *,
        version: int = 1,
        sequences: Sequence[tuple[str, ...]] = (),
        largest: Mapping[Key, float] | None = None,
        by_key: bool = False,
        frame_stack: int = 1,
    ) -> None:
        specs = {key: spec for key, spec in specs.items() if by_key or key not in mask_keys}
        if not any(spec.shape.numel() for spec in specs.values()):
            raise UsageError("The env has no observation to learn from.")
        self._mask_keys, self._legal, largest = mask_keys, legal, largest or {}
        self.choices = {key: _option_counts(spec) for key, spec in specs.items() if _is_choice(spec)}
        self.entries = specs if by_key else {}
        self.sequences = [_Entities(prefix, specs, largest) for prefix in sequences if not by_key]
        taken = {*self.entries, *(key for each in self.sequences for key in each.keys)}
        rest = {key: spec for key, spec in specs.items() if key not in taken}
        images = {key: Image.of(spec, version, largest.get(key, 0.0)) for key, spec in rest.items()}
        self.images = {key: image for key, image in images.items() if image}
        self.vectors = {key: _Vector(key, spec) for key, spec in rest.items() if not images[key]}
        self.measured_keys = [*self.images, *(key for each in self.sequences for key in each.keys)]
        self.all_discrete = all(
            _is_choice(specs[key]) or isinstance(specs[key], Binary) for key in self.vectors
        )

        # The commonest observation, one flat vector, needs no more than its dtype.
        key, spec = next(iter(specs.items()))
        is_one_vector = len(specs) == 1 and spec.ndim == 1 and not (self.choices or mask_keys or by_key)
        self._only_key = key if is_one_vector else None

        example = self({key: spec.zero(1) for key, spec in specs.items()})
        example.pop("action_mask", None)
        if frame_stack > 1 and (self.sequences or by_key):
            raise UsageError(
                "--frame-stack takes neither a Sequence space nor a network that reads entries by key. "
                "Use --recurrent, or the wrapper gymnasium.wrappers:FrameStackObservation."
            )
        if frame_stack > 1:
            example = {key: arrays.concatenate([value] * frame_stack, 1) for key, value in example.items()}
        self.keys = [str(key) for key in example]
        self.shapes = {str(key): tuple(value.shape[1:]) for key, value in example.items()}
        self.dtypes = {str(key): value.dtype for key, value in example.items()}
        self.nbytes = sum(value.nbytes for value in example.values())  # Of one observation.
        self.vector_size = self.shapes.get("observation", (0,))[0]
        self.stack = FrameStack(self.shapes, frame_stack) if frame_stack > 1 else None
        self.image_scales = {
            f"image_{index}": 1 / image.divisor for index, image in enumerate(self.images.values())
        }

    def __call__(self, record: Record) -> Record:
        if self._only_key and type(array := record[self._only_key]) is np.ndarray:
            return {"observation": array.astype(np.float32, copy=False)}
        features: Record = {}
        if parts := [vector(record[key]) for key, vector in self.vectors.items()]:
            features["observation"] = parts[0] if len(parts) == 1 else arrays.concatenate(parts, 1)
        for index, (key, image) in enumerate(self.images.items()):
            features[f"image_{index}"] = _with_common_dtype(image(record[key]))
        for index, entities in enumerate(self.sequences):
            features[f"entities_{index}"] = entities(record)
        for index, (key, spec) in enumerate(self.entries.items()):
            entry = record[key] if record[key].ndim > spec.ndim else record[key][..., None]  # A scalar Box.
            features[f"entry_{index}"] = (
                _floats(entry) if spec.dtype.is_floating_point else _with_common_dtype(entry)
            )
        if self._legal and self._mask_keys[0] in record:
            flags = [record[key].reshape((record[key].shape[0], -1)) != 0 for key in self._mask_keys]
            features["action_mask"] = self._legal(
                flags[0] if len(flags) == 1 else arrays.concatenate(flags, 1)
            )
        return features

    def misfit(self, record: Record) -> Key | None:
        """The first key whose array is not finite, or holds a choice outside its space."""
        for key, array in record.items():
            counts = self.choices.get(key)
            rows = array if counts is None else array.reshape(-1, len(counts))
            if not (np.isfinite(rows) if counts is None else (rows >= 0) & (rows < counts)).all():
                return key
        return None


class _Vector:
    """`[rows, size]` floats from the values under one key; with two `leading` dimensions, for each entity."""

    def __init__(self, key: Key, spec: TensorSpec, leading: int = 1) -> None:
        self.size = self._entries = spec.shape[leading - 1 :].numel()
        self._leading = leading
        self.is_choice = _is_choice(spec)
        if self.is_choice:
            counts = _option_counts(spec)[: self._entries]
            if (size := sum(counts.tolist())) > _MOST_ONE_HOTS:
                raise UsageError(
                    f"{key!r} has {size:,} options, which is too many for a one-hot input. "
                    "Observe it as a MultiDiscrete of smaller choices, or as a Box."
                )
            self.size = size
            self._columns = (
                np.repeat(np.arange(len(counts)), counts),
                np.concatenate([np.arange(n) for n in counts]),
            )

    def __call__(self, array: Array) -> Array:
        if array.ndim != self._leading + 1:
            array = array.reshape((*array.shape[: self._leading], self._entries))
        if self.is_choice:
            choice, option = (arrays.constant_like(column, array) for column in self._columns)
            array = array[..., choice] == option
        return _floats(array)


class _Entities:
    """`[rows, capacity, width]`: each entity's numbers around ±1 and then a 1, or zeros where there is none."""

    def __init__(self, prefix: tuple[str, ...], specs: dict[Key, Any], largest: Mapping[Key, float]) -> None:
        self.keys = [key for key in specs if key_parts(key)[: len(prefix)] == prefix]
        self.prefix = prefix
        self._vectors = {key: _Vector(key, specs[key], leading=2) for key in self.keys}
        ranges = [
            _usual_range(specs[key], vector.size, largest.get(key, 0.0))
            for key, vector in self._vectors.items()
        ]
        self._centre, self._radius = (
            np.concatenate(side, dtype=np.float32) for side in zip(*ranges, strict=True)
        )
        self.width = len(self._centre) - 1

    def __call__(self, record: Record) -> Array:
        joined = arrays.concatenate([vector(record[key]) for key, vector in self._vectors.items()], 2)
        centre, radius = (arrays.constant_like(each, joined) for each in (self._centre, self._radius))
        return (joined - centre) / radius * joined[..., -1:]


def _usual_range(spec: Any, size: int, largest_seen: float) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the radius of each of an entity's numbers: by its bounds, or else by what was seen."""
    if _is_choice(spec) or isinstance(spec, Binary):
        return np.zeros(size), np.ones(size)
    low, high = (bound[0].double().numpy().ravel().clip(-1e30, 1e30) for bound in spec.space)
    bounded = (low < high) & (high - low < _WIDEST_ENTITY_RANGE)
    return np.where(bounded, (high + low) / 2, 0), np.where(bounded, (high - low) / 2, max(largest_seen, 1))


def _floats(array: Array) -> Array:
    return array.astype(np.float32, copy=False) if isinstance(array, np.ndarray) else array.float()


def _with_common_dtype(array: Array) -> Array:
    """torch can do little with unsigned numbers of more than a byte."""
    if isinstance(array, np.ndarray):
        wider = {"H": np.int32, "I": np.int64, "L": np.int64, "Q": np.int64}.get(array.dtype.char)
        return array.astype(wider) if wider else array
    longer = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}.get(
        array.dtype
    )
    return array.to(longer) if longer else array


def _is_choice(spec: TensorSpec) -> bool:
    return isinstance(spec, Categorical | MultiCategorical)


def _option_counts(spec: Any) -> np.ndarray:
    return spec.nvec.cpu().numpy().ravel() if hasattr(spec, "nvec") else np.full(spec.shape.numel(), spec.n)
