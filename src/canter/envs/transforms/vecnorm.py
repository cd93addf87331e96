"""Normalisation by running statistics."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.moments import RunningMoments
from canter.core.record import Array, Key, Record, key_parts, next_key
from canter.core.specs import Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.dtypes import cast, float_dtype, stored_array
from canter.envs.transforms.keys import find_spec, key_pairs, live_key_pairs, put_spec, stored_key_pairs
from canter.envs.transforms.on_arrays import ArrayTransform


class VecNorm(ArrayTransform):
    """Normalises to `(x - mean) / max(deviation, eps)`, by the statistics of all that the env has given so far.

    The rows of a batched env share one set of statistics. They stand still after `freeze()` or `eval()`,
    and on stored data.

    Args:
        in_keys: by default `observation` and `reward`.
        decay: the weight left to earlier data after each step; 1 weighs all data alike.
        clip: if given, results are clipped to `±clip`.
    """

    def __init__(
        self,
        in_keys: Any = None,
        out_keys: Any = None,
        *,
        decay: float = 0.9999,
        eps: float = 1e-4,
        clip: float | None = None,
    ) -> None:
        super().__init__(*key_pairs(["observation", "reward"] if in_keys is None else in_keys, out_keys))
        if not 0 < decay <= 1:
            raise UsageError(f"decay must be above 0 and at most 1: got {decay}.")
        self.decay, self.eps, self._clip = decay, eps, clip
        self.frozen = False
        self._moments: dict[Key, RunningMoments] = {}

    def freeze(self) -> Self:
        """Stop updating the statistics."""
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Update the statistics again."""
        self.frozen = False
        return self

    @property
    def loc(self) -> dict[Key, torch.Tensor]:
        """A copy of each key's running mean."""
        return {key: torch.tensor(moments.mean) for key, moments in self._moments.items()}

    @property
    def scale(self) -> dict[Key, torch.Tensor]:
        """A copy of each key's running deviation, at least `eps`."""
        return {key: torch.tensor(moments.deviation(self.eps)) for key, moments in self._moments.items()}

    def _fit_to(self, env: EnvBase) -> None:
        for source, target in live_key_pairs(self):
            kind, spec = find_spec(self, env, source, ("observation", "reward"))
            put_spec(env, kind, target, Unbounded(spec.shape, dtype=float_dtype(spec.dtype)))
            shape, known = spec.shape[len(env.batch_size) :], self._moments.get(source)
            if known is None or (known.shape != shape and not known.count):
                self._moments[source] = RunningMoments(shape)
            elif known.shape != shape:
                raise UsageError(
                    f"VecNorm's statistics of {source!r} have shape {list(known.shape)}, "
                    f"but the env gives {list(shape)}. Use a new VecNorm."
                )

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return self._normalize(env._reset_rows(mask, given, **options), mask)

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        return self._normalize(env._step_rows(record), None)

    def _normalize(self, record: Record, new_rows: np.ndarray | None) -> Record:
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            if (array := record.get(source)) is None:
                continue
            moments = self._moments[source]
            if self._is_updating():
                host = arrays.to_host(array)
                moments.update(host if new_rows is None else host[new_rows], self.decay)
            elif new_rows is not None and not (self.frozen or moments.count):
                warnings.warn(
                    "This VecNorm is in evaluation mode and has no statistics, so it changes nothing. "
                    "Load the state_dict of the training env's VecNorm into it.",
                    stacklevel=2,
                )
            record[target] = self._apply_moments(moments, array)
        return record

    def _is_updating(self) -> bool:
        return self.training and not self.frozen

    def _apply_moments(self, moments: RunningMoments, array: Array) -> Array:
        return cast(moments.normalize(array, self.eps, self._clip), float_dtype(array.dtype))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for source, target in stored_key_pairs(self, tensordict):
            tensordict.set(target, self._normalize_stored(source, tensordict.get(source)))
        return tensordict

    def _normalize_stored(self, key: Key, value: Array) -> Array:
        for known, moments in self._moments.items():
            if key in (known, next_key(known)) and moments.count:
                return torch.as_tensor(self._apply_moments(moments, stored_array(value)))
        raise UsageError(f"VecNorm has no statistics for {key!r}. Run it in an env, or load its state_dict.")

    def get_extra_state(self) -> list[Any]:
        return [[list(key_parts(key)), moments.state_dict()] for key, moments in self._moments.items()]

    def set_extra_state(self, state: list[Any]) -> None:
        for parts, saved in state:
            key = parts[0] if len(parts) == 1 else tuple(parts)
            self._moments.setdefault(key, RunningMoments(saved["mean"].shape)).load_state_dict(saved)
