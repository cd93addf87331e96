"""What a worker of a `ParallelEnv` serves, and how records cross to it and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from canter.core import arrays, process_streams
from canter.core.pool import heartbeat
from canter.core.record import Array, Key, Record, to_array
from canter.core.shared import SharedRecord, copy_into
from canter.envs.batched import EnvCreator, SerialEnv
from canter.envs.rollout import new_array, run_steps

# Records cross in shared blocks. Each kind of record has a few slots, one for each layout that it has had.
KINDS = STEP_IN, STEP_OUT, RESET_IN, RESET_OUT, STRETCH_IN, STRETCH_OUT = range(6)
SLOTS = 4

MASK = "_reset"


def request(kind: int, slot: int, steps: int = 1) -> int:
    """The number that asks a worker to act on the record in that slot."""
    return (steps * len(KINDS) + kind) * SLOTS + slot


def over_time(key: Key) -> Any:
    """Where the record of a stretch has a `[rows, time, ...]` array, apart from the keys of its single step."""
    return None, key


def take_over_time(record: Record) -> Record:
    """Remove a stretch's arrays over time from `record`, and return them under their own keys."""
    return {key[1]: record.pop(key) for key in list(record) if key[0] is None}


def on_host(record: Record) -> Record:
    return {
        k: to_array(array.cpu()) if isinstance(array, torch.Tensor) else array for k, array in record.items()
    }


class Share:
    """One worker's envs. It replies with the slot that it wrote to, or with the record itself if none fits."""

    def __init__(self, creators: list[EnvCreator], first_env: int, seed: int) -> None:
        process_streams.seed_process(seed)
        batch = SerialEnv(len(creators), creators)
        self._members = batch._envs
        self._env = batch if len(creators) > 1 else self._members[0]
        self._device = self._env._array_device
        start = first_env * self._members[0]._batch_rows
        self._rows = slice(start, start + batch._batch_rows)
        self._blocks: list[list[Record]] = [[] for _ in KINDS]

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "specs": env._specs,
                "device": env.device,
                "batch_size": env.batch_size,
                "_mask_keys": env._mask_keys,
            }
            for env in self._members
        ]

    def attach(self, kind: int, slot: int, shared: SharedRecord) -> None:
        self._blocks[kind][slot : slot + 1] = [shared.rows(self._rows)]

    def signal(self, number: int) -> int | Record:
        number, slot = divmod(number, SLOTS)
        steps, kind = divmod(number, len(KINDS))
        if kind == STEP_IN:
            return self._reply(STEP_OUT, self._env._step_rows(self._read(STEP_IN, slot)))
        return self.reset(slot, {}) if kind == RESET_IN else self._stretch(slot, steps)

    def reset(self, slot: int, options: dict[str, Any]) -> int | Record:
        given = self._read(RESET_IN, slot)
        mask = arrays.to_host(given.pop(MASK)).copy()
        return self._reply(RESET_OUT, self._env._reset_rows(mask, given, **options))

    def _stretch(self, slot: int, steps: int) -> int | Record:
        """Take the first `steps` of the posted actions, and reply with those steps and the one that follows."""
        state, written = self._read(STRETCH_IN, slot), {}
        plan = take_over_time(state)
        capacity = next(iter(plan.values())).shape[1]
        actions = ({key: column[:, time] for key, column in plan.items()} for time in range(steps))
        block = next(reversed(self._blocks[STRETCH_OUT]), {})

        def allocate(key: Key, shape: Sequence[int], example: Array) -> Array:
            whole, array = (shape[0], capacity, *shape[2:]), block.get(over_time(key))
            if not (isinstance(array, np.ndarray) and array.shape == whole and array.dtype == example.dtype):
                array = new_array(key, whole, example)
            written[over_time(key)] = array  # NumPy skips the copy of an array onto itself.
            return array[:, :steps]

        run_steps(self._env, lambda _: next(actions), state, steps, callback=heartbeat, allocate=allocate)
        return self._reply(STRETCH_OUT, {**state, **written})

    def set_seed(self, seed: int, static_seed: bool) -> int:
        process_streams.seed_process(seed)
        return self._env.set_seed(seed, static_seed)

    def save(self) -> dict[str, Any]:
        return {"env": self._env.state_dict(), "streams": process_streams.save_process()}

    def load(self, state: Mapping[str, Any]) -> bool:
        restored = self._env.load_state_dict(state["env"])
        process_streams.load_process(state["streams"])
        return restored is not False

    def visit(self, method: str, *arguments: Any) -> list[Any]:
        return self._env._visit(method, *arguments)

    def close(self) -> None:
        self._env.close()

    def _read(self, kind: int, slot: int) -> Record:
        record = self._blocks[kind][slot]
        if self._device is None:
            return record.copy()
        return {key: torch.as_tensor(array, device=self._device) for key, array in record.items()}

    def _reply(self, kind: int, record: Record) -> int | Record:
        if self._device is not None:
            record = on_host(record)
        for slot, block in enumerate(self._blocks[kind]):
            if copy_into(block, record):
                return slot
        return on_host(record)
