"""A batch of envs that step in worker processes."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from canter.core import arrays, process_streams
from canter.core.errors import EnvOutputError, UsageError
from canter.core.pool import DEFAULT_TIMEOUT, WorkerPool
from canter.core.record import Record, to_array
from canter.core.shared import Layout, SharedRecord, copy_into, layout_of
from canter.core.specs import stack_specs
from canter.core.specs.base import Device
from canter.envs.base import EnvBase
from canter.envs.batched import EnvCreator, MakeEnv, SerialEnv, env_creators
from canter.envs.specified import SPEC_KINDS

# Records cross in shared blocks. Each kind of record has a few slots, one for each layout that it has had.
_STEP_IN, _STEP_OUT, _RESET_IN, _RESET_OUT = range(4)
_SLOTS = 4
_MASK = "_reset"


class ParallelEnv(EnvBase):
    """`num_workers` envs that step as one batch, with the results of a `SerialEnv`.

    Args:
        num_processes: spread the envs over this many processes; by default each has its own.
        timeout: raise if a process takes more than this many seconds over one step; None waits for ever.
    """

    def __init__(
        self,
        num_workers: int,
        create_env_fn: MakeEnv | Sequence[MakeEnv],
        *,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        device: Device = None,
        num_processes: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        creators = env_creators(num_workers, create_env_fn, create_env_kwargs)
        count = num_workers if num_processes is None else num_processes
        if not 1 <= count <= num_workers:
            raise UsageError(f"{num_workers} envs need 1 to {num_workers} processes: got {count}.")
        self.num_workers, self.num_processes = num_workers, count
        shares = list(itertools.pairwise(-(-num_workers * index // count) for index in range(count + 1)))
        self._pool = WorkerPool(
            [
                functools.partial(_Share, creators[start:stop], start, seed)
                for (start, stop), seed in zip(shares, process_streams.fresh_seeds(count), strict=True)
            ],
            timeout,
        )
        try:
            envs = [env for share in self._pool.call_each("describe") for env in share]
            first = envs[0]
            super().__init__(device=device or first["device"], batch_size=(num_workers, *first["batch_size"]))
            self.array_device, self.action_masks = None, first["action_masks"]
            for kind in SPEC_KINDS:
                specs = [env["specs"][kind] for env in envs]
                setattr(self, f"full_{kind}_spec", stack_specs(specs, f"the {kind} spec"))
        except BaseException:
            self._pool.close()
            raise
        size = self.num_rows // num_workers
        self._rows = [slice(start * size, stop * size) for start, stop in shares]
        self._everyone = list(range(count))
        self._blocks: list[list[Record]] = [[] for _ in range(4)]
        self._made = [0] * 4

    def reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        slot = self._post(_RESET_IN, {**given, _MASK: mask})
        workers = [index for index, rows in enumerate(self._rows) if arrays.any_true(mask[rows])]
        for index in workers:
            if options:
                self._pool.send(index, "reset", slot, options)
            else:
                self._pool.signal(index, _SLOTS + slot)
        return self._gather(_RESET_OUT, workers)

    def step_rows(self, record: Record) -> Record:
        slot = self._post(_STEP_IN, record)
        for index in self._everyone:
            self._pool.signal(index, slot)
        return self._gather(_STEP_OUT, self._everyone)

    def _post(self, kind: int, record: Record) -> int:
        """Put `record` where the workers can read it, and return its slot."""
        for slot, block in enumerate(self._blocks[kind]):
            if copy_into(block, record):
                return slot
        slot = self._add_block(kind, layout_of(record))
        copy_into(self._blocks[kind][slot], record)
        return slot

    def _gather(self, kind: int, workers: list[int]) -> Record:
        """A worker replies with the slot that it wrote to, or with the record itself if none fits."""
        replies = [self._pool.receive(index) for index in workers]
        first, blocks = replies[0], self._blocks[kind]
        if type(first) is int and replies.count(first) == len(replies):
            return arrays.copy_record(blocks[first])
        records = [
            reply
            if isinstance(reply, dict)
            else {k: array[self._rows[index]] for k, array in blocks[reply].items()}
            for index, reply in zip(workers, replies, strict=True)
        ]
        layout = common_layout(records, self.num_rows)
        known = [layout_of(block) for block in blocks]
        block = blocks[known.index(layout) if layout in known else self._add_block(kind, layout)]
        for index, record in zip(workers, records, strict=True):
            for key, array in block.items():
                array[self._rows[index]] = record[key]
        return arrays.copy_record(block)

    def _add_block(self, kind: int, layout: Layout) -> int:
        slot = self._made[kind] % _SLOTS
        try:
            with SharedRecord.offered(layout) as shared:
                self._pool.call_each("attach", kind, slot, shared)
            self._blocks[kind][slot : slot + 1] = [shared.arrays]
        except BaseException:
            self.close()  # The workers may no longer agree on what the slot holds.
            raise
        self._made[kind] += 1
        return slot

    def seed_simulator(self, seed: int, static_seed: bool) -> int:
        for index in self._everyone:
            seed = self._pool.call(index, "set_seed", seed, static_seed)
        return seed

    def _save_state(self) -> dict[str, Any]:
        return {"num_workers": self.num_workers, "processes": self._pool.call_each("save")}

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        if (state.get("num_workers"), len(state.get("processes", ()))) != (
            self.num_workers,
            self.num_processes,
        ):
            raise UsageError(
                f"The state is not that of a ParallelEnv of {self.num_workers} envs in "
                f"{self.num_processes} processes. Load it into an env like the one that was saved."
            )
        for index, saved in enumerate(state["processes"]):
            self._pool.send(index, "load", saved)
        return False not in [self._pool.receive(index) for index in self._everyone]

    def close(self) -> None:
        self._pool.close()
        self._blocks = [[] for _ in range(4)]


def common_layout(records: Sequence[Record], rows: int) -> Layout:
    """The layout of `rows` rows that holds each of the workers' `records`."""
    layout = {}
    for key in dict.fromkeys(key for record in records for key in record):
        shapes = [list(record[key].shape[1:]) if key in record else None for record in records]
        if shapes[0] is None or shapes.count(shapes[0]) != len(shapes):
            raise EnvOutputError(f"The workers disagree on {key!r}: its shapes are {shapes}.")
        layout[key] = (rows, *shapes[0]), arrays.concatenate([record[key][:0] for record in records]).dtype
    return layout


