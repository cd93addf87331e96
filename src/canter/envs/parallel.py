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
from canter.core.record import FLAGS, FlatPolicy, Record
from canter.core.shared import Layout, SharedRecord, byte_count, copy_into, free_bytes, layout_of
from canter.core.specs.base import Device
from canter.envs.base import EnvBase
from canter.envs.batched import MakeEnv, env_creators
from canter.envs.parallel_worker import (
    KINDS,
    MASK,
    RESET_IN,
    RESET_OUT,
    SLOTS,
    STEP_IN,
    STEP_OUT,
    STRETCH_IN,
    STRETCH_OUT,
    Share,
    over_time,
    request,
    take_over_time,
)
from canter.envs.parallel_worker import on_host as on_host
from canter.envs.rollout import Columns

# A stretch is the steps that workers take without a round trip between them.
_STRETCH_BYTES = 2**22
_SHORTEST_STRETCH, _LONGEST_STRETCH = 4, 256


class ParallelEnv(EnvBase):
    """Several envs that step as one batch in worker processes, with the results of a `SerialEnv`.

    Workers import your script, so make it under `if __name__ == "__main__":`. A worker that fails stops them all.

    Args:
        num_workers: the number of envs, which becomes the first batch dimension.
        create_env_fn: a function that makes one env, or a list with one for each. Their specs must stack.
        create_env_kwargs: the function's keyword arguments, or a list with one set for each env.
        device: where steps are handed out; by default the first env's device.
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
        self.num_workers, self._num_processes = num_workers, count
        shares = list(itertools.pairwise(-(-num_workers * index // count) for index in range(count + 1)))
        self._pool = WorkerPool(
            [
                functools.partial(Share, creators[start:stop], start, seed)
                for (start, stop), seed in zip(shares, process_streams.fresh_seeds(count), strict=True)
            ],
            timeout,
        )
        try:
            envs = [env for share in self._pool.call_each("describe") for env in share]
            first = envs[0]
            super().__init__(device=device or first["device"], batch_size=(num_workers, *first["batch_size"]))
            self._array_device, self._mask_keys = None, first["_mask_keys"]
            self._stack_specs([env["specs"] for env in envs])
        except BaseException:
            self._pool.close()
            raise
        size = self._batch_rows // num_workers
        self._rows = [slice(start * size, stop * size) for start, stop in shares]
        self._everyone = list(range(count))
        self._blocks: list[list[Record]] = [[] for _ in KINDS]
        self._made = [0] * len(KINDS)

    def _reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        slot = self._post(RESET_IN, {**given, MASK: mask})
        workers = [index for index, rows in enumerate(self._rows) if arrays.any_true(mask[rows])]
        for index in workers:
            if options:
                self._pool.send(index, "reset", slot, options)
            else:
                self._pool.signal(index, request(RESET_IN, slot))
        return self._gather(RESET_OUT, workers)

    def _step_rows(self, record: Record) -> Record:
        return self._ask_all(request(STEP_IN, self._post(STEP_IN, record)), STEP_OUT)

    @torch.no_grad()
    def _run_blind(self, policy: FlatPolicy, state: Record, steps: int) -> Record:
        """Workers get the actions of a whole stretch at once, and reset their own rows on the way."""
        actions = self._unpack_record(self.full_action_spec.zero())
        step_bytes = 2 * byte_count(layout_of(state | actions))
        capacity = min(_STRETCH_BYTES // step_bytes, _LONGEST_STRETCH)
        if min(steps, capacity) < _SHORTEST_STRETCH or free_bytes() < 4 * _STRETCH_BYTES:
            return super()._run_blind(policy, state, steps)
        columns, ended = Columns(steps, self._recycler), state["done"].copy()
        for start in range(0, steps, capacity):
            count, plan = min(capacity, steps - start), Columns(capacity)
            for time in range(count):
                plan.write(time, policy({}))
            posted = {over_time(key): array for key, array in plan.padded(count).items()}
            slot = self._post(STRETCH_IN, {**state, **posted})
            state = self._ask_all(request(STRETCH_IN, slot, count), STRETCH_OUT)
            columns.write_many(start, start + count, take_over_time(state))
        record = columns.finish(steps)
        if arrays.any_true(record["done"]):
            # Some reset set a flag. Only we can tell if it was of part of the batch, which clears the flags.
            all_ended = np.concatenate([ended[:, None], record["next", "done"][:, :-1]], 1).all(0)
            for flag in FLAGS:
                record[flag] &= all_ended
        return record

    def _ask_all(self, number: int, reply_kind: int) -> Record:
        for index in reversed(
            self._everyone
        ):  # The first is then the last to finish, and we sleep only once.
            self._pool.signal(index, number)
        return self._gather(reply_kind, self._everyone)

    def _post(self, kind: int, record: Record) -> int:
        """Put `record` where the workers can read it, and return its slot."""
        # Copying a tensor that has a gradient would add its graph to the block's, for good.
        record = {key: arrays.to_host(array) for key, array in record.items()}
        for slot, block in enumerate(self._blocks[kind]):
            if copy_into(block, record):
                return slot
        slot = self._add_block(kind, layout_of(record))
        copy_into(self._blocks[kind][slot], record)
        return slot

    def _gather(self, kind: int, workers: list[int]) -> Record:
        """The replies as one record, on a shared block that the next request of this kind refills."""
        replies = [self._pool.receive(index) for index in workers]
        first, blocks = replies[0], self._blocks[kind]
        if type(first) is int and replies.count(first) == len(replies):
            return blocks[first].copy()
        records = [
            reply
            if isinstance(reply, dict)
            else {k: array[self._rows[index]] for k, array in blocks[reply].items()}
            for index, reply in zip(workers, replies, strict=True)
        ]
        layout = common_layout(records, self._batch_rows)
        known = [layout_of(block) for block in blocks]
        block = blocks[known.index(layout) if layout in known else self._add_block(kind, layout)]
        for index, record in zip(workers, records, strict=True):
            for key, array in block.items():
                array[self._rows[index]] = record[key]
        return block.copy()

    def _add_block(self, kind: int, layout: Layout) -> int:
        slot = self._made[kind] % SLOTS
        try:
            with SharedRecord.offered(layout) as shared:
                self._pool.call_each("attach", kind, slot, shared)
            self._blocks[kind][slot : slot + 1] = [shared.arrays]
        except BaseException:
            self.close()  # The workers may no longer agree on what the slot holds.
            raise
        self._made[kind] += 1
        return slot

    def _seed_simulator(self, seed: int, static_seed: bool) -> int:
        for index in self._everyone:
            seed = self._pool.call(index, "set_seed", seed, static_seed)
        return seed

    def _save_state(self) -> dict[str, Any]:
        return {"num_workers": self.num_workers, "processes": self._pool.call_each("save")}

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        if (state.get("num_workers"), len(state.get("processes", ()))) != (
            self.num_workers,
            self._num_processes,
        ):
            raise UsageError(
                f"The state is not that of a ParallelEnv of {self.num_workers} envs in "
                f"{self._num_processes} processes. Load it into an env like the one that was saved."
            )
        for index, saved in enumerate(state["processes"]):
            self._pool.send(index, "load", saved)
        return False not in [self._pool.receive(index) for index in self._everyone]

    def _visit(self, method: str, *arguments: Any) -> list[Any]:
        return [result for share in self._pool.call_each("visit", method, *arguments) for result in share]

    def close(self) -> None:
        self._pool.close()
        self._blocks = [[] for _ in KINDS]


def common_layout(records: Sequence[Record], rows: int) -> Layout:
    """The layout of `rows` rows that holds each of the workers' `records`."""
    layout = {}
    for key in dict.fromkeys(key for record in records for key in record):
        shapes = [list(record[key].shape[1:]) if key in record else None for record in records]
        if shapes[0] is None or shapes.count(shapes[0]) != len(shapes):
            raise EnvOutputError(f"The workers disagree on {key!r}: its shapes are {shapes}.")
        layout[key] = (rows, *shapes[0]), arrays.concatenate([record[key][:0] for record in records]).dtype
    return layout
