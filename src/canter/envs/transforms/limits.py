"""Transforms that keep values within limits."""

import math
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.record import Array, Key
from canter.core.specs import Bounded, TensorSpec
from canter.envs.transforms.dtypes import cast, float_dtype, operand
from canter.envs.transforms.on_arrays import ArrayTransform


class _Limiting(ArrayTransform):
    """Limits what the policy wrote as it limits what the env gave. The policy may write what it did before."""

    def invert_array(self, array: Array) -> Array:
        return self.apply_array(array)

    def _input_spec(self, key: Key, spec: Any) -> TensorSpec:
        return spec


class ClipTransform(_Limiting):
    """Clips `in_keys`, and the actions `in_keys_inv`, to `[low, high]`. Whole numbers become float32.

    Args:
        low: a number or a tensor. One of the two ends may be left open.
        high: likewise.
    """

    low: torch.Tensor
    high: torch.Tensor

    def __init__(
        self,
        in_keys: Any = None,
        out_keys: Any = None,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
        *,
        low: Any = None,
        high: Any = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        if low is None and high is None:
            raise UsageError("Give ClipTransform a low, a high, or both.")
        for name, end, open_end in (("low", low, -math.inf), ("high", high, math.inf)):
            self.register_buffer(name, torch.as_tensor(open_end if end is None else end, dtype=torch.float64))
        if not (self.low <= self.high).all():
            raise UsageError(f"low must be at most high: got {low} and {high}.")

    def apply_array(self, array: Array) -> Array:
        array, ends = cast(array, float_dtype(array.dtype)), self._buffers
        low, high = operand(ends["low"], array), operand(ends["high"], array)  # type: ignore[arg-type]
        if isinstance(array, np.ndarray):
            return np.minimum(np.maximum(array, low), high)
        return array.clamp(low, high)

    def apply_spec(self, spec: Any) -> TensorSpec:
        return Bounded(self.low, self.high, spec.shape, spec.device, float_dtype(spec.dtype))


class SignTransform(_Limiting):
    """Replaces `in_keys`, such as the reward, and the actions `in_keys_inv` by their signs: −1, 0 or 1."""

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)

    def apply_array(self, array: Array) -> Array:
        return np.sign(array) if isinstance(array, np.ndarray) else array.sign()

    def apply_spec(self, spec: Any) -> TensorSpec:
        return Bounded(-1 if spec.dtype.is_signed else 0, 1, spec.shape, spec.device, spec.dtype)
