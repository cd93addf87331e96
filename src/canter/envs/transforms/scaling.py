"""Fixed shifts, scales and clips."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.record import Array, Key, as_key
from canter.core.specs import Bounded, TensorSpec, Unbounded
from canter.envs.transforms.dtypes import cast, float_dtype, operand
from canter.envs.transforms.keys import live_key_pairs, require_keys
from canter.envs.transforms.on_arrays import ArrayTransform


class _Affine(ArrayTransform):
    """`x * scale + loc`, or `(x - loc) / scale` with `standard_normal`. Whole numbers become float32."""

    loc: Any
    scale: Any

    def __init__(self, loc: Any, scale: Any, standard_normal: bool, eps: float, *keys: Any) -> None:
        super().__init__(*keys)
        if (loc is None) != (scale is None):
            raise UsageError(f"Give {type(self).__name__} both loc and scale.")
        self._eps = eps
        self.register_buffer("standard_normal", torch.tensor(bool(standard_normal)))
        self.register_buffer("loc", None)
        self.register_buffer("scale", None)
        if loc is not None:
            self._set(loc, scale)

    def _set(self, loc: Any, scale: Any) -> None:
        loc, scale = _constant(loc), _constant(scale)
        if not (loc.isfinite().all() and scale.isfinite().all()):
            raise UsageError(f"loc and scale must be finite: got {loc} and {scale}.")
        self.loc, self.scale = loc, torch.where(scale.abs() < self._eps, self._eps, scale)

    def apply_array(self, array: Array) -> Array:
        return self._map(array, inverse=False)

    def invert_array(self, array: Array) -> Array:
        return self._map(array, inverse=True)

    def _map(self, array: Array, inverse: bool) -> Array:
        buffers: Any = self._buffers  # Looking them up as attributes costs as much as the arithmetic.
        if buffers["loc"] is None:
            raise UsageError(
                "ObservationNorm has no loc and scale. Give them, call init_stats, or load a state_dict."
            )
        array = cast(array, float_dtype(array.dtype))
        loc, scale = operand(buffers["loc"], array), operand(buffers["scale"], array)
        return (array - loc) / scale if buffers["standard_normal"].item() != inverse else array * scale + loc

    def apply_spec(self, spec: Any) -> TensorSpec:
        dtype = float_dtype(spec.dtype)
        if self.loc is None:
            return Unbounded(spec.shape, dtype=dtype)
        for shape in (self.loc.shape, self.scale.shape):
            sizes = zip(reversed(shape), reversed(spec.shape), strict=False)
            if len(shape) > spec.ndim or any(own not in (1, size) for own, size in sizes):
                raise UsageError(f"A loc or scale of shape {list(shape)} does not fit {list(spec.shape)}.")
        if not isinstance(spec, Bounded):
            return Unbounded(spec.shape, dtype=dtype)
        ends = self.apply_array(spec.low), self.apply_array(spec.high)
        return Bounded(torch.minimum(*ends), torch.maximum(*ends), dtype=dtype)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}loc" in state_dict and f"{prefix}scale" in state_dict:
            self._set(state_dict[f"{prefix}loc"], state_dict[f"{prefix}scale"])
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._specs_changed()


class ObservationNorm(_Affine):
    """Maps `in_keys` to `x * scale + loc`, or to `(x - loc) / scale` with `standard_normal`.

    `in_keys_inv` get the inverse, which rescales actions.
    Leave out `loc` and `scale` to measure them with `init_stats`. A scale nearer to 0 than `eps` becomes `eps`.
    """

    def __init__(
        self,
        loc: Any = None,
        scale: Any = None,
        in_keys: Any = None,
        out_keys: Any = None,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
        standard_normal: bool = False,
        eps: float | None = None,
    ) -> None:
        if in_keys is None and in_keys_inv is None:
            raise UsageError('Tell ObservationNorm what to normalise, for instance in_keys=["observation"].')
        keys = (in_keys, out_keys, in_keys_inv, out_keys_inv)
        super().__init__(loc, scale, standard_normal, 1e-6 if eps is None else eps, *keys)

    @property
    def eps(self) -> float:
        """The smallest scale."""
        return self._eps

    @property
    def initialized(self) -> bool:
        """Whether `loc` and `scale` have been given, measured or loaded."""
        return self.loc is not None

    def init_stats(
        self,
        num_iter: int,
        reduce_dim: int | Sequence[int] = 0,
        cat_dim: int | None = None,
        key: Key | None = None,
        keep_dims: Sequence[int] | None = None,
    ) -> None:
        """Set `loc` and `scale` so that `num_iter` or more random frames have mean 0 and deviation 1.

        Args:
            num_iter: the least number of frames to measure.
            key: what to measure, if there are several `in_keys`.
            reduce_dim: the dimensions of `[*batch, time, *shape]` to average over, time among them.
            cat_dim: one of `reduce_dim`. Which one makes no difference.
            keep_dims: those of `reduce_dim` that stay, with size 1.
        """
        if self.initialized:
            raise UsageError("This ObservationNorm has its loc and scale already. Use a new one.")
        values = self._random_frames(num_iter, key)
        assert self.parent is not None
        time = len(self.parent.batch_size)
        reduced = {dim % values.ndim for dim in np.atleast_1d(reduce_dim).tolist()}
        kept = {dim % values.ndim for dim in keep_dims or ()}
        if not {time, *kept, time if cat_dim is None else cat_dim % values.ndim} <= reduced:
            raise UsageError(
                f"reduce_dim must include cat_dim, keep_dims and time, which is dimension {time} of "
                f"{list(values.shape)}. Try reduce_dim={tuple(range(time + 1))}."
            )
        statistics = torch.std_mean(values, tuple(reduced), keepdim=True)
        deviation, mean = (part.squeeze(tuple(reduced - kept)) for part in statistics)
        deviation = deviation.clamp(min=self._eps)
        self._set(*((mean, deviation) if self.standard_normal else (-mean / deviation, 1 / deviation)))
        try:
            self._specs_changed()
        except UsageError:
            self.loc = self.scale = None
            raise

    def _random_frames(self, count: int, key: Key | None) -> torch.Tensor:
        if self.parent is None:
            raise UsageError("init_stats runs the env: add this ObservationNorm to one first.")
        if count < 2:
            raise UsageError(f"A deviation takes at least 2 frames: got num_iter={count}.")
        keys = [source for source, _ in live_key_pairs(self)] if key is None else [as_key(key)]
        if len(keys) != 1:
            raise UsageError(f"Tell init_stats which of {keys} to measure, with key=.")
        require_keys(self, keys, [*self.parent.observation_keys, *self.parent.action_keys])
        parts, frames = [], 0
        while frames < count:
            data = self.parent.rollout(count)
            parts.append(data[keys[0]])
            frames += data.numel()
        values = torch.cat(parts, len(self.parent.batch_size))
        return values.to(float_dtype(values.dtype))


class RewardScaling(_Affine):
    """Maps the reward to `reward * scale + loc`, or to `(reward - loc) / scale` with `standard_normal`."""

    def __init__(
        self, loc: Any, scale: Any, in_keys: Any = None, out_keys: Any = None, standard_normal: bool = False
    ) -> None:
        super().__init__(loc, scale, standard_normal, 1e-6, in_keys or "reward", out_keys)


class RewardClipping(ArrayTransform):
    """Clips the reward to `[clamp_min, clamp_max]`. Either end may be left open."""

    def __init__(
        self,
        clamp_min: float | None = None,
        clamp_max: float | None = None,
        in_keys: Any = None,
        out_keys: Any = None,
    ) -> None:
        super().__init__(in_keys or "reward", out_keys)
        self.clamp_min = -math.inf if clamp_min is None else float(clamp_min)
        self.clamp_max = math.inf if clamp_max is None else float(clamp_max)
        if not self.clamp_min <= self.clamp_max:
            raise UsageError(f"clamp_min must be at most clamp_max: got {clamp_min} and {clamp_max}.")

    def apply_array(self, array: Array) -> Array:
        array = cast(array, float_dtype(array.dtype))
        if isinstance(array, np.ndarray):  # Quicker than `clip` on a few values.
            return np.minimum(np.maximum(array, self.clamp_min), self.clamp_max)
        return array.clamp(self.clamp_min, self.clamp_max)

    def apply_spec(self, spec: Any) -> TensorSpec:
        return Bounded(self.clamp_min, self.clamp_max, spec.shape, dtype=float_dtype(spec.dtype))


def _constant(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to(dtype=float_dtype(value.dtype), copy=True)
    return torch.tensor(np.asarray(value), dtype=torch.float32)
