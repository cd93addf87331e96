"""Workers that fill one batch together: what each of them runs, and the parent's handle on them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from canter.collectors.batches import BatchForm
from canter.collectors.flat import EpisodesRestartedWarning
from canter.collectors.rollouts import Rollouts
from canter.collectors.weights import Weights, load_weights, set_modes
from canter.core import arrays, process_streams
from canter.core.pool import WorkerPool, heartbeat
from canter.core.record import Array, Key, Record
from canter.core.shared import Layout, SharedRecord, byte_count, copy_into, free_bytes, layout_of
from canter.envs.parallel import common_layout, on_host
from canter.envs.rollout import new_array

# A large batch is handed out in its shared block, which is filled again only once the user has dropped it.
_LEAST_BYTES_TO_LEND = 2**20
_MOST_BLOCKS = 4


class Team:
    """Some of a pool's workers, each with `rows` rows of the batch.

    Weights are written only while the team is idle, so a batch is collected with one version of them.
    """

    def __init__(self, pool: WorkerPool, workers: Sequence[int], rows: int) -> None:
        self._pool, self._workers, self._rows = pool, workers, rows
        self._weights: Weights = {}
        self._blocks: list[SharedRecord] = []
        self._slot: int | None = None

    def start(self, steps: int, at_random: bool, weights: Weights, modes: list[bool]) -> None:
        with torch.no_grad():
            if not copy_into(self._weights, weights):
                self._weights = {}
                with SharedRecord.offered(layout_of(weights)) as shared:
                    self._pool.call_each("attach_weights", shared, among=self._workers)
                self._weights = shared.arrays
                copy_into(self._weights, weights)
        self._slot = next((slot for slot, block in enumerate(self._blocks) if not block.is_lent), None)
        if self._slot is None and self._blocks:
            self._slot = self._add_block(self._blocks[0].layout)
        for worker in self._workers:
            self._pool.send(worker, "collect", steps, at_random, modes, self._slot)

    def finish(self, replies: Sequence[Record | None]) -> Record:
        """The batch. A worker replies with its part only if that did not fit the block."""
        if self._slot is not None and not any(replies):
            block = self._blocks[self._slot]
            return block.lend() if self._can_spare(block) else arrays.copy_record(block.arrays)
        parts = [
            reply or self._blocks[self._slot or 0].rows(self._rows_of(place))
            for place, reply in enumerate(replies)
        ]
        layout = common_layout(parts, self._rows * len(parts))
        batch = {key: arrays.concatenate([part[key] for part in parts]) for key in layout}
        if not self._blocks or layout != self._blocks[0].layout:
            self._blocks = []
            self._add_block(layout)
        return batch

    def _can_spare(self, block: SharedRecord) -> bool:
        size = byte_count(block.layout)
        if size < _LEAST_BYTES_TO_LEND:
            return False
        if any(other is not block and not other.is_lent for other in self._blocks):
            return True
        return len(self._blocks) < _MOST_BLOCKS and free_bytes() > 2 * size * len(self._pool)

    def _add_block(self, layout: Layout) -> int:
        slot = len(self._blocks)
        with SharedRecord.offered(layout) as shared:
            for place, worker in enumerate(self._workers):
                self._pool.call(worker, "attach_batch", slot, shared, self._rows_of(place))
        self._blocks.append(shared)
        return slot

    def _rows_of(self, place: int) -> slice:
        return slice(place * self._rows, (place + 1) * self._rows)


class Member:
    """What a collector's worker process serves."""

    def __init__(
        self,
        env: Any,
        env_kwargs: Mapping[str, Any] | None,
        policy: Any,
        policy_factory: Callable[[], Any] | None,
        options: Mapping[str, Any],
        seed: int,
    ) -> None:
        process_streams.seed_process(seed)
        self._rollouts = Rollouts(env, env_kwargs, policy_factory() if policy_factory else policy, **options)
        self._weights: Weights = {}
        self._blocks: list[Record] = []

    def form(self) -> BatchForm:
        return self._rollouts.form

    def attach_weights(self, shared: SharedRecord) -> None:
        self._weights = shared.arrays

    def attach_batch(self, slot: int, shared: SharedRecord, rows: slice) -> None:
        self._blocks[slot:] = [shared.rows(rows)]

    def collect(self, steps: int, at_random: bool, modes: list[bool], slot: int | None) -> Record | None:
        block = {} if slot is None else self._blocks[slot]
        in_place: set[Key] = set()

        def allocate(key: Key, shape: Sequence[int], example: Array) -> Array:
            array = block.get(key)
            if isinstance(array, np.ndarray) and array.shape == shape and array.dtype is example.dtype:
                in_place.add(key)
                return array
            in_place.discard(key)
            return new_array(key, shape, example)

        record = self._roll_out(steps, at_random, modes, allocate, heartbeat)
        rest = {key: array for key, array in record.items() if key not in in_place}
        return None if copy_into({k: v for k, v in block.items() if k not in in_place}, rest) else record

    def _roll_out(self, steps: int, at_random: bool, modes: list[bool], *hooks: Any) -> Record:
        load_weights(self._rollouts.policy, self._weights)  # Each time, since acting may change buffers.
        set_modes(self._rollouts.policy, modes)
        return on_host(self._rollouts.collect(steps, at_random, *hooks))

    def restart(self) -> None:
        self._rollouts.flat.restart()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        process_streams.seed_process(seed)
        return self._rollouts.set_seed(seed, static_seed)

    def save(self) -> dict[str, Any]:
        return self._rollouts.state_dict() | {"process": process_streams.save_process()}

    def load(self, state: Mapping[str, Any]) -> bool:
        """Whether the episodes that were running, if any, go on."""
        with warnings.catch_warnings(action="ignore", category=EpisodesRestartedWarning):
            restored = self._rollouts.load_state_dict(state)
        process_streams.load_process(state["process"])
        return restored or not state["step"]

    def close(self) -> None:
        self._rollouts.env.close()
