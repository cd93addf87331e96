"""Transforms of how an env is acted on."""

import enum
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Array, Key, Record, as_key
from canter.core.specs import Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from canter.envs.base import EnvBase
from canter.envs.transforms.dtypes import cast
from canter.envs.transforms.keys import find_spec, put_spec
from canter.envs.transforms.on_arrays import EpisodeTransform


class ActionMask(EpisodeTransform):
    """Makes the env's random actions legal ones: those that the observation `mask_key` marks true."""

    def __init__(self, action_key: Key = "action", mask_key: Key = "action_mask") -> None:
        super().__init__()
        self._action_key, self._mask_key = as_key(action_key), as_key(mask_key)

    def _fit_to(self, env: EnvBase) -> None:
        _, action = find_spec(self, env, self._action_key, ["action"])
        _, mask = find_spec(self, env, self._mask_key, ["observation"])
        if not isinstance(action, Categorical | OneHot):
            raise UsageError(f"ActionMask needs a Categorical or OneHot action, not {action}.")
        choices = action.shape[:-1] if isinstance(action, OneHot) else action.shape
        if mask.shape[-1:] != (action.n,) or mask.shape[:-1].numel() != choices.numel():
            raise UsageError(
                f"The mask {self._mask_key!r} must have shape {[*choices, action.n]}, not {list(mask.shape)}."
            )
        env._mask_keys[self._action_key] = self._mask_key


class ActionDiscretizer(EpisodeTransform):
    """Cuts the range of each bounded action into `num_intervals` equal parts, of which the policy picks one.

    Args:
        num_intervals: one number, or one for each element of the action's last dimension.
        out_action_key: where the policy writes its choice; by default `action_key`.
        sampling: which point of the chosen part the env gets; by default its middle.
        categorical: choices are indices; otherwise one-hot vectors, joined end to end.
    """

    class SamplingStrategy(enum.IntEnum):
        MEDIAN = 0
        LOW = 1
        HIGH = 2
        RANDOM = 3

    def __init__(
        self,
        num_intervals: Any,
        action_key: Key = "action",
        out_action_key: Key | None = None,
        sampling: SamplingStrategy | None = None,
        categorical: bool = True,
    ) -> None:
        super().__init__(in_keys_inv=action_key, out_keys_inv=out_action_key)
        self.num_intervals = torch.as_tensor(num_intervals).cpu()
        if (
            self.num_intervals.is_floating_point()
            or self.num_intervals.ndim > 1
            or self.num_intervals.min() < 1
        ):
            raise UsageError(f"num_intervals must be whole numbers, at least 1: got {num_intervals}.")
        self.sampling = self.SamplingStrategy(sampling or 0)
        self.categorical = categorical

    def _fit_to(self, env: EnvBase) -> None:
        _, spec = find_spec(self, env, self.in_keys_inv[0], ["action"])
        if not (isinstance(spec, Bounded) and spec.low.isfinite().all() and spec.high.isfinite().all()):
            raise UsageError(f"ActionDiscretizer needs an action with finite bounds, not {spec}.")
        shape = spec.shape[len(env.batch_size) :]
        if self.num_intervals.shape not in ((), shape[-1:]):
            raise UsageError(
                f"num_intervals is {self.num_intervals.tolist()}, but the action has shape {list(shape)}."
            )
        self._counts = self.num_intervals.expand(shape[-1:]).numpy().copy()
        low, high = (bound.numpy(force=True).astype(float).reshape(-1, *shape) for bound in spec.space)
        self._rows_differ = (low != low[0]).any() or (high != high[0]).any()
        self._low, self._high = (low, high) if self._rows_differ else (low[0, ...], high[0, ...])
        self._dtype = spec.dtype
        put_spec(env, "action", self.in_keys_inv[0], None)
        put_spec(env, "action", self.out_keys_inv[0], self._choice_spec(spec.shape))

    def _choice_spec(self, shape: torch.Size) -> TensorSpec:
        counts = self._counts.tolist()
        if not self._counts.ndim:
            return Categorical(counts, shape) if self.categorical else OneHot(counts, (*shape, counts))
        if self.categorical:
            return MultiCategorical(counts, shape)
        return MultiOneHot(counts).expand(*shape[:-1], sum(counts))

    def invert_array(self, array: Array) -> Array:
        assert self.parent is not None
        index = self._indices(arrays.to_host(array))
        if self.sampling is self.SamplingStrategy.RANDOM:
            offset: Any = self.parent._action_generator().random(index.shape)
        else:
            offset = (0.5, 0.0, 1.0)[self.sampling]
        share = (index + offset) / self._counts
        action = np.asarray(self._low * (1 - share) + self._high * share)
        return arrays.like(cast(action, self._dtype), array)

    def _indices(self, choice: np.ndarray) -> np.ndarray:
        counts = self._counts
        if self.categorical:
            if choice.dtype.kind in "iu" and not arrays.any_true(
                np.asarray((choice < 0) | (choice >= counts))
            ):
                return choice
            raise UsageError(f"ActionDiscretizer takes whole numbers below {counts.tolist()}, not {choice}.")
        if choice.shape[-1] != counts.sum():
            raise UsageError(
                f"ActionDiscretizer takes one-hot vectors of {counts.sum()}, not {choice.shape[-1]}."
            )
        if not counts.ndim:
            return choice.argmax(-1)
        return np.stack([part.argmax(-1) for part in np.split(choice, counts.cumsum()[:-1], -1)], -1)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.parent is None or self._rows_differ:
            raise self._needs_env()
        return super().inv(tensordict)


class FrameSkipTransform(EpisodeTransform):
    """Repeats each action `frame_skip` times, or until the episode ends, and sums the rewards."""

    def __init__(self, frame_skip: int = 1) -> None:
        super().__init__()
        if frame_skip < 1:
            raise UsageError(f"frame_skip must be at least 1: got {frame_skip}.")
        self.frame_skip = frame_skip

    def _attach(self, parent: EnvBase) -> None:
        if parent._batch_rows > 1 and self.frame_skip > 1:
            raise UsageError(
                "FrameSkipTransform cannot wrap a batch, whose envs would have to stop at different frames. "
                "Add it to each env, inside the batch."
            )
        super()._attach(parent)

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        actions = {key: record[key] for key in env.action_keys}
        outcome = env._step_rows(record)
        for _ in range(self.frame_skip - 1):
            if arrays.any_true(outcome["done"]):
                break
            earned = {key: arrays.copy(outcome.pop(key)) for key in env.reward_keys}
            outcome = env._step_rows(record | outcome | actions)
            for key, reward in earned.items():
                outcome[key] = reward + outcome[key]
        return outcome

    def _fit_to(self, env: EnvBase) -> None:
        for key, spec in env.full_reward_spec.leaves().items():
            if isinstance(spec, Bounded):
                low, high = (torch.stack([end] * self.frame_skip).cumsum(0) for end in spec.space)
                put_spec(env, "reward", key, Bounded(low.amin(0), high.amax(0), dtype=spec.dtype))
