"""The transform that users extend."""

import copy
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import FLAGS, Key, Record
from canter.core.specs import Composite
from canter.envs.base import EnvBase
from canter.envs.transforms.keys import (
    INPUTS,
    OUTPUTS,
    key_pairs,
    live_key_pairs,
    require_keys,
    spec_keys,
    stored_key_pairs,
)


class Transform(torch.nn.Module):
    """Changes what an env gives, and in the inverse direction what it takes. Also works on stored data.

    Override `_apply_transform`, which maps each of `in_keys` to its `out_keys`, or `_call`, which maps a
    whole TensorDict. Either is applied to the first observation too, unless you override `_reset`.
    `_inv_apply_transform` maps `out_keys_inv`, as the policy wrote them, to the env's `in_keys_inv`.
    """

    parent: EnvBase | None  # The env that this transform is applied to, earlier transforms included.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("transform_input_spec", "transform_output_spec"):
            if name in vars(cls):
                raise TypeError(
                    f"{cls.__name__}.{name} would never be called: "
                    "define transform_action_spec, transform_observation_spec and the like."
                )

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = key_pairs(in_keys, out_keys)
        self.in_keys_inv, self.out_keys_inv = key_pairs(in_keys_inv, out_keys_inv)
        self.parent = None
        self._reward_keys_after: list[Key] = []
        self._action_spec_after = Composite()
        self._owner: Any = None  # The TransformedEnv.

    def _apply_transform(self, value: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError(f"{type(self).__name__} has in_keys: define _apply_transform or _call.")

    def _inv_apply_transform(self, value: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError(f"{type(self).__name__} has in_keys_inv: define _inv_apply_transform.")

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            if (value := next_tensordict.get(source, None)) is not None:
                next_tensordict.set(target, self._apply_transform(value))
        return next_tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for source, target in zip(self.out_keys_inv, self.in_keys_inv, strict=True):
            if (value := tensordict.get(source, None)) is not None:
                tensordict.set(target, self._inv_apply_transform(value))
        return tensordict

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._call(next_tensordict)

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if self.parent is None or not self._overrides("_call", "_step"):
            return self._call(tensordict_reset)
        # No action led to a first observation and no reward came with it. Zeros stand in, and end no episode.
        flags = tensordict_reset.select(*self.parent.done_keys, strict=False).clone()
        before = tensordict_reset.clone().update(self._action_spec_after.zero())
        tensordict_reset.update(self.parent.full_reward_spec.zero())
        if self._overrides("_call"):
            return self._checked(self._call(tensordict_reset)).update(flags)
        return self._checked(self._step(before, tensordict_reset)).update(flags)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """Override this to describe the observations after the transform. It is given a copy."""
        return observation_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        """Override this to describe the actions after the transform. It is given a copy."""
        return action_spec

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        """Override this to describe the rewards after the transform. It is given a copy."""
        return reward_spec

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        """Override this to describe the flags after the transform. It is given a copy."""
        return done_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        """Override this to describe the state after the transform. It is given a copy."""
        return state_spec

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Transform stored data in place. To change what followed as well, list `("next", key)` too."""
        if self._overrides("_call"):
            return self._call(tensordict)
        if self._overrides("_step"):
            raise self._needs_env()
        for source, target in stored_key_pairs(self, tensordict):
            tensordict.set(target, self._apply_transform(tensordict.get(source)))
        return tensordict

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A shallow copy of `tensordict` with the inverse applied."""
        return self._inv_call(tensordict.copy())

    def clone(self) -> Self:
        """A copy that belongs to no env."""
        return copy.deepcopy(self)

    def _attach(self, parent: EnvBase) -> None:
        """Learn the env, before the specs are asked for. Called again whenever the chain changes."""
        self.parent = parent
        if not self._overrides("_call", "_step"):
            require_keys(self, [key for key, _ in live_key_pairs(self)], spec_keys(parent, OUTPUTS, False))
        if not self._overrides("_inv_call"):
            require_keys(self, self.in_keys_inv, spec_keys(parent, (*INPUTS, "observation"), False))

    def _fit_to(self, env: EnvBase) -> None:
        """Change the specs of `env`, which start as copies of the parent's, to those after this transform."""
        env.full_observation_spec = self.transform_observation_spec(env.full_observation_spec.clone())
        env.full_action_spec = self.transform_action_spec(env.full_action_spec.clone())
        env.full_reward_spec = self.transform_reward_spec(env.full_reward_spec.clone())
        env.full_done_spec = self.transform_done_spec(env.full_done_spec.clone())
        env.full_state_spec = self.transform_state_spec(env.full_state_spec.clone())
        self._reward_keys_after, self._action_spec_after = env.reward_keys, env.full_action_spec

    def _carried_keys(self) -> list[Key]:
        """The entries that this transform reads back at the following step, which later ones must leave alone."""
        return []

    def _specs_changed(self) -> None:
        """Have the env ask for the specs again."""
        if self._owner:
            self._owner._build_stages()

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        """`env._reset_rows` as seen through this transform."""
        fresh = env._pack_record(env._reset_rows(mask, given, **options))
        request = env._reset_request(mask, given)
        result = self._reset(env._pack_record({}) if request is None else request, fresh)
        record = self._unpack(env, result)
        for key in (*env.reward_keys, *self._reward_keys_after):
            record.pop(key, None)
        return record

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        """`env._step_rows` as seen through this transform."""
        before = env._pack_record(record if self._overrides("_step") else {})
        if self.in_keys_inv or self._overrides("_inv_call"):
            record = self._unpack(env, self._inv_call(env._pack_record(record)))
        outcome = self._unpack(env, self._step(before, env._pack_record(env._step_rows(record))))
        # A transform that ends an episode may have set just one of the flags.
        done, terminated, truncated = (outcome[flag].reshape((env._batch_rows, 1)) != 0 for flag in FLAGS)
        outcome["done"], outcome["truncated"] = done | terminated | truncated, truncated
        outcome["terminated"] = terminated | (done & ~truncated)
        return outcome

    def _needs_env(self) -> UsageError:
        return UsageError(
            f"{type(self).__name__} needs a running env and has no meaning on stored data. "
            "Add it to the env that collects the data."
        )

    def _unpack(self, env: EnvBase, result: Any) -> Record:
        return arrays.copy_record(env._unpack_record(self._checked(result)))

    def _checked(self, result: Any) -> TensorDictBase:
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"The methods of {type(self).__name__} must return the TensorDict that they change."
            )
        return result

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Transform, name) for name in methods)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "parent": None, "_owner": None}
