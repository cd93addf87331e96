"""Reads what a user's `_reset` and `_step` return: checks it against the specs and completes the flags."""

from typing import Any

import torch
from tensordict import TensorDictBase

from canter.core import arrays
from canter.core.errors import EnvOutputError
from canter.core.record import FLAGS, Key, Record, key_parts, sibling_key, to_array
from canter.core.specs import TensorSpec
from canter.envs.packing import Packing


def read_reset(env: Packing, result: Any) -> Record:
    record = _read(env, result, "_reset")
    for key in ("_reset", *env.reward_keys):
        record.pop(key, None)
    _fit(env, record, env.done_spec.leaves())
    add_missing_flags(env, record)
    return record


def read_step(env: Packing, result: Any) -> Record:
    if isinstance(result, TensorDictBase) and "next" in result and "done" not in result["next"].keys():  # noqa: SIM118
        result = result.exclude("next")  # The input, handed back with the policy's own state.
    elif isinstance(result, TensorDictBase) and "next" in result:
        result = result["next"]
    record = _read(env, result, "_step")
    if missing := [key for key in env.reward_keys if key not in record]:
        raise EnvOutputError(f"{type(env).__name__}._step gave no {missing[0]!r}, only {list(record)}.")
    _fit(env, record, env.full_reward_spec.leaves() | env.done_spec.leaves())
    _complete_flags(env, record)
    return record


def add_missing_flags(env: Packing, record: Record) -> None:
    for key, spec in env.done_spec.leaves().items():
        if key not in record:
            shape = (env._batch_rows, *spec.shape[len(env.batch_size) :])
            record[key] = to_array(torch.zeros(shape, dtype=torch.bool, device=env._array_device or "cpu"))


def _read(env: Packing, result: Any, method: str) -> Record:
    source = f"{type(env).__name__}.{method}"
    if not isinstance(result, TensorDictBase):
        raise EnvOutputError(f"{source} must return a TensorDict, not {type(result).__name__}.")
    for key, spec in env.observation_spec.leaves().items():
        value = result.get(key, None)
        if value is None:
            raise EnvOutputError(f"{source} gave no {key!r}, which observation_spec lists.")
        if value.shape != spec.shape:
            raise EnvOutputError(
                f"{source} gave {key!r} the shape {list(value.shape)}, not {list(spec.shape)}."
            )
    # A copy, since many envs change one state tensor in place.
    return arrays.copy_record(env._unpack_record(result))


def _fit(env: Packing, record: Record, specs: dict[Key, TensorSpec]) -> None:
    """Give rewards and flags their last dimension of 1, and flags their dtype."""
    for key, spec in specs.items():
        if key not in record:
            continue
        array, shape = record[key], spec.shape[len(env.batch_size) :]
        if array.shape[1:] != shape and (*array.shape[1:], 1) != shape:
            raise EnvOutputError(
                f"{type(env).__name__} gave {key!r} the shape {[*env.batch_size, *array.shape[1:]]}, "
                f"not {list(spec.shape)}."
            )
        array = array.reshape((env._batch_rows, *shape))
        record[key] = array != 0 if spec.dtype is torch.bool else array


def _complete_flags(env: Packing, record: Record) -> None:
    groups = [key for key in env.done_keys if key_parts(key)[-1] == "done" and key != "done"]
    nested = [key for key in groups if _complete_group(record, key)]
    if not _complete_group(record, "done"):
        if not nested:
            raise EnvOutputError(f"{type(env).__name__}._step gave none of {', '.join(FLAGS)}.")
        for flag in ("done", "terminated"):  # With nested flags alone, a row ends when all of it has.
            parts = [record[sibling_key(key, flag)].reshape((env._batch_rows, -1)) for key in nested]
            record[flag] = arrays.concatenate(parts, 1).all(1)[:, None]
        _complete_group(record, "done")
    add_missing_flags(env, record)


def _complete_group(record: Record, done_key: Key) -> bool:
    """Derive the flags that are missing beside `done_key`. `done` alone means terminated."""
    keys = [sibling_key(done_key, flag) for flag in FLAGS]
    done, terminated, truncated = (record.get(key) for key in keys)
    given = [flag for flag in (done, terminated, truncated) if flag is not None]
    if not given:
        return False
    ended = given[0] | given[-1] | given[len(given) // 2]
    if terminated is None:
        terminated = ended if truncated is None else ended & ~truncated
    unexplained = ended & ~terminated
    if truncated is None:
        truncated = unexplained
    else:  # Done for no stated reason: the env wrote `done` over flags that it handed back.
        terminated = terminated | (unexplained & ~truncated)
    record.update(zip(keys, (ended, terminated, truncated), strict=True))
    return True
