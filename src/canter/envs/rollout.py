"""The one rollout loop, which serves `env.rollout`, the collectors and every worker."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from canter.core import arrays, streaming
from canter.core.errors import EnvOutputError
from canter.core.record import Array, FlatPolicy, Key, Record, as_key, next_key, to_array, to_tensor

# Given a key, a shape and an example of the values, gives the array that the key is written into.
# All of it is overwritten, so it need not be cleared.
Allocate: TypeAlias = Callable[[Key, Sequence[int], Array], Array]

# A rollout that may end early starts with room for this many steps, and doubles it when it is full.
_FIRST_CAPACITY = 512

# Appending a small array's bytes to a queue is several times quicker than assigning it to its place.
_MOST_BYTES_TO_QUEUE = 256

# The array as [time, rows, ...], the shape and dtype of one step of it, and its queue if it has one.
_Column: TypeAlias = tuple[Array, Any, Any, bytearray | None]


@torch.no_grad()
def run_steps(
    env: Any,
    policy: FlatPolicy,
    state: Record,
    steps: int,
    *,
    stop_when_done: bool = False,
    callback: Callable[[Record], object] | None = None,
    allocate: Allocate | None = None,
) -> Record:
    """Take up to `steps` steps of an `EnvBase` from `state`, and return `[rows, time, ...]` arrays.

    `state` is advanced in place. Rows that ended are reset just before their next step, so a later call
    with the same `state` goes on where this one stopped.
    """
    capacity = min(steps, _FIRST_CAPACITY) if stop_when_done else steps
    allocate = allocate or env._recycler
    before, after = Columns(capacity, allocate, as_key), Columns(capacity, allocate, next_key)
    _step_rows, reward_keys, any_true = env._step_rows, env.reward_keys, arrays.any_true
    for time in range(steps):
        if any_true(state["done"]):
            if stop_when_done and time:
                steps = time
                break
            env._restart_ended(state)
        if callback and time:
            callback(state)
        if time == before.capacity:
            before.grow(steps)
            after.grow(steps)
        acted = policy(state)
        state.update(acted)
        before.write(time, state)  # Before the step, which may refill these arrays.
        outcome = _step_rows(state)
        after.write(time, outcome)
        for key in acted:
            if key[0] == "next":  # The policy's own state for the following step.
                state[as_key(key[1:])] = state.pop(key)
        state.update(outcome)
        for key in reward_keys:
            del state[key]
    return before.finish(steps) | after.finish(steps)


def new_array(key: Key, shape: Sequence[int], example: Array) -> Array:
    """The plainest `Allocate`."""
    return np.empty(shape, example.dtype) if isinstance(example, np.ndarray) else example.new_empty(shape)


class Columns:
    """One `[rows, time, ...]` array for each key, with zeros at the steps that lack the key."""

    def __init__(
        self, capacity: int, allocate: Allocate | None = None, stored_key: Callable[[Key], Key] = as_key
    ) -> None:
        self.capacity = capacity
        self._allocate = allocate or new_array
        self._stored_key = stored_key
        self._columns: dict[Key, _Column] = {}
        self._writers: dict[Key, Callable[[int, Array], None]] = {}

    def write(self, time: int, record: Record) -> None:
        columns = self._columns
        for key, array in record.items():
            column, shape, dtype, queued = columns.get(key) or self._begin(time, key, array)
            if array.dtype is not dtype or array.shape != shape:
                column = self._fitted(time, key, array)
                column[time] = arrays.like(array, column)
            elif queued is None:
                self._writers[key](time, array)
            else:
                queued += array.tobytes()
        if len(record) != len(columns):
            for key in columns.keys() - record.keys():
                self._flushed(key, time)[time] = 0

    def write_many(self, start: int, stop: int, record: Record) -> None:
        """Write the first `stop - start` steps of `[rows, time, ...]` arrays."""
        for key, array in record.items():
            steps = array.swapaxes(0, 1)[: stop - start]
            if key not in self._columns:
                self._begin(start, key, steps[0])
            column = self._fitted(start, key, steps[0])
            column[start:stop] = arrays.like(steps, column)
        for key in self._columns.keys() - record.keys():
            self._flushed(key, start)[start:stop] = 0

    def grow(self, limit: int) -> None:
        filled, self.capacity = self.capacity, min(2 * self.capacity, limit)
        for key in self._columns:
            column = self._flushed(key, filled)
            self._add(key, column[0])[0][:filled] = column

    def padded(self, steps: int) -> Record:
        """The arrays at their full capacity, of which the first `steps` steps have been written."""
        return {self._stored_key(key): self._flushed(key, steps).swapaxes(0, 1) for key in self._columns}

    def finish(self, steps: int) -> Record:
        record = self.padded(steps)
        if steps == self.capacity:
            return record
        return {key: arrays.copy(array[:, :steps]) for key, array in record.items()}

    def _flushed(self, key: Key, time: int) -> Array:
        """The key's column, with the queued steps, which end just before `time`, written into it."""
        column, shape, dtype, queued = self._columns[key]
        if queued:
            steps = np.frombuffer(bytes(queued), dtype).reshape(-1, *shape)
            column[time - len(steps) : time] = steps
            queued.clear()
        return column

    def _begin(self, time: int, key: Key, example: Array) -> _Column:
        entry = self._add(key, example)
        if time:
            entry[0][:time] = 0
        return entry

    def _add(self, key: Key, example: Array) -> _Column:
        shape = (example.shape[0], self.capacity, *example.shape[1:])
        array = self._allocate(self._stored_key(key), shape, example)
        is_small = isinstance(example, np.ndarray) and example.nbytes <= _MOST_BYTES_TO_QUEUE
        entry = (array.swapaxes(0, 1), example.shape, example.dtype, bytearray() if is_small else None)
        self._columns[key], column = entry, entry[0]
        self._writers[key] = (
            streaming.writer(column) if streaming.is_worth_streaming(column) else column.__setitem__
        )
        return entry

    def _fitted(self, time: int, key: Key, array: Array) -> Array:
        """The key's column, widened if it would round `array`. A shape that would broadcast is refused."""
        column, (_, shape, dtype, _) = self._flushed(key, time), self._columns[key]
        if array.shape != shape:
            raise EnvOutputError(
                f"{self._stored_key(key)!r} has shape {list(array.shape[1:])} at step {time}, "
                f"but had {list(shape[1:])} before. A key must keep one shape."
            )
        array = arrays.like(array, column)
        if array.dtype != dtype:  # NumPy's dtypes can be equal without being the same object.
            wider = torch.promote_types(arrays.torch_dtype(dtype), arrays.torch_dtype(array.dtype))
            if wider != arrays.torch_dtype(dtype):
                earlier = to_array(to_tensor(column[:time]).to(wider))
                column = self._add(key, earlier[0])[0]
                column[:time] = earlier
        return column
