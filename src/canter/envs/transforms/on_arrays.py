"""The transform on arrays, which ours extend."""

import copy
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.core.errors import UsageError
from canter.core.record import Array, Key, Record
from canter.core.specs import Composite, TensorSpec
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Transform
from canter.envs.transforms.dtypes import stored_array
from canter.envs.transforms.keys import (
    INPUTS,
    OUTPUTS,
    find_spec,
    live_key_pairs,
    put_spec,
    require_keys,
    spec_keys,
    stored_key_pairs,
)


class ArrayTransform(Transform):
    """A transform on flat records, which builds no TensorDict. Its code must suit NumPy and torch alike.

    A per-key one overrides `apply_array` and `apply_spec`, and perhaps `invert_array`. One that reads several
    keys overrides `_apply_record`, `describe` and `forward`; one with state overrides `_reset_rows` and
    `_step_rows`. None writes to the arrays it gets.
    """

    _value_dims = 0  # The trailing dimensions that it works on, none of which may be a batch dimension.
    _is_fitting = False  # While an env asks for its specs, the per-key ones are already in what it passes.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("_apply_transform", "_inv_apply_transform", "_call", "_inv_call", "_step", "_reset"):
            if name in vars(cls):
                raise TypeError(f"{cls.__name__}.{name} would never be called: subclass Transform instead.")

    def apply_array(self, array: Array) -> Array:
        """What each of `in_keys` becomes."""
        raise self._needs_env()

    def invert_array(self, array: Array) -> Array:
        """What the env gets for each of `out_keys_inv`."""
        raise NotImplementedError(f"{type(self).__name__} has no inverse.")

    def apply_spec(self, spec: Any) -> TensorSpec:
        """The spec of what `apply_array` makes of the values of `spec`."""
        return spec

    def _fit_to(self, env: EnvBase) -> None:
        inverse = zip(self.in_keys_inv, self.out_keys_inv, strict=True)
        for kinds, pairs in ((OUTPUTS, live_key_pairs(self)), (INPUTS, inverse)):
            for source, target in pairs:
                if kinds is INPUTS and source not in spec_keys(env, INPUTS):
                    continue  # An observation that the env reads back.
                require_keys(self, [source], spec_keys(env, kinds))
                kind, spec = find_spec(self, env, source, kinds)
                self._check_dims(source, spec.shape, len(env.batch_size))
                if kinds is INPUTS:
                    put_spec(env, kind, source, None)
                spec = self._input_spec(source, spec) if kinds is INPUTS else self.apply_spec(spec)
                put_spec(env, "observation" if kind == "done" else kind, target, spec)
        self._is_fitting = True
        try:
            super()._fit_to(env)
        finally:
            del self._is_fitting

    def _input_spec(self, key: Key, spec: Any) -> TensorSpec:
        """The spec of what the policy writes, given that of what the env takes."""
        return self.apply_spec(spec)

    # A user's transform that holds this one calls these. An env never does.

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec if self._is_fitting else self._spec_after("observation", observation_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return action_spec if self._is_fitting else self._spec_after("action", action_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return reward_spec if self._is_fitting else self._spec_after("reward", reward_spec)

    def _spec_after(self, kind: str, spec: Composite) -> Composite:
        """`spec` as an env would have it after this transform, of whose keys only those in `spec` count."""
        env, after = (EnvBase(batch_size=spec.shape, device=spec.device) for _ in range(2))
        for each in (env, after):
            setattr(each, f"full_{kind}_spec", spec)
        own = self._limited_to(spec)
        if (self.in_keys or self.in_keys_inv) and not (own.in_keys or own.in_keys_inv):
            return spec
        own._attach(env)
        own._fit_to(after)
        return getattr(after, f"full_{kind}_spec")

    def _limited_to(self, present: Any) -> Self:
        """A shallow copy that reads only the keys which are `present`."""
        own = copy.copy(self)
        for sources, targets in (("in_keys", "out_keys"), ("in_keys_inv", "out_keys_inv")):
            if len(getattr(self, sources)) == len(getattr(self, targets)):
                kept = [i for i, key in enumerate(getattr(self, sources)) if key in present]
                for name in (sources, targets):
                    setattr(own, name, [getattr(self, name)[i] for i in kept])
            elif not any(key in present for key in getattr(self, sources)):
                setattr(own, sources, [])
        return own

    def _apply_transform(self, value: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self.apply_array(stored_array(value)))

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        if type(self)._step_rows is not ArrayTransform._step_rows:
            raise UsageError(f"{type(self).__name__} follows a running env. Append it to the env itself.")
        own = self._limited_to(next_tensordict)
        return own(next_tensordict) if own.in_keys or not self.in_keys else next_tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.inv(tensordict)

    def _overrides(self, *methods: str) -> bool:
        return False

    def _check_dims(self, key: Key, shape: torch.Size, batch_dims: int) -> None:
        if len(shape) - batch_dims < self._value_dims:
            raise UsageError(
                f"{type(self).__name__} works on the last {self._value_dims} dimensions of {key!r}, "
                f"but one step of it has only the shape {list(shape[batch_dims:])}."
            )

    def _apply_record(self, record: Record) -> Record:
        """Change the dict `record` in place. A first observation lacks the reward."""
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            if source in record:
                record[target] = self.apply_array(record[source])
        return record

    def _invert_record(self, record: Record) -> Record:
        """What the inner env is given in place of `record`, which is left as it is."""
        if not self.in_keys_inv:
            return record
        pairs = zip(self.out_keys_inv, self.in_keys_inv, strict=True)
        inverted = dict(record)
        for source, target in pairs:
            if source in record:
                inverted[target] = self.invert_array(record[source])
        return inverted

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return self._apply_record(env._reset_rows(mask, self._invert_record(given), **options))

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        return self._apply_record(env._step_rows(self._invert_record(record)))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for source, target in stored_key_pairs(self, tensordict):
            value = tensordict.get(source)
            self._check_dims(source, value.shape, tensordict.ndim)
            tensordict.set(target, self._apply_transform(value))
        return tensordict

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        given = dict(tensordict.items(True, True))
        inverted = self._invert_record(given)
        result = tensordict.copy().exclude(*given.keys() - inverted.keys(), inplace=True)
        return result.update({key: value for key, value in inverted.items() if value is not given.get(key)})


class EpisodeTransform(ArrayTransform):
    """An `ArrayTransform` that needs a running env, and so refuses stored data."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise self._needs_env()
