"""The base of every env."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from tensordict import TensorDict, TensorDictBase

from canter.core import arrays, snapshot
from canter.core.errors import UsageError
from canter.core.policy import RandomActions, as_flat_policy
from canter.core.record import FLAGS, FlatPolicy, Key, Record
from canter.core.seeding import checked_seed, derive_seed
from canter.core.specs import TensorSpec
from canter.core.specs.base import Device, Shape, generator_from_torch
from canter.envs import outputs
from canter.envs.packing import Packing
from canter.envs.recycling import Recycler
from canter.envs.rollout import run_steps


class EnvBase(Packing):
    """An env, or a batch of them.

    To write one on TensorDicts, set the specs and override `_reset`, `_step` and `_set_seed`. To write a
    fast one on arrays, subclass `ArrayEnv`. The specs are `observation_spec`, `action_spec`, `reward_spec`,
    `done_spec` and `state_spec`, and each one's shape starts with the batch size.

    Args:
        device: where steps are handed out; None leaves tensors where they are.
        batch_size: the shape of the batch of envs; by default there is one env and no batch dimension.
    """

    # Transformed envs are envs themselves, so `transforms`, which every import of this package loads, sets these.
    _transformed_kind: ClassVar[Any]
    _with_policy_state: ClassVar[Callable[["EnvBase", Any], "EnvBase"]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("reset", "step"):
            if name in vars(cls):
                raise TypeError(
                    f"Rollouts and collectors would never call {cls.__name__}.{name}: "
                    f"define _{name} in an EnvBase subclass, or append a Transform."
                )

    def __init__(self, *, device: Device = None, batch_size: Shape | None = None) -> None:
        super().__init__(device=device, batch_size=batch_size)
        self._mask_keys: dict[Key, Key] = {}  # For each masked action, the key of its mask.
        self._action_rng: np.random.Generator | None = None
        self._collector_token: object = None  # Whose episodes are running, if a collector's.
        self._recycler = Recycler()
        self._base_attributes = {*vars(self), "_base_attributes"}

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        """The first observation. `tensordict["_reset"]` marks the rows to restart when it is not all of them."""
        raise NotImplementedError(f"{type(self).__name__} must define _reset(tensordict).")

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The next observation, the reward and at least one flag."""
        raise NotImplementedError(f"{type(self).__name__} must define _step(tensordict).")

    def _set_seed(self, seed: int) -> object:
        raise NotImplementedError(f"{type(self).__name__} must define _set_seed(seed).")

    # The library's own envs override `_reset_rows` and `_step_rows`, on which all the rest is built.

    def _reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        """Restart the rows where `mask` holds, and return observations and flags for all rows.

        Callers keep only the masked rows. `given` holds what the user passed to `reset`. The caller owns the
        returned dict but must not write to its arrays, which the env may refill in later calls.
        """
        return outputs.read_reset(self, self._reset(self._reset_request(mask, given), **options))

    def _step_rows(self, record: Record) -> Record:
        """Step every row, and return what belongs under `next`. Ownership is as in `_reset_rows`."""
        return outputs.read_step(self, self._step(self._pack_record(record)))

    def _restart_ended(self, state: Record) -> None:
        """Reset the rows of `state` that are done, in place."""
        self._restart_rows(state, arrays.to_host(state["done"]).reshape(-1).copy())

    def _restart_rows(self, state: Record, mask: np.ndarray) -> None:
        """Reset the rows of `state` where `mask` holds, in place. The mask covers all rows that are done."""
        fresh = self._reset_rows(mask, {})
        if 0 in mask.tobytes():
            cleared = arrays.zeros(state["done"].shape, state["done"])
            for key, array in fresh.items():
                fresh[key] = (
                    cleared if key in FLAGS else arrays.where_rows(mask, array, state.get(key, array))
                )
        state.update(fresh)

    def _hand_to(self, token: object) -> bool:
        """Note who runs the episodes from now on (None is the user), and return whether they already did."""
        before, self._collector_token = self._collector_token, token
        return before is token

    def _random_policy(self, specs: Mapping[Key, TensorSpec] | None = None) -> FlatPolicy:
        """A flat policy that draws legal actions, by default from the env's own specs."""
        own = self.full_action_spec.leaves()
        if not (specs := specs or own):
            raise UsageError(f"{type(self).__name__} has no action_spec: set one in its __init__.")
        batched = {
            key: spec
            if key in own and spec.shape == own[key].shape
            else spec.expand(*self.batch_size, *spec.shape)
            for key, spec in specs.items()
        }
        on_device = {key: spec.to(self._array_device or "cpu") for key, spec in batched.items()}
        return RandomActions(on_device, self.batch_size, self._action_generator(), self._mask_keys)

    def _action_generator(self) -> np.random.Generator:
        """The stream of random actions: the env's own once it is seeded, and until then one from torch's."""
        return self._action_rng or generator_from_torch()

    def _reset_request(self, mask: np.ndarray, given: Record) -> TensorDictBase | None:
        """What a user's `_reset` is called with."""
        request = given if mask.all() else {**given, "_reset": mask[:, None]}
        return self._pack_record(request) if request else None

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        """Start new episodes: in the rows that `tensordict["_reset"]` marks, or in all.

        Other rows and other keys keep the values that `tensordict` has.
        """
        return self._reset_marked(tensordict, **kwargs)

    def _reset_marked(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        given = {} if tensordict is None else self._unpack_record(tensordict)
        marks = given.pop("_reset", None)
        mask = (
            np.ones(self._batch_rows, bool)
            if marks is None
            else arrays.to_host(marks).reshape(-1).astype(bool)
        )
        if not mask.any():
            return self._pack_record(given)
        self._hand_to(None)
        fresh = self._reset_rows(mask, dict(given), **kwargs)
        if not mask.all():
            for key, array in fresh.items():
                kept = given[key] if key in given else arrays.zeros(array.shape, array)
                fresh[key] = arrays.where_rows(mask, array, kept)
        return self._pack_record(given | fresh)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take the action in `tensordict`, write what followed under its `next`, and return it."""
        return self._step_into(tensordict)

    def _step_into(self, tensordict: TensorDictBase) -> TensorDictBase:
        record = self._unpack_record(tensordict)
        if missing := [key for key in self.action_keys if key not in record]:
            raise UsageError(f"step needs {missing[0]!r} in the TensorDict, which holds {list(record)}.")
        outcome = self._pack_record(self._step_rows(record))
        earlier = tensordict.get("next", None)
        return tensordict.set("next", outcome if earlier is None else earlier.copy().update(outcome))

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write a random action into `tensordict`."""
        actions = self._pack_record(
            self._random_policy()({} if tensordict is None else self._unpack_record(tensordict))
        )
        return actions if tensordict is None else tensordict.update(actions)

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Take one step with a random action."""
        return self.step(self.rand_action(tensordict))

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """The finished step, and the start of the following one, in which ended rows have been reset."""
        tensordict = self.step(tensordict)
        state = self._unpack_record(tensordict.exclude("next")) | self._unpack_record(
            tensordict["next"].exclude(*self.reward_keys)
        )
        if arrays.any_true(state["done"]):
            self._restart_ended(state)
        return tensordict, self._pack_record(state)

    def rollout(
        self,
        max_steps: int,
        policy: Callable[..., Any] | None = None,
        callback: Callable[["EnvBase", TensorDictBase], object] | None = None,
        *,
        auto_reset: bool = True,
        break_when_any_done: bool = True,
        tensordict: TensorDictBase | None = None,
    ) -> TensorDict:
        """Up to `max_steps` steps, with time as the last batch dimension and without gradients.

        Args:
            max_steps: the most steps to take.
            policy: a callable on a TensorDict, or a module from observation to action; None acts at random.
            callback: called between steps with the env and the start of the following step.
            auto_reset: reset first; otherwise go on from `tensordict`.
            break_when_any_done: stop when any row ends; otherwise reset the rows that end.
            tensordict: what the first reset is given, or the step to go on from.
        """
        if max_steps < 1:
            raise UsageError(f"max_steps must be at least 1: got {max_steps}.")
        if tensordict is None and not auto_reset:
            raise UsageError("With auto_reset=False, pass the step to go on from as tensordict=.")
        self._hand_to(None)
        env = self._with_policy_state(policy)
        state = {} if tensordict is None else env._unpack_record(tensordict.exclude("next", *env.reward_keys))
        if auto_reset:
            state |= env._reset_rows(np.ones(env._batch_rows, bool), dict(state))
        outputs.add_missing_flags(env, state)
        between = None if callback is None else lambda record: callback(self, env._pack_record(record))
        flat_policy = as_flat_policy(policy, env)
        if isinstance(flat_policy, RandomActions) and not (env._mask_keys or callback or break_when_any_done):
            return env._pack_steps(env._run_blind(flat_policy, state, max_steps))
        steps = run_steps(
            env, flat_policy, state, max_steps, stop_when_done=break_when_any_done, callback=between
        )
        return env._pack_steps(steps)

    def _run_blind(self, policy: FlatPolicy, state: Record, steps: int) -> Record:
        """`run_steps` for a policy that looks at nothing, so that its actions can be drawn in advance."""
        return run_steps(self, policy, state, steps)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env and its random actions, and return a seed for the next env (`seed`, if `static_seed`)."""
        seed = checked_seed(seed)
        self._hand_to(None)
        self._action_rng = np.random.default_rng(derive_seed(seed, "actions"))
        return self._seed_simulator(seed, static_seed)

    def _seed_simulator(self, seed: int, static_seed: bool) -> int:
        self._set_seed(seed)
        return seed if static_seed else derive_seed(seed, "next env")

    def append_transform(self, transform: Callable[..., Any]) -> Any:
        """This env seen through `transform`, a `Transform` or a function on TensorDicts."""
        return self._transformed_kind(self, transform)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the env needs to go on exactly from here, in tensors and plain Python."""
        return {"action_rng": snapshot.freeze(self._action_rng), **self._save_state()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> bool:
        """Restore a `state_dict`. False means that running episodes could not be restored: reset the env."""
        self._action_rng = snapshot.thaw(state_dict["action_rng"])
        return self._load_state(state_dict)

    def _save_state(self) -> dict[str, Any]:
        """By default, a subclass's attributes that are numbers, arrays, tensors, generators or modules."""
        own = {name: value for name, value in vars(self).items() if name not in self._base_attributes}
        attributes, opaque = snapshot.freeze_attributes(own)
        return {"attributes": attributes, "complete": not opaque}

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        for name, frozen in state["attributes"].items():
            setattr(self, name, snapshot.thaw(frozen, vars(self).get(name)))
        return state["complete"]

    def _expects_autograd(self) -> bool:
        """Whether it is written for another API, whose envs may take gradients in a step without asking."""
        return not any(isinstance(simulator, EnvBase) for simulator in self._simulators())

    def _simulators(self) -> list[Any]:
        """The objects that hold its episodes, of which no two rows may share one."""
        return [self]

    def _visit(self, method: str, *arguments: Any) -> list[Any]:
        """The joined results of that method of each innermost env, past transforms and in workers too."""
        return getattr(self, method)(*arguments)

    def _ended_infos(self) -> list[list[dict[str, float]]]:
        """For each row, the figures of the episodes that have ended since the last call."""
        return [[] for _ in range(self._batch_rows)]

    def _change(self, change: Any) -> list[Any]:
        """The result of a `Change` in each simulator."""
        return [change(self)]

    def _redo(self, changes: Sequence[Any], before_loading: bool) -> list[Any]:
        """Bring a new env up to date with the changes of a saved one."""
        return [result for change in changes for result in self._change(change)]

    def close(self) -> None:
        """Release what the env holds. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_size={list(self.batch_size)}, device={self.device})"


def refuse_shared_simulators(simulators: Sequence[Any]) -> None:
    if len({id(simulator) for simulator in simulators}) < len(simulators):
        raise UsageError(
            "The env maker returned the same env twice, so several rows would step one simulator. "
            "Make a new one on each call, as lambda: MyEnv() does."
        )
