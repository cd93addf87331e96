"""Collectors, with TorchRL's further keywords and its way of writing to a buffer."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from tensordict import TensorDictBase

from canter import collectors
from canter.collectors import base, multi
from canter.collectors.base import BaseCollector
from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.policy import RandomPolicy
from canter.core.record import Record, next_key
from canter.torchrl.parts.batches import starting_workers
from canter.torchrl.parts.episodes import WholeEpisodes
from canter.torchrl.parts.keywords import Keywords

__all__ = [
    "AsyncCollector",
    "BaseCollector",
    "Collector",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "RandomPolicy",
]


class _Collector(Keywords, base.BaseCollector):
    _no_effect: ClassVar[Any] = (
        "compile_policy cudagraph_policy trust_policy use_buffers return_same_td no_cuda_sync "
        "update_at_each_batch num_threads num_sub_threads auto_register_policy_transforms"
    ).split()
    _fixed: ClassVar[Any] = {
        "reset_when_done": True,
        "track_traj_ids": True,
        "track_policy_version": False,
        "preemptive_threshold": None,
    }

    def __init__(
        self,
        *args: Any,
        extend_buffer: bool = True,
        set_truncated: bool = False,
        trajs_per_batch: int | None = None,
        traj_format: str | None = None,
        **kwargs: Any,
    ) -> None:
        if set_truncated and kwargs.get("split_trajs"):
            raise UsageError("With set_truncated, leave out split_trajs, and call split_trajectories.")
        if trajs_per_batch is not None or traj_format is not None:
            _check_episode_options(trajs_per_batch, traj_format, kwargs)
        self._extends_buffer, self._sets_truncated = extend_buffer, set_truncated
        self._episodes, self._episodes_per_batch = WholeEpisodes(), trajs_per_batch
        self._pads_episodes = traj_format != "cat"
        self._writer: threading.Thread | None = None
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        super().__init__(*args, **kwargs)

    def next(self) -> Any:
        """The following batch, or None after the last."""
        return next(iter(self), None)

    def __iter__(self) -> Iterator[Any]:
        batches, count = super().__iter__(), self._episodes_per_batch
        if count is None or self._replay_buffer is not None:
            yield from batches
            return
        while True:
            while len(self._episodes) >= count:
                yield self._episodes.take(count, self._pads_episodes)
            if (batch := next(batches, None)) is None:
                return
            self._hold(batch)

    def __len__(self) -> int:
        if self._episodes_per_batch and self._replay_buffer is None:
            raise TypeError("A collector of whole episodes has no length.")
        return super().__len__()

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self._episodes.drop_running()
        return super().set_seed(seed, static_seed)

    def _kind(self) -> str:
        if self._episodes_per_batch:
            raise UsageError("A collector with trajs_per_batch holds steps back, and has no state_dict.")
        return super()._kind()

    def _hold(self, batch: TensorDictBase) -> None:
        self._episodes.add(batch)
        if self._rollout_options["reset_at_each_iter"]:
            self._episodes.drop_running()

    def _pack(self, record: Record) -> TensorDictBase:
        if self._sets_truncated:  # The ids have been given, and the episodes go on.
            flags = arrays.copy_record({key: record[key] for key in map(next_key, ("done", "truncated"))})
            for flag in flags.values():
                flag[:, -1] = True
            record = record | flags
        return super()._pack(record)

    def _as_rows(self, batch: TensorDictBase) -> TensorDictBase:
        """In a storage of one dimension, a row is one env's steps or, without `extend_buffer`, one step of all."""
        if self._episodes_per_batch:
            self._hold(batch)
            return self._episodes.take(len(self._episodes)) if self._episodes else batch.reshape(-1)[:0]
        if _has_lanes(self._replay_buffer):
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


def _has_lanes(buffer: Any) -> bool:
    return getattr(getattr(buffer, "storage", None), "ndim", 1) == 2


def _check_episode_options(count: Any, layout: str | None, others: dict[str, Any]) -> None:
    if not isinstance(count, int) or count < 1:
        raise UsageError(f"trajs_per_batch must be a whole number of at least 1: got {count}.")
    if layout not in (None, "padded", "cat"):
        raise UsageError(f'traj_format is "padded" or "cat", not {layout!r}.')
    if (
        others.get("split_trajs")
        or others.get("postproc") is not None
        or _has_lanes(others.get("replay_buffer"))
    ):
        raise UsageError("trajs_per_batch goes with neither split_trajs, postproc nor a storage with ndim=2.")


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
