"""Flat counterparts of the modules that policies are made of. Each adds its entries to a record.

Arrays are [rows, ..., features]. Draws come from torch's generator, as those of the modules do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Key, Record
from canter.modules.kernels.draws import NO_BOUNDS, checked_mask, choose, perturb
from canter.modules.kernels.mlp import FusedMLP

_LOWEST = np.finfo(np.float32).min


@dataclass
class Network:
    """An MLP on its inputs, joined along their last dimension."""

    network: FusedMLP
    in_keys: Sequence[Key]
    out_key: Key

    def __call__(self, record: Record) -> None:
        x = _read(record, self.in_keys[0]) if len(self.in_keys) == 1 else self._join(record)
        if x.dtype != np.float32 or x.ndim < 2 or x.shape[-1] != self.network.in_features:
            raise self._misfit(record)
        if x.ndim == 2:
            record[self.out_key] = self.network.forward(x)
        else:
            out = self.network.forward(_as_rows(x))
            record[self.out_key] = out.reshape(*x.shape[:-1], out.shape[-1])

    def _join(self, record: Record) -> np.ndarray:
        parts = [_read(record, key) for key in self.in_keys]
        # As in torch.cat, integers and booleans take the dtype of the floats beside them.
        float_bytes = max(part.itemsize if part.dtype.kind in "fc" else 0 for part in parts)
        if float_bytes != 4 or any(part.ndim < 2 or part.shape[:-1] != parts[0].shape[:-1] for part in parts):
            raise self._misfit(record)
        return np.concatenate(parts, -1, dtype=np.float32)

    def _misfit(self, record: Record) -> UsageError:
        found = " and ".join(
            f"{key!r} is {record[key].dtype} of shape {list(record[key].shape[1:])}" for key in self.in_keys
        )
        return UsageError(
            f"The policy's network takes {self.network.in_features} float32 features, but for each env "
            f"{found}. Change its in_features, or convert the entry (DoubleToFloat does that for float64)."
        )


@dataclass
class NormalParameters:
    """`NormalParamExtractor`: [a, b] to loc = a and scale = max(softplus(b + bias) + offset, least)."""

    in_key: Key
    loc_key: Key
    scale_key: Key
    bias: float
    offset: float
    least: float

    def __call__(self, record: Record) -> None:
        x = _read_floats(record, self.in_key)
        half, odd = divmod(x.shape[-1], 2)
        if odd:
            raise UsageError(
                f"NormalParamExtractor needs two outputs for each action, not {x.shape[-1]} in all."
            )
        loc = x[..., :half].copy()
        scale = np.empty_like(loc)
        _softplus_scale(_as_rows(x), self.bias, self.offset, self.least, _as_rows(scale))
        record[self.loc_key], record[self.scale_key] = loc, scale


@dataclass
class CategoricalDraw:
    """An index, or with `one_hot` a vector of that dtype."""

    logits_key: Key
    mask_key: Key | None
    one_hot: type | None
    action_key: Key
    log_prob_key: Key | None
    is_random: bool

    def __call__(self, record: Record) -> None:
        logits = _read_floats(record, self.logits_key)
        mask = None if self.mask_key is None else _as_rows(checked_mask(_read(record, self.mask_key), logits))
        rows, shape = _as_rows(logits), logits.shape[:-1]
        draws = torch.rand(len(rows), dtype=torch.float64, device="cpu").numpy() if self.is_random else None
        action, log_prob = choose(rows, mask, draws)
        record[self.action_key] = _encode(action.reshape(shape), logits.shape[-1], self.one_hot)
        if self.log_prob_key is not None:
            record[self.log_prob_key] = log_prob.reshape(shape)


@dataclass
class GaussianDraw:
    """`IndependentNormal`, or `TanhNormal` with `bounds` [2, n or 1]: the box's centre and its radius."""

    loc_key: Key
    scale_key: Key
    bounds: np.ndarray | None
    action_key: Key
    log_prob_key: Key | None
    is_random: bool

    def __call__(self, record: Record) -> None:
        loc, scale = _read_floats(record, self.loc_key), _read_floats(record, self.scale_key)
        if scale.shape != loc.shape:
            loc, scale = (array.copy() for array in np.broadcast_arrays(loc, scale))
        bounds = NO_BOUNDS if self.bounds is None else self.bounds
        if bounds.shape[1] not in (0, 1, loc.shape[-1]):
            raise UsageError(
                f"TanhNormal has {bounds.shape[1]} bounds for {loc.shape[-1]} actions. Give one for each."
            )
        if self.is_random:
            action = torch.randn(loc.shape, dtype=torch.float32, device="cpu").numpy()
        else:
            action = np.zeros(loc.shape, np.float32)
        log_prob = np.empty(loc.shape[:-1], np.float32)
        perturb(_as_rows(loc), _as_rows(scale), bounds, _as_rows(action), log_prob.reshape(-1))
        record[self.action_key] = action
        if self.log_prob_key is not None:
            record[self.log_prob_key] = log_prob


@dataclass
class Greedy:
    """`QValueModule`. `out_keys` are those of the action, all values and the chosen value."""

    values_key: Key
    mask_key: Key | None
    one_hot: type | None
    actions: int | None
    out_keys: Sequence[Key]

    def __call__(self, record: Record) -> None:
        values = _read_floats(record, self.values_key)
        if self.actions not in (None, values.shape[-1]):
            raise UsageError(
                f"The network gives {values.shape[-1]} action values for {self.actions} actions."
            )
        if self.mask_key is not None:
            mask = checked_mask(_read(record, self.mask_key), values)
            values = np.where(mask == mask.any(-1, keepdims=True), values, _LOWEST)
        action_key, values_key, chosen_key = self.out_keys
        record[action_key] = _encode(values.argmax(-1), values.shape[-1], self.one_hot)
        record[values_key] = values
        record[chosen_key] = values.max(-1, keepdims=True)


def _read(record: Record, key: Key) -> np.ndarray:
    array = record.get(key)
    if array is None:
        raise UsageError(f"The policy reads {key!r}, but the env gives {list(record)}. Change its in_keys.")
    if not isinstance(array, np.ndarray):
        raise UsageError(
            f"The policy's weights are float32 on the CPU, but {key!r} is {array.dtype} on {array.device}. "
            "Move or convert one of them."
        )
    return array


def _read_floats(record: Record, key: Key) -> np.ndarray:
    array = _read(record, key)
    if array.dtype != np.float32 or array.ndim < 2:
        raise UsageError(
            f"{key!r} must be float32 vectors, not {array.dtype} of shape {list(array.shape[1:])}."
        )
    return np.ascontiguousarray(array)


def _as_rows(array: np.ndarray) -> np.ndarray:
    return array if array.ndim == 2 else array.reshape(-1, array.shape[-1])


def _encode(index: np.ndarray, n: int, one_hot: Any) -> np.ndarray:
    return index if one_hot is None else (index[..., None] == np.arange(n)).astype(one_hot)


@kernel
def _softplus_scale(x: np.ndarray, bias: float, offset: float, least: float, scale: np.ndarray) -> None:
    rows, n = scale.shape
    for i in range(rows):
        for j in range(n):
            raw = x[i, n + j] + bias
            value = offset + (raw if raw > 20 else math.log1p(math.exp(raw)))
            scale[i, j] = least if value < least else value
