"""Collectors whose envs and policies run in worker processes."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase

from canter.collectors.base import BaseCollector
from canter.collectors.flat import warn_of_restart
from canter.collectors.team import Member, Team
from canter.collectors.weights import modes_of, require_initialised, weights_of
from canter.core import process_streams, snapshot
from canter.core.errors import UsageError
from canter.core.policy import RandomPolicy
from canter.core.pool import DEFAULT_TIMEOUT, WorkerPool
from canter.core.record import Record
from canter.envs.base import EnvBase
from canter.envs.batched import MakeEnv


class MultiCollector(BaseCollector):
    """Teams of workers that each fill a batch: one team of all, or when asynchronous one for each."""

    num_workers: int
    """One for each env maker."""
    _is_sync: bool
    _member: ClassVar[type[Member]] = Member
    _open_pool: Callable[..., Any] = WorkerPool

    def __init__(
        self,
        create_env_fn: Sequence[MakeEnv | EnvBase],
        policy: Callable[..., Any] | None = None,
        *,
        frames_per_batch: int,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        cat_results: str | int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        super().__init__(policy, frames_per_batch=frames_per_batch, **options)
        if cat_results not in (None, "stack", 0, -1):
            raise UsageError(f'cat_results is "stack", 0 or -1, not {cat_results!r}.')
        self._cat_results = cat_results if self._is_sync and self._replay_buffer is None else None
        require_initialised(self.policy)
        self._pool = self._open_pool(self._members(create_env_fn, create_env_kwargs), timeout=timeout)
        self.num_workers = count = len(self._pool)
        try:
            self._worker_form, *others = self._pool.call_each("form")
            for worker, form in enumerate(others, 1):
                if form != self._worker_form:
                    raise UsageError(
                        f"The workers' envs must match in batch size and device, but worker 0 has "
                        f"{self._worker_form} and worker {worker} has {form}."
                    )
            self._fit_batch(self._worker_form.stacked(count) if self._is_sync else self._worker_form)
        except BaseException:
            self._pool.close()
            raise
        groups = [range(count)] if self._is_sync else [[worker] for worker in range(count)]
        self._teams = [self._make_team(workers) for workers in groups]
        # The teams that were started, oldest first, each with its batch once that has arrived.
        self._started: dict[int, Record | None] = {}
        self._was_interrupted = False

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """As `Collector.update_policy_weights_`. Batches that are under way keep the weights they began with."""
        if not isinstance(self.policy, torch.nn.Module | RandomPolicy | None):
            warnings.warn(
                "The policy is no nn.Module, so workers keep the copy they began with.", stacklevel=2
            )
        super().update_policy_weights_(policy_or_weights)

    def _make_team(self, workers: Sequence[int]) -> Any:
        return Team(self._pool, workers, self._worker_form.rows)

    def _members(self, envs: Any, kwargs: Any) -> list[Callable[[], Member]]:
        if (
            not isinstance(envs, Sequence)
            or not envs
            or not all(callable(e) or isinstance(e, EnvBase) for e in envs)
        ):
            raise TypeError("Pass a list of functions that make an env, one for each worker: [make_env] * 4.")
        kwargs = kwargs if isinstance(kwargs, Sequence) else [kwargs] * len(envs)
        if len(kwargs) != len(envs):
            raise UsageError(f"For {len(envs)} workers there are {len(kwargs)} sets of create_env_kwargs.")
        policy = None if self._policy_factory else self.policy
        if self._rollout_options["policy_device"] and any(not w.is_cpu for w in weights_of(policy).values()):
            policy = copy.deepcopy(policy).cpu()  # type: ignore[union-attr] # Unpickling would open a GPU's context.
        return [
            functools.partial(
                self._member, env, arguments, policy, self._policy_factory, self._rollout_options, seed
            )
            for env, arguments, seed in zip(envs, kwargs, process_streams.fresh_seeds(len(envs)), strict=True)
        ]

    def _collect(self) -> tuple[Record, int]:
        with self._in_step():
            self._start_idle(self.frames)
            source = next((team for team, batch in self._started.items() if batch), None)
            source = self._wait() if source is None else source
            record = self._started.pop(source)
            if not self._is_sync:
                self._start_idle(self.frames + self.frames_per_batch)
        assert record is not None
        return record, source

    def _start_idle(self, frames: int) -> None:
        """Start each idle team whose batch will be wanted, once `frames` have been handed out."""
        for source, team in enumerate(self._teams):
            begun = frames + len(self._started) * self.frames_per_batch
            if source not in self._started and not 0 <= self.total_frames <= begun:
                at_random = begun < self._init_random_frames
                team.start(self._steps, at_random, self._published_weights(), modes_of(self.policy))
                self._started[source] = None

    def _wait(self) -> int:
        """Receive one more batch, and return its source."""
        if self._is_sync:
            source, replies = 0, [self._pool.receive(worker) for worker in range(self.num_workers)]
        else:
            source, *replies = self._pool.receive_first(
                [t for t, batch in self._started.items() if not batch]
            )
        self._started[source] = self._teams[source].finish(replies)
        return source

    def _pack(self, record: Record) -> TensorDictBase:
        form, count = self._worker_form, self.num_workers
        if self._cat_results in (None, "stack"):
            return super()._pack(record)
        if self._cat_results == 0 and form.batch_size:
            form = replace(form, batch_size=(count * form.batch_size[0], *form.batch_size[1:]))
            return form.pack(record, self._storing_device)
        joined = {}
        for key, array in record.items():
            by_row = array.reshape((count, form.rows, *array.shape[1:])).swapaxes(0, 1)
            joined[key] = by_row.reshape((form.rows, count * self._steps, *array.shape[2:]))
        return form.pack(joined, self._storing_device)

    def _set_seed(self, seed: int, static_seed: bool) -> int:
        self._started.clear()
        with self._in_step():
            for worker in range(self.num_workers):
                seed = self._pool.call(worker, "set_seed", seed, static_seed)
        return seed

    def _save_sources(self) -> Any:
        with self._in_step():
            while not all(self._started.values()):
                self._wait()
            waiting = [[team, snapshot.freeze_record(batch or {})] for team, batch in self._started.items()]
            return {"workers": self._pool.call_each("save"), "batches": waiting}

    def _load_sources(self, state: Any) -> None:
        self._started.clear()
        with self._in_step():
            for worker, saved in enumerate(state["workers"]):
                self._pool.send(worker, "load", saved)
            restored = all([self._pool.receive(worker) for worker in range(self.num_workers)])  # noqa: C419
        if restored:
            self._started = {team: snapshot.thaw_record(batch) for team, batch in state["batches"]}
        else:
            self._abandon()
            warn_of_restart()

    def _kind(self) -> str:
        return f"a {type(self).__name__} of {self.num_workers} workers with envs {list(self._worker_form.batch_size)}"

    def _close(self, timeout: float | None) -> None:
        self._pool.close(timeout)
        self._teams, self._started = [], {}

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """After an interrupt, steps may have been lost. The workers then begin new episodes."""
        try:
            if self._was_interrupted:
                self._pool.call_each("restart")
                self._was_interrupted = False
            yield
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self._was_interrupted = True
        self._started.clear()
        self._ids.restart()


class MultiSyncCollector(MultiCollector):
    """One worker for each env maker. They collect a share of a batch each, when it is asked for.

    Args:
        cat_results: "stack" gives `[workers, *env.batch_size, time]`; 0 or -1 join along that dimension.
        timeout: raise if a worker takes more than this many seconds over one step; None waits for ever.

    The other arguments are those of `Collector`.
    """

    _is_sync = True


class MultiAsyncCollector(MultiCollector):
    """One worker for each env maker. Each collects a whole batch while you work on the others'.

    A batch, `[*env.batch_size, time]`, has the weights of the moment when its worker's last one was asked for.
    The arguments are those of `MultiSyncCollector`; there is nothing for `cat_results` to join.
    """

    _is_sync = False


class AsyncCollector(MultiAsyncCollector):
    """One worker, which collects the following batch while you work on the last one.

    The arguments are those of `Collector`, and `timeout` is that of `MultiSyncCollector`.
    """

    def __init__(
        self, create_env_fn: MakeEnv | EnvBase, policy: Callable[..., Any] | None = None, **options: Any
    ) -> None:
        if isinstance(create_env_fn, list | tuple):
            raise TypeError(
                "AsyncCollector takes one function that makes an env. For several, use MultiAsyncCollector."
            )
        super().__init__([create_env_fn], policy, **options)
