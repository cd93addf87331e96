"""The specs of an env, under the names by which users set and read them."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDict

from canter.core.record import FLAGS, Key, key_parts, sibling_key
from canter.core.specs import Categorical, Composite, TensorSpec, Unbounded, stack_specs
from canter.core.specs.base import Device, Shape, as_shape

SPEC_KINDS = ("observation", "action", "reward", "done", "state")


class _SpecGroup:
    """Reads and sets one kind of specs. With `unwrap`, a lone entry is read as itself, not as a Composite."""

    def __init__(self, kind: str, unwrap: bool = False) -> None:
        self._kind, self._unwrap = kind, unwrap

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        if env is None:
            return self
        group = env._specs[self._kind]
        leaves = group.values(True, True) if self._unwrap else []
        return leaves[0] if len(leaves) == 1 else group

    def __set__(self, env: Any, spec: TensorSpec | Composite) -> None:
        if "_specs" not in vars(env):
            raise RuntimeError("Call super().__init__() before setting an env's specs.")
        if not isinstance(spec, TensorSpec | Composite):
            raise TypeError(f"{self._kind}_spec must be a spec from canter.data, not {type(spec).__name__}.")
        env._follow_batch_size()
        group = env._group_kind(shape=env.batch_size, device=env.device, names=_names(spec, env.batch_size))
        group.update(spec if isinstance(spec, Composite) else {self._kind: spec})
        env._specs[self._kind] = _with_all_flags(group) if self._kind == "done" else group
        env._specs_changed()


class _Unbatched:
    """Reads the spec `name` as that of the batch's first env, and sets it for all of them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        if env is None:
            return self
        spec = getattr(env, self._name)
        return spec[(0,) * len(env.batch_size)] if env.batch_size else spec

    def __set__(self, env: Any, spec: TensorSpec | Composite) -> None:
        setattr(env, self._name, spec.expand((*env.batch_size, *spec.shape)))


class Specified:
    """Has a batch size, a device and specs. Every spec's shape starts with the batch size."""

    observation_spec = full_observation_spec = _SpecGroup("observation")
    state_spec = full_state_spec = _SpecGroup("state")
    done_spec = full_done_spec = _SpecGroup("done")
    action_spec, full_action_spec = _SpecGroup("action", unwrap=True), _SpecGroup("action")
    reward_spec, full_reward_spec = _SpecGroup("reward", unwrap=True), _SpecGroup("reward")
    observation_spec_unbatched = _Unbatched("observation_spec")
    action_spec_unbatched = _Unbatched("action_spec")
    reward_spec_unbatched = _Unbatched("reward_spec")
    full_observation_spec_unbatched = _Unbatched("full_observation_spec")
    full_action_spec_unbatched = _Unbatched("full_action_spec")
    full_reward_spec_unbatched = _Unbatched("full_reward_spec")
    done_spec_unbatched = full_done_spec_unbatched = _Unbatched("done_spec")
    state_spec_unbatched = full_state_spec_unbatched = _Unbatched("state_spec")
    _group_kind: ClassVar[type[Composite]] = Composite

    def __init__(self, *, device: Device = None, batch_size: Shape | None = None) -> None:
        self.device = None if device is None else torch.device(device)
        self.batch_size = as_shape(batch_size)
        self._specs = {
            kind: self._group_kind(shape=self.batch_size, device=self.device) for kind in SPEC_KINDS
        }
        self.reward_spec = Unbounded((*self.batch_size, 1))
        self.done_spec = Composite(shape=self.batch_size)

    def _follow_batch_size(self) -> None:
        """A subclass may assign `batch_size` after `super().__init__()`, which has made the default specs."""
        self.batch_size = as_shape(self.batch_size)
        for kind, group in self._specs.items():
            if group.shape != self.batch_size:
                self._specs[kind] = group.expand(self.batch_size)

    def _specs_changed(self) -> None:
        self._action_keys: list[Key] = self.full_action_spec.keys(True, True)
        self._reward_keys: list[Key] = self.full_reward_spec.keys(True, True)

    def _copy_specs(self, other: "Specified") -> None:
        for kind in SPEC_KINDS:
            setattr(self, f"full_{kind}_spec", other._specs[kind])

    def _stack_specs(self, members: Sequence[Mapping[str, Composite]]) -> None:
        """Take on the specs of a batch, given the `_specs` of each of its envs."""
        for kind in SPEC_KINDS:
            stacked = stack_specs([specs[kind] for specs in members], f"the {kind} spec")
            setattr(self, f"full_{kind}_spec", stacked)

    def fake_tensordict(self) -> TensorDict:
        """Zeros with the keys, shapes and dtypes of one step, `next` included. The env is not run."""

        def zeros(*kinds: str) -> TensorDict:
            data = self._specs["observation"].zero()
            for kind in kinds:
                data.update(self._specs[kind].zero())
            return data

        return zeros("state", "action", "done").set("next", zeros("reward", "done"))

    @property
    def _batch_rows(self) -> int:
        """How many envs step at once: the first dimension of every array in a flat record."""
        return self.batch_size.numel()

    @property
    def observation_keys(self) -> list[Key]:
        """The keys of `observation_spec`, nested ones as tuples."""
        return self.observation_spec.keys(True, True)

    @property
    def action_keys(self) -> list[Key]:
        """The keys that a policy must write."""
        return self._action_keys

    @property
    def reward_keys(self) -> list[Key]:
        """The keys of the rewards, which a step holds under `next`."""
        return self._reward_keys

    @property
    def done_keys(self) -> list[Key]:
        """The keys of all `done`, `terminated` and `truncated` flags."""
        return self.done_spec.keys(True, True)

    @property
    def action_key(self) -> Key:
        """The only action key; a `KeyError` if there are several."""
        return _only(self.action_keys, "action")

    @property
    def reward_key(self) -> Key:
        """The only reward key; a `KeyError` if there are several."""
        return _only(self.reward_keys, "reward")


def _only(keys: list[Key], kind: str) -> Key:
    if len(keys) != 1:
        raise KeyError(f"This env has the {kind} keys {keys}: use {kind}_keys.")
    return keys[0]


def _names(spec: TensorSpec | Composite, batch_size: torch.Size) -> list[str | None] | None:
    return spec.names if isinstance(spec, Composite) and spec.shape == batch_size else None


def _with_all_flags(group: Composite) -> Composite:
    """Every group that has one flag gets all three, and the root always has them."""
    flags = {key: spec for key, spec in group.leaves().items() if key_parts(key)[-1] in FLAGS}
    for key, spec in (*flags.items(), ("done", Categorical(2, (*group.shape, 1)))):
        shape = (*group.shape, 1) if isinstance(key, str) else spec.shape
        for flag in FLAGS:
            group[sibling_key(key, flag)] = Categorical(2, shape, dtype=torch.bool)
    return group
