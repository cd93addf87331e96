"""Runs an env for a while, and holds all that it gives to its specs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.core import arrays
from canter.core.errors import EnvOutputError, UsageError
from canter.core.record import FLAGS, FlatPolicy, Key, Record, key_parts, sibling_key, to_tensor
from canter.core.specs import Bounded, Categorical, TensorSpec, Unbounded
from canter.envs.adapters.gym_env import GymWrapper
from canter.envs.base import EnvBase
from canter.envs.batched import SerialEnv
from canter.envs.transforms.env import TransformedEnv


class SpecError(EnvOutputError, AssertionError):
    """An env broke its specs."""


def check_env_specs(
    env: EnvBase,
    *,
    check_dtype: bool = True,
    seed: int | None = None,
    tensordict: TensorDictBase | None = None,
    steps: int = 100,
) -> None:
    """Take `steps` random steps, resetting rows that end, and raise an `AssertionError` at the first fault.

    A fault is a missing or undeclared key, a wrong shape or dtype, a value that is out of range or not finite,
    or flags that disagree. The message names the key, the index, the value and the spec.

    Args:
        env: the env to run.
        check_dtype: whether a dtype other than the spec's is a fault.
        seed: if given, the env is seeded with it first.
        tensordict: what the first reset is given.
        steps: how many steps to take.
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"Expected a canter env, not {type(env).__name__}: wrap it in GymWrapper.")
    if steps < 1:
        raise UsageError(f"steps must be at least 1: got {steps}.")
    if seed is not None:
        env.set_seed(seed)
    given = {} if tensordict is None else env._unpack_record(tensordict)
    check_steps(env, env._random_policy(), range(1, steps + 1), given, check_dtype)


def check_steps(
    env: EnvBase,
    policy: FlatPolicy,
    steps: Iterable[int],
    given: Record | None = None,
    check_dtype: bool = True,
    tolerate: Callable[[str], None] | None = None,
) -> None:
    """`check_env_specs` with any policy. With `tolerate`, a fault after which the env can go on is handed to that."""
    env._hand_to(None)
    checker, state = _Checker(env, check_dtype, tolerate), dict(given or {})
    try:
        with torch.set_grad_enabled(env._expects_autograd()), _watching_flags(env, checker.check_flags):
            state |= env._reset_rows(np.ones(env._batch_rows, bool), dict(state))
            checker.check_start(state, set(state) if given else set())
            for step in steps:
                checker.moment = f"At step {step}"
                state.update(policy(state))
                outcome = env._step_rows(state)
                checker.check_outcome(outcome, set(state))
                state.update({key: array for key, array in outcome.items() if key not in env.reward_keys})
                if arrays.any_true(state["done"]):
                    checker.moment, known = f"At the reset after step {step}", set(state)
                    env._restart_ended(state)
                    checker.check_start(state, known)
    except EnvOutputError as error:
        raise SpecError(f"{checker.moment}: {error}") from error


class _Checker:
    def __init__(self, env: EnvBase, check_dtype: bool, tolerate: Callable[[str], None] | None) -> None:
        self._env, self._check_dtype, self._tolerate = env, check_dtype, tolerate
        self.moment = "At the first reset"
        self._start_specs = env.observation_spec.leaves() | env.done_spec.leaves()
        self._outcome_specs = self._start_specs | env.full_reward_spec.leaves()
        self._state_specs = env.state_spec.leaves()
        self._ranges = {
            key: _Range(spec, env) for key, spec in (self._outcome_specs | self._state_specs).items()
        }
        self._gym_envs = [inner for inner in _innermost(env) if isinstance(inner, GymWrapper)]

    def check_start(self, record: Record, known: set[Key]) -> None:
        self._check(record, self._start_specs, known)
        if arrays.any_true(record["done"]):
            index = _first(self._batched(record["done"]))
            self._found(f"'done' is true at index {index}, but the episode has just begun.")

    def check_outcome(self, record: Record, known: set[Key]) -> None:
        self._check(record, self._outcome_specs, known)
        if any(record[key].any() for key in self._env.done_keys):
            self.check_flags({key: self._batched(record[key]) for key in self._env.done_keys})

    def check_flags(self, flags: dict[Key, torch.Tensor]) -> None:
        if fault := _disagreement(flags):
            self._found(fault)

    def _found(self, fault: str) -> None:
        if self._tolerate is None:
            raise EnvOutputError(fault)
        self._tolerate(f"{self.moment}: {fault}")

    def _check(self, record: Record, specs: dict[Key, TensorSpec], known: set[Key]) -> None:
        for key in (key for inner in self._gym_envs for key in inner._undeclared_keys()):
            self._found(f"The env gave {key!r}, which its observation_space lacks. Add it there.")
        state_specs = self._state_specs
        for key, spec in (specs | {key: spec for key, spec in state_specs.items() if key in record}).items():
            if key not in record:
                raise EnvOutputError(f"The env gave no {key!r}, which its specs list, only {list(record)}.")
            if self._ranges[key].holds(record[key]):
                continue
            if fault := self._fault(self._batched(record[key]).to(spec.device), spec):
                self._found(f"{key!r} {fault}. Its spec is {spec}.")
        for key in record:
            if key not in specs and key not in state_specs and key not in known:
                self._found(f"The env gave {key!r}, which no spec lists. Add it to observation_spec.")

    def _fault(self, value: torch.Tensor, spec: TensorSpec) -> str | None:
        if value.shape != spec.shape:
            return f"has shape {list(value.shape)}, not {list(spec.shape)}"
        if not (finite := value.isfinite()).all():
            index = _first(~finite)
            return f"holds {value[tuple(index)].item()} at index {index}"
        return spec._violation(value if self._check_dtype else value.to(spec.dtype))

    def _batched(self, array: Any) -> torch.Tensor:
        return to_tensor(arrays.copy(array)).reshape((*self._env.batch_size, *array.shape[1:]))


