"""A user's torch policy as a flat policy that `canter.capture` replays."""

import functools
from typing import Any

from torch import Tensor

from canter.capturing.pinned import OnArrays
from canter.core.errors import UsageError
from canter.core.policy import on_tensordicts
from canter.core.record import Record, unflatten_rows, widen_groups, with_own_carried, wrap
from canter.envs.base import EnvBase


class PolicyInputError(UsageError, RuntimeError):
    """The policy's layers do not fit what the env gives."""


class CapturedPolicy:
    """What cannot be captured runs as plain torch, without a word, since the user did not ask for capture."""

    def __init__(self, policy: Any, env: EnvBase) -> None:
        self.policy, self._observed = policy, env.observation_keys
        self._call = OnArrays(
            functools.partial(_act, on_tensordicts(policy, env), _form_of(env)), is_quiet=True
        )
        self._written = set(env.action_keys)

    def __call__(self, record: Record) -> Record:
        try:
            return with_own_carried(
                self._call({key: record[key] for key in record if key not in self._written})
            )
        except RuntimeError as error:
            if type(error) is not RuntimeError or "mat1 and mat2" not in str(error):
                raise
            given = (
                f"{key!r} is {record[key].dtype} of shape {list(record[key].shape[1:])}"
                for key in self._observed
            )
            raise PolicyInputError(
                f"The policy's network does not fit its input ({error}). For each env, {' and '.join(given)}. "
                "Change its in_features, or convert the entry (DoubleToFloat does that for float64)."
            ) from error


def _form_of(env: EnvBase) -> tuple[Any, ...]:
    """All that the TensorDict of a step takes from the env, which the captured function then need not watch."""
    names = tuple(env.observation_spec.names)
    return env.batch_size, env.device, names if any(names) else None, tuple(env._group_shapes)


def _act(policy: Any, form: tuple[Any, ...], step: Record) -> Record:
    batch_size, device, names, groups = form
    given = unflatten_rows(step, batch_size)
    versions = {key: tensor._version for key, tensor in given.items()}
    data = wrap(given, batch_size, device, names and list(names))
    widen_groups(data, groups)
    return {
        key: value.detach().reshape(batch_size.numel(), *value.shape[len(batch_size) :])
        for key, value in policy(data).items(True, True)
        if isinstance(value, Tensor) and not (value._version == versions.get(key) and value is given[key])
    }
