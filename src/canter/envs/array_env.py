"""The base of fast envs that step a whole batch of NumPy arrays at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core import arrays
from canter.core.errors import EnvOutputError, UsageError
from canter.core.jit import kernel
from canter.core.record import Array, Record
from canter.core.specs import Composite, TensorSpec
from canter.envs.base import EnvBase

_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)


class ArrayEnv(EnvBase):
    """`num_envs` copies of an env, simulated together. Override `reset_arrays` and `step_arrays`.

    Every array starts with a dimension of `num_envs`. You may return the same arrays, refilled, on every
    call. Draw from `self.rng` and keep state in array attributes: seeding and `state_dict` then just work.

    Args:
        num_envs: the number of copies, and the batch size. It is kept as `self.num_envs`.
        observation_spec: that of one env; a Composite for several keys.
        action_spec: that of one env; a Composite for several keys.
        max_steps: truncate episodes after this many steps. It is kept as `self.max_steps`.
    """

    def __init__(
        self,
        num_envs: int,
        *,
        observation_spec: TensorSpec | Composite,
        action_spec: TensorSpec | Composite,
        max_steps: int | None = None,
    ) -> None:
        if num_envs < 1:
            raise UsageError(f"num_envs must be at least 1: got {num_envs}.")
        super().__init__(batch_size=(num_envs,))
        self.observation_spec = observation_spec.expand(num_envs, *observation_spec.shape)
        self.action_spec = action_spec.expand(num_envs, *action_spec.shape)
        self._observation_layout = _layout(self.full_observation_spec)
        self._action_layout = _layout(self.full_action_spec)
        self._one_action = not isinstance(action_spec, Composite)
        self._truncated, self._done = np.zeros((2, num_envs, 1), bool)
        self._base_attributes |= set(vars(self))
        self.num_envs, self.max_steps = num_envs, max_steps
        self.rng = np.random.default_rng(self._action_generator().integers(2**62))
        self._elapsed = np.zeros(num_envs, np.int64)

    def reset_arrays(self, mask: np.ndarray) -> Array | Mapping[Any, Array]:
        """Start new episodes in the rows where `mask` holds, and return the observation of all rows."""
        raise NotImplementedError(f"{type(self).__name__} must define reset_arrays(mask).")

    def step_arrays(self, action: Any) -> tuple[Array | Mapping[Any, Array], Array, Array]:
        """Return the observation, the reward and whether each row has terminated. Do not reset any row."""
        raise NotImplementedError(f"{type(self).__name__} must define step_arrays(action).")

    def _reset_rows(self, mask: np.ndarray, given: Record) -> Record:  # type: ignore[override]
        self._elapsed[mask] = 0
        record = self._observed(self.reset_arrays(mask))
        record["done"] = record["terminated"] = record["truncated"] = np.zeros((self.num_envs, 1), bool)
        return record

    def _step_rows(self, record: Record) -> Record:
        actions = {}
        for key, shape, dtype in self._action_layout:
            if record[key].shape != shape:
                raise UsageError(f"{key!r} must have shape {list(shape)}, not {list(record[key].shape)}.")
            actions[key] = arrays.to_host(record[key]).astype(dtype)
        observation, reward, terminated = self.step_arrays(actions["action"] if self._one_action else actions)
        outcome = self._observed(observation)
        outcome["reward"] = self._column(reward, _FLOAT32, "reward")
        outcome["terminated"] = terminated = self._column(terminated, _BOOL, "terminated")
        outcome["truncated"], outcome["done"] = self._truncated, self._done
        _count_step(self._elapsed, self.max_steps or 0, terminated, self._truncated, self._done)
        return outcome

    def _set_seed(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def _observed(self, observation: Any) -> Record:
        given = observation if isinstance(observation, dict) else {"observation": observation}
        record = {}
        for key, shape, dtype in self._observation_layout:
            if key not in given:
                raise EnvOutputError(f"{type(self).__name__} gave no {key!r}, only {list(given)}.")
            record[key] = array = np.asarray(given[key], dtype)
            if array.shape != shape:
                raise EnvOutputError(
                    f"{type(self).__name__} gave {key!r} the shape {list(array.shape)}, not {list(shape)}."
                )
        return record

    def _column(self, values: Any, dtype: Any, key: str) -> np.ndarray:
        if type(values) is np.ndarray and values.dtype is dtype and values.shape == self._done.shape:
            return values
        try:
            return np.ascontiguousarray(values, dtype).reshape(self.num_envs, 1)
        except ValueError as error:
            shape = list(np.shape(values))
            raise EnvOutputError(
                f"{type(self).__name__} gave {key!r} the shape {shape}, not [{self.num_envs}]."
            ) from error


def _layout(specs: Composite) -> list[tuple[Any, tuple[int, ...], np.dtype]]:
    return [(key, tuple(spec.shape), arrays.numpy_dtype(spec.dtype)) for key, spec in specs.leaves().items()]


@kernel
def _count_step(
    elapsed: np.ndarray, limit: int, terminated: np.ndarray, truncated: np.ndarray, done: np.ndarray
) -> None:
    for row in range(len(elapsed)):
        elapsed[row] += 1
        truncated[row, 0] = 0 < limit <= elapsed[row]
        done[row, 0] = terminated[row, 0] or truncated[row, 0]