def on_host(record: Record) -> Record:
    return {
        k: to_array(array.cpu()) if isinstance(array, torch.Tensor) else array for k, array in record.items()
    }


class _Share:
    """One worker's envs."""

    def __init__(self, creators: list[EnvCreator], first_env: int, seed: int) -> None:
        process_streams.seed_process(seed)
        batch = SerialEnv(len(creators), creators)
        self._members = batch._envs
        self._env = batch if len(creators) > 1 else self._members[0]
        start = first_env * self._members[0].num_rows
        self._rows = slice(start, start + batch.num_rows)
        self._blocks: list[list[Record]] = [[] for _ in range(4)]

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "specs": env._specs,
                "device": env.device,
                "batch_size": env.batch_size,
                "action_masks": env.action_masks,
            }
            for env in self._members
        ]

    def attach(self, kind: int, slot: int, shared: SharedRecord) -> None:
        self._blocks[kind][slot : slot + 1] = [shared.rows(self._rows)]

    def signal(self, number: int) -> int | Record:
        if number >= _SLOTS:
            return self.reset(number - _SLOTS, {})
        return self._reply(_STEP_OUT, self._env.step_rows(self._read(_STEP_IN, number)))

    def reset(self, slot: int, options: dict[str, Any]) -> int | Record:
        given = self._read(_RESET_IN, slot)
        mask = arrays.to_host(given.pop(_MASK)).copy()
        return self._reply(_RESET_OUT, self._env.reset_rows(mask, given, **options))

    def set_seed(self, seed: int, static_seed: bool) -> int:
        process_streams.seed_process(seed)
        return self._env.set_seed(seed, static_seed)

    def save(self) -> dict[str, Any]:
        return {"env": self._env.state_dict(), "streams": process_streams.save_process()}

    def load(self, state: Mapping[str, Any]) -> bool:
        restored = self._env.load_state_dict(state["env"])
        process_streams.load_process(state["streams"])
        return restored is not False

    def close(self) -> None:
        self._env.close()

    def _read(self, kind: int, slot: int) -> Record:
        record, device = self._blocks[kind][slot], self._env.array_device
        if device is None:
            return record.copy()
        return {key: torch.as_tensor(array, device=device) for key, array in record.items()}

    def _reply(self, kind: int, record: Record) -> int | Record:
        if self._env.array_device is not None:
            record = on_host(record)
        for slot, block in enumerate(self._blocks[kind]):
            if copy_into(block, record):
                return slot
        return on_host(record)
