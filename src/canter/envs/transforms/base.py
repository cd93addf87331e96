"""The transform that users extend, and the one on arrays that ours extend."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.core import arrays
from canter.core.errors import UsageError, suggest
from canter.core.record import Array, Key, Record, as_keys, next_key
from canter.core.specs import Composite
from canter.envs.base import EnvBase


class Transform(torch.nn.Module):
    """Changes what an env gives, and in the inverse direction what it takes. Also works on stored data.

    Override `_apply_transform`, which maps each of `in_keys` to its `out_keys`, or `_call`, which maps a
    whole TensorDict. Either is applied to the first observation too, unless you override `_reset`.
    `_inv_apply_transform` maps `out_keys_inv`, as the policy wrote them, to the env's `in_keys_inv`.
    """

    parent: EnvBase | None  # The env that this transform is applied to, earlier transforms included.

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__()
        self.in_keys, self.out_keys = key_pairs(in_keys, out_keys)
        self.in_keys_inv, self.out_keys_inv = key_pairs(in_keys_inv, out_keys_inv)
        self.parent = None
        self._reward_keys_after: list[Key] = []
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
        # `_call` may read the reward, which a first observation lacks: it gets zeros, which are dropped again.
        assert self.parent is not None
        if self._overrides("_call"):
            tensordict_reset.update(self.parent.full_reward_spec.zero())
        return self._call(tensordict_reset)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return action_spec

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return reward_spec

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return done_spec

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return state_spec

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Transform stored data in place. To change what followed as well, list `("next", key)` too."""
        if self._overrides("_call"):
            return self._call(tensordict)
        if self._overrides("_step"):
            raise self.needs_env()
        for source, target in stored_key_pairs(self, tensordict):
            tensordict.set(target, self._apply_transform(tensordict.get(source)))
        return tensordict

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A shallow copy of `tensordict` with the inverse applied."""
        return self._inv_call(tensordict.copy())

    def clone(self) -> Self:
        """A copy that belongs to no env."""
        return copy.deepcopy(self)

    def attach(self, parent: EnvBase) -> None:
        """Learn the env, before the specs are asked for. Called again whenever the chain changes."""
        self.parent = parent
        if not self._overrides("_call", "_step"):
            known = [*parent.observation_keys, *parent.reward_keys, *parent.done_keys]
            require_keys(self, [key for key in self.in_keys if key[0] != "next"], known)

    def describe(self, env: EnvBase) -> None:
        """Change the specs of `env`, which start as copies of the parent's, to those after this transform."""
        env.full_observation_spec = self.transform_observation_spec(env.full_observation_spec)
        env.full_action_spec = self.transform_action_spec(env.full_action_spec)
        env.full_reward_spec = self.transform_reward_spec(env.full_reward_spec)
        env.full_done_spec = self.transform_done_spec(env.full_done_spec)
        env.full_state_spec = self.transform_state_spec(env.full_state_spec)
        self._reward_keys_after = env.reward_keys

    def specs_changed(self) -> None:
        """Have the env ask for the specs again."""
        if self._owner:
            self._owner._build_stages()

    def reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        """`env.reset_rows` as seen through this transform."""
        fresh = env.pack(env.reset_rows(mask, given, **options))
        request = env.reset_request(mask, given)
        result = self._reset(env.pack({}) if request is None else request, fresh)
        record = self._unpack(env, result)
        for key in (*env.reward_keys, *self._reward_keys_after):
            record.pop(key, None)
        return record

    def step_rows(self, env: EnvBase, record: Record) -> Record:
        """`env.step_rows` as seen through this transform."""
        before = env.pack(record if self._overrides("_step") else {})
        if self.in_keys_inv or self._overrides("_inv_call"):
            record = self._unpack(env, self._inv_call(env.pack(record)))
        outcome = self._unpack(env, self._step(before, env.pack(env.step_rows(record))))
        # A transform that ends an episode may have set just one of the flags.
        done, terminated, truncated = outcome["done"], outcome["terminated"], outcome["truncated"]
        outcome["done"] = done | terminated | truncated
        outcome["terminated"] = terminated | (done & ~truncated)
        return outcome

    def needs_env(self) -> UsageError:
        return UsageError(
            f"{type(self).__name__} follows running episodes and has no meaning on stored data. "
            "Add it to the env that collects the data."
        )

    def _unpack(self, env: EnvBase, result: Any) -> Record:
        if not isinstance(result, TensorDictBase):
            raise TypeError(
                f"The methods of {type(self).__name__} must return the TensorDict that they change."
            )
        return arrays.copy_record(env.unpack(result))

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Transform, name) for name in methods)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "parent": None, "_owner": None}