class _Range:
    """Passes the usual array in NumPy, several times quicker than its spec would. The spec judges all others."""

    def __init__(self, spec: Any, env: EnvBase) -> None:
        self._shape, self._bounds = (env._batch_rows, *spec.shape[len(env.batch_size) :]), []
        self._dtype = arrays.NUMPY_DTYPES.get(spec.dtype)
        if self._dtype is not None and type(spec) in (Bounded, Unbounded):
            self._bounds = [arrays.to_host(bound).reshape(self._shape) for bound in spec.space]
        elif type(spec) is Categorical:
            self._bounds = [np.array(0), np.array(spec.n - 1)]

    def holds(self, array: Any) -> bool:
        if not (self._bounds and isinstance(array, np.ndarray)) or (array.shape, array.dtype) != (
            self._shape,
            self._dtype,
        ):
            return False
        return bool(((array >= self._bounds[0]) & (array <= self._bounds[1]) & np.isfinite(array)).all())


def _disagreement(flags: dict[Key, torch.Tensor]) -> str | None:
    """Wherever there is a `done`, it must be `terminated or truncated`, as far as those are given."""
    for key in [key for key in flags if key_parts(key)[-1] == "done"]:
        group = {name: flags[full] != 0 for name in FLAGS if (full := sibling_key(key, name)) in flags}
        done, *reasons = (flag.reshape(group["done"].shape) for flag in group.values())
        explained = torch.stack([torch.zeros_like(done), *reasons]).any(0)
        wrong = explained != done if len(reasons) == 2 else explained & ~done
        if wrong.any():
            index = _first(wrong)
            found = ", ".join(
                f"{name}={flag[tuple(index)].item()}"
                for name, flag in zip(group, (done, *reasons), strict=True)
            )
            return f"{key!r} must be terminated or truncated, but index {index} has {found}."
    return None


@contextlib.contextmanager
def _watching_flags(env: EnvBase, check: Callable[[dict[Key, torch.Tensor]], None]) -> Iterator[None]:
    """Check the flags as each `_step` gives them, since they are made to agree right afterwards."""

    def watch(inner: EnvBase) -> None:
        step = inner._step

        def checked_step(tensordict: TensorDictBase) -> TensorDictBase:
            handed_in = {key: tensordict.get(key, None) for key in inner.done_keys}
            result = step(tensordict)
            if isinstance(result, TensorDictBase):
                given = {key: result.get("next", result).get(key, None) for key in inner.done_keys}
                fresh = {
                    key: flag
                    for key, flag in given.items()
                    if flag is not None and flag is not handed_in[key]
                    if flag.numel() == inner.done_spec[key].shape.numel()
                }
                check(fresh)
            return result

        vars(inner)["_step"] = checked_step

    watched = [inner for inner in _innermost(env) if "_step" not in vars(inner)]
    for inner in watched:
        watch(inner)
    try:
        yield
    finally:
        for inner in watched:
            del vars(inner)["_step"]


def _innermost(env: EnvBase) -> list[EnvBase]:
    if isinstance(env, TransformedEnv):
        return _innermost(env.base_env)
    if isinstance(env, SerialEnv):
        return [inner for member in env._stepped_envs() for inner in _innermost(member)]
    return [env]


def _first(mask: torch.Tensor) -> list[int]:
    return mask.nonzero()[0].tolist()
