"""From collected `[rows, time, ...]` arrays to the batch that is handed out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict

from canter.core import arrays
from canter.core.record import Key, Record, unflatten_rows, widen_groups, wrap
from canter.envs.base import EnvBase

TRAJECTORY_IDS = ("collector", "traj_ids")
MASK = ("collector", "mask")


@dataclass(frozen=True)
class BatchForm:
    """All that must be known of an env to wrap its steps, so that a process without the env can do it."""

    batch_size: tuple[int, ...]
    names: tuple[str | None, ...]
    groups: tuple[tuple[Key, tuple[int, ...]], ...]  # Nested groups, and the batch dimensions that they add.
    device: torch.device | None

    @classmethod
    def of(cls, env: EnvBase) -> Self:
        groups = tuple((key, tuple(shape)) for key, shape in env._group_shapes)
        return cls(tuple(env.batch_size), tuple(env.observation_spec.names), groups, env.device)

    @property
    def rows(self) -> int:
        return torch.Size(self.batch_size).numel()

    def stacked(self, count: int) -> Self:
        return replace(self, batch_size=(count, *self.batch_size), names=(None, *self.names))

    def flat(self, rows: int) -> Self:
        return replace(self, batch_size=(rows,), names=(None,))

    def pack(self, record: Record, device: torch.device | None) -> TensorDict:
        """A TensorDict on the memory of `record`, unless that is on another device."""
        shape = (*self.batch_size, record["done"].shape[1])
        batch = wrap(unflatten_rows(record, self.batch_size), shape, device or self.device)
        widen_groups(batch, self.groups)
        batch.names = [*self.names, "time"]
        return batch


class TrajectoryIds:
    """Numbers episodes in the order in which they begin. A source is a set of rows that step together."""

    def __init__(self) -> None:
        self._running: dict[int, np.ndarray] = {}
        self._next = 0

    def label(self, record: Record, source: int = 0) -> np.ndarray:
        """The id of each of the source's following steps, as `[rows, time]`."""
        ended = arrays.to_host(record["next", "done"])[..., 0]
        rows, steps = ended.shape
        ids = np.zeros((rows, steps + 1), np.int64)
        ids[:, 0] = self._running[source] if source in self._running else self._take(rows)
        times, ended_rows = ended.T.nonzero()
        ids[ended_rows, times + 1] = self._take(len(times))
        np.maximum.accumulate(ids, 1, out=ids)
        self._running[source] = ids[:, -1].copy()
        return ids[:, :-1].copy()

    def restart(self) -> None:
        """The following steps of all sources begin new episodes."""
        self._running = {}

    def _restart_rows(self, source: int, rows: np.ndarray) -> None:
        """The following steps of the source's rows that the flags `rows` mark begin new episodes."""
        if source in self._running:
            self._running[source][rows] = self._take(int(rows.sum()))

    def state_dict(self) -> dict[str, Any]:
        return {"next": self._next, "running": [[key, ids.tolist()] for key, ids in self._running.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next = state["next"]
        self._running = {source: np.array(ids, np.int64) for source, ids in state["running"]}

    def _take(self, count: int) -> np.ndarray:
        self._next += count
        return np.arange(self._next - count, self._next)


def split_trajectories(record: Record) -> Record:
    """One row for each piece of an episode, padded with zeros. `MASK` marks the true steps."""
    ids = record[TRAJECTORY_IDS].reshape(-1)
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    lengths = np.diff(starts, append=len(ids))
    mask = np.arange(lengths.max()) < lengths[:, None]
    split = {}
    for key, array in record.items():
        split[key] = padded = arrays.zeros((*mask.shape, *array.shape[2:]), array)
        padded[arrays.like(mask, array)] = array.reshape((len(ids), *array.shape[2:]))
    return split | {MASK: mask}
