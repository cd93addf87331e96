"""Collectors, with TorchRL's further keywords and its way of writing to a buffer."""

import threading
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase

from canter import collectors
from canter.collectors import base, multi
from canter.collectors.base import BaseCollector
from canter.core.errors import UsageError
from canter.core.policy import RandomPolicy
from canter.core.record import Key, as_key, key_parts, next_key, sibling_key
from canter.torchrl.parts.batches import starting_workers
from canter.torchrl.parts.keywords import Keywords, remaining

__all__ = [
    "AsyncCollector",
    "BaseCollector",
    "Collector",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "RandomPolicy",
    "split_trajectories",
]


class _Collector(Keywords, base.BaseCollector):
    _no_effect: ClassVar[Any] = (
        "compile_policy cudagraph_policy trust_policy use_buffers return_same_td no_cuda_sync "
        "update_at_each_batch num_threads num_sub_threads auto_register_policy_transforms"
    ).split()
    _fixed: ClassVar[Any] = {
        "reset_when_done": True,
        "set_truncated": False,
        "track_traj_ids": True,
        "track_policy_version": False,
        "preemptive_threshold": None,
        "trajs_per_batch": None,
    }

    def __init__(self, *args: Any, extend_buffer: bool = True, **kwargs: Any) -> None:
        self._extends_buffer = extend_buffer
        self._writer: threading.Thread | None = None
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        super().__init__(*args, **kwargs)

    def next(self) -> Any:
        """The following batch, or None after the last."""
        return next(iter(self), None)

    def _as_rows(self, batch: TensorDictBase) -> TensorDictBase:
        """In a storage of one dimension, a row is one env's steps or, without `extend_buffer`, one step of all."""
        if getattr(getattr(self._replay_buffer, "storage", None), "ndim", 1) == 2:
            return super()._as_rows(batch)
        workers = int(batch.ndim > 1 and getattr(self, "_is_sync", False))  # Each of them writes by itself.
        if not self._extends_buffer:
            batch = batch.permute(*range(workers), batch.ndim - 1, *range(workers, batch.ndim - 1))
        return batch.flatten(0, 1) if workers else batch

    def start(self) -> None:
        """Fill the replay buffer in the background, until `total_frames` or `shutdown`."""
        if self._replay_buffer is None:
            raise UsageError("To collect in the background, give the collector a replay_buffer.")
        if self._writer is None:
            self._writer = threading.Thread(target=self._write_on, name="canter-collector", daemon=True)
            self._writer.start()

    def _write_on(self) -> None:
        try:
            for _ in self:
                if self._stopping.is_set():
                    break
        except Exception as error:
            if not self._stopping.is_set():
                self._failure = error
                raise  # It is printed now, and raised again by `shutdown`.

    def shutdown(self, timeout: float | None = None) -> None:
        self._stopping.set()
        if self._writer is not None:
            self._writer.join(timeout)
        super().shutdown(timeout)
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure

    async_shutdown = shutdown


class Collector(_Collector, collectors.Collector):
    """With `backend="process"` or `num_collectors`, it gives a collector with that many workers."""

    _fixed: ClassVar[Any] = {**_Collector._fixed, "backend": "direct", "num_collectors": None, "sync": None}

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if (kwargs.get("backend") or (kwargs.get("num_collectors") and "process")) != "process":
            return super().__new__(cls)
        kwargs.pop("backend", None)
        kind = MultiSyncCollector if kwargs.pop("sync", None) else MultiAsyncCollector
        return kind(*args, num_workers=kwargs.pop("num_collectors", None), **kwargs)

    def start(self) -> None:
        self._rollouts.share_with_other_threads()
        super().start()


class _InWorkers(_Collector, multi.MultiCollector):
    def __init__(self, create_env_fn: Any, *args: Any, num_workers: int | None = None, **kwargs: Any) -> None:
        if num_workers is not None and not isinstance(create_env_fn, Sequence):
            create_env_fn = [create_env_fn] * num_workers
        elif num_workers not in (None, len(create_env_fn) if isinstance(create_env_fn, Sequence) else 1):
            raise UsageError(f"num_workers is {num_workers}, but there are {len(create_env_fn)} env makers.")
        with starting_workers():
            super().__init__(create_env_fn, *args, **kwargs)


class MultiSyncCollector(_InWorkers, collectors.MultiSyncCollector):
    pass


class MultiAsyncCollector(_InWorkers, collectors.MultiAsyncCollector):
    pass


class AsyncCollector(_InWorkers, collectors.AsyncCollector):
    pass


def split_trajectories(
    rollout_tensordict: TensorDictBase,
    *,
    prefix: Key | None = None,
    trajectory_key: Key | None = None,
    done_key: Key | None = None,
    as_nested: bool = False,
) -> TensorDictBase:
    """One row for each piece of an episode, padded with zeros. "mask", beside the ids, marks the true steps."""
    remaining("split_trajectories", {"as_nested": as_nested}, (), {"as_nested": False})
    if prefix is None and "collector" in rollout_tensordict.keys():  # noqa: SIM118
        prefix = "collector"
    id_key = as_key(trajectory_key or (*key_parts(prefix or ()), "traj_ids"))
    steps = rollout_tensordict.reshape(-1).copy()
    if (ids := steps.get(id_key, None)) is None:
        done_key = as_key(done_key or "done")
        done = rollout_tensordict[done_key if done_key[0] == "next" else next_key(done_key)]
        ends = done.reshape(-1, rollout_tensordict.shape[-1]).clone()
        ends[:, -1] = True
        ids = ends.flatten().cumsum(0) - ends.flatten().long()
        steps.set(id_key, ids)
    lengths = ids.flatten().unique_consecutive(return_counts=True)[1]
    mask = torch.arange(int(lengths.max()), device=ids.device) < lengths[:, None]
    split = steps[0].apply(torch.zeros_like).expand(mask.shape).clone()
    split[mask] = steps
    return split.set(sibling_key(id_key, "mask"), mask)