class ArrayTransform(Transform):
    """A transform on flat records, which builds no TensorDict. Its code must suit NumPy and torch alike.

    A per-key one overrides `apply_array`, and perhaps `invert_array`. One that reads several keys overrides
    `apply_record`; one with state overrides `reset_rows` and `step_rows`. None writes to the arrays it gets.
    """

    def __init_subclass__(cls) -> None:
        for name in ("_apply_transform", "_inv_apply_transform", "_call", "_inv_call", "_step", "_reset"):
            if name in vars(cls):
                raise TypeError(f"{cls.__name__}.{name} would never be called: subclass Transform instead.")

    def apply_array(self, array: Array) -> Array:
        raise self.needs_env()

    def invert_array(self, array: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} has no inverse.")

    def apply_record(self, record: Record) -> Record:
        """Change the dict `record` in place. A first observation lacks the reward."""
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            if source in record:
                record[target] = self.apply_array(record[source])
        return record

    def invert_record(self, record: Record) -> Record:
        """What the inner env is given in place of `record`, which is left as it is."""
        if not self.in_keys_inv:
            return record
        pairs = zip(self.out_keys_inv, self.in_keys_inv, strict=True)
        return record | {
            target: self.invert_array(record[source]) for source, target in pairs if source in record
        }

    def reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return self.apply_record(env.reset_rows(mask, self.invert_record(given), **options))

    def step_rows(self, env: EnvBase, record: Record) -> Record:
        return self.apply_record(env.step_rows(self.invert_record(record)))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for source, target in stored_key_pairs(self, tensordict):
            tensordict.set(target, self.apply_array(tensordict.get(source)))
        return tensordict

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        inverted = self.invert_record(dict(tensordict.items(True, True)))
        return tensordict.select(*(key for key in tensordict.keys(True, True) if key in inverted)).update(
            inverted
        )


class EpisodeTransform(ArrayTransform):
    """An `ArrayTransform` that follows running episodes, and so refuses stored data."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise self.needs_env()


def key_pairs(in_keys: Any, out_keys: Any) -> tuple[list[Key], list[Key]]:
    """Both as lists of one length; `out_keys` default to `in_keys`."""
    sources = [] if in_keys is None else as_keys(in_keys)
    targets = list(sources) if out_keys is None else as_keys(out_keys)
    if sources and len(sources) != len(targets):
        raise UsageError(f"Give one output key for each input key: got {sources} and {targets}.")
    return sources, targets


def stored_key_pairs(transform: Transform, data: TensorDictBase) -> Iterator[tuple[Key, Key]]:
    """The transform's keys in stored data, where a reward is found under `next`."""
    known = list(data.keys(True, True))
    for source, target in zip(transform.in_keys, transform.out_keys, strict=True):
        if source not in known and next_key(source) in known:
            if next_key(source) not in transform.in_keys:
                yield next_key(source), next_key(target)
        else:
            require_keys(transform, [source], known)
            yield source, target


def require_keys(transform: Transform, keys: list[Key], known: list[Key]) -> None:
    for key in keys:
        if key not in known:
            hint = suggest(str(key), map(str, known))
            raise UsageError(f"{type(transform).__name__} reads {key!r}, but there are only {known}.{hint}")
