"""An env's observations as the inputs of a network."""

import math
from typing import Any

import numpy as np
import torch

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Array, Key, Record
from canter.core.specs import Binary, Categorical, MultiCategorical, TensorSpec

_SMALLEST_IMAGE = 8
_LARGEST_IMAGE = 160  # Larger ones are thinned out to at most this many pixels a side.


class Features:
    """Joins all vectors, and all choices as one-hots, into a float32 `observation`.

    Images become `image_0`, `image_1` and so on, channels first and in their own dtype. The mask of legal
    actions becomes `action_mask`. It works on NumPy arrays and on tensors, so it can be exported.
    """

    def __init__(self, specs: dict[Key, TensorSpec], mask_key: Key | None) -> None:
        specs = {key: spec for key, spec in specs.items() if key != mask_key}
        if not specs:
            raise UsageError("The env has no observation to learn from.")
        self._mask_key = mask_key
        self._vectors = {key: spec for key, spec in specs.items() if not _is_image(spec)}
        self._images = {key: spec for key, spec in specs.items() if _is_image(spec)}
        self.choices = {key: _option_counts(spec) for key, spec in self._vectors.items() if _is_choice(spec)}
        self._one_hot_columns = {
            key: (np.repeat(np.arange(len(counts)), counts), np.concatenate([np.arange(n) for n in counts]))
            for key, counts in self.choices.items()
        }
        self.all_discrete = all(
            _is_choice(spec) or isinstance(spec, Binary) for spec in self._vectors.values()
        )

        # The commonest observation, one flat vector, needs no more than its dtype.
        key, spec = next(iter(specs.items()))
        is_one_vector = len(specs) == 1 and spec.ndim == 1 and not (self.choices or mask_key)
        self._only_key = key if is_one_vector else None

        example = self({key: spec.zero(1) for key, spec in specs.items()})
        self.keys = [str(key) for key in example]
        self.shapes = {str(key): tuple(value.shape[1:]) for key, value in example.items()}
        self.dtypes = {str(key): value.dtype for key, value in example.items()}
        self.nbytes = sum(value.nbytes for value in example.values())  # Of one observation.
        self.vector_size = self.shapes.get("observation", (0,))[0]
        self.image_scales = {
            f"image_{index}": _scale(spec) for index, spec in enumerate(self._images.values())
        }

    def __call__(self, record: Record) -> Record:
        if self._only_key and type(array := record[self._only_key]) is np.ndarray:
            return {"observation": array.astype(np.float32, copy=False)}
        features: Record = {}
        if parts := [self._vector(key, record[key]) for key in self._vectors]:
            features["observation"] = parts[0] if len(parts) == 1 else arrays.concatenate(parts, 1)
        for index, key in enumerate(self._images):
            features[f"image_{index}"] = _channels_first(record[key])
        if self._mask_key in record:
            features["action_mask"] = record[self._mask_key] != 0
        return features

    def misfit(self, record: Record) -> Key | None:
        """The first key whose array is not finite, or holds a choice outside its space."""
        for key, array in record.items():
            counts = self.choices.get(key)
            rows = array if counts is None else array.reshape(-1, len(counts))
            if not (np.isfinite(rows) if counts is None else (rows >= 0) & (rows < counts)).all():
                return key
        return None

    def _vector(self, key: Key, array: Array) -> Array:
        if array.ndim != 2:
            array = array.reshape((-1, self._vectors[key].shape.numel()))
        if columns := self._one_hot_columns.get(key):
            choice, option = (arrays.like(column, array) for column in columns)
            array = array[:, choice] == option
        return array.astype(np.float32, copy=False) if isinstance(array, np.ndarray) else array.float()


def _is_choice(spec: TensorSpec) -> bool:
    return isinstance(spec, Categorical | MultiCategorical)


def _option_counts(spec: Any) -> np.ndarray:
    return spec.nvec.cpu().numpy().ravel() if hasattr(spec, "nvec") else np.full(spec.shape.numel(), spec.n)


def _is_image(spec: TensorSpec) -> bool:
    if _is_choice(spec) or not (spec.ndim == 3 or (spec.ndim == 2 and spec.dtype is torch.uint8)):
        return False
    return min(_channels_first(spec.zero(1)).shape[2:]) >= _SMALLEST_IMAGE


def _channels_first(images: Array) -> Array:
    if images.ndim == 3:
        images = images[:, None]
    elif images.shape[3] < images.shape[1]:
        images = images.swapaxes(1, 3).swapaxes(2, 3)
    stride = math.ceil(max(images.shape[2:]) / _LARGEST_IMAGE)
    return images if stride == 1 else images[:, :, ::stride, ::stride]


def _scale(spec: Any) -> float:
    """What brings an image's values to about ±1."""
    largest = max(bound.double().abs().max().item() for bound in spec.space) if hasattr(spec, "low") else 1.0
    if spec.dtype is torch.uint8 and not hasattr(spec, "low"):
        largest = 255.0
    return 1 / largest if 0 < largest < 2**16 else 1.0
