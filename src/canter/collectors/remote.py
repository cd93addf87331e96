"""The collector whose envs and policies run in Ray actors."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from canter.collectors.actors import ActorPool
from canter.collectors.multi import MultiCollector
from canter.collectors.team import Member
from canter.collectors.weights import Weights
from canter.core import arrays
from canter.core.pool.channel import Pickled
from canter.core.record import Record
from canter.envs.base import EnvBase
from canter.envs.batched import MakeEnv
from canter.envs.parallel import common_layout

POLICY_VERSION = ("collector", "policy_version")


class _RayMember(Member):
    def take_weights(self, weights: Weights, version: int) -> None:
        self._weights, self._version = weights, version

    def roll_out(
        self, steps: int, at_random: bool, modes: list[bool], errand: Any
    ) -> tuple[Record, bool, Any]:
        """The steps, whether they begin new episodes, and the errand's report."""
        rollouts, roll_out = self._rollouts, functools.partial(self._roll_out, steps, at_random, modes)
        begins = not rollouts.flat.state
        record, report = errand(rollouts.policy, rollouts.env, roll_out) if errand else (roll_out(), None)
        return record | {POLICY_VERSION: np.full(record["done"].shape[:2], self._version)}, begins, report

    def save(self) -> Any:
        return Pickled.of(super().save())  # torch's own pickling, which Ray uses, fails on some dtypes.

    def load(self, state: Any) -> bool:
        return super().load(state.load())


class RayCollector(MultiCollector):
    """One Ray actor for each env maker, with at most one batch under way in each. A lost actor is replaced.

    `("collector", "policy_version")` counts the changes of the weights that acted.

    Args:
        sync: collect as a `MultiSyncCollector` does, and not as a `MultiAsyncCollector`.
        address: a running cluster's, "auto" to find one, or "local" to start one. By default this process's
            present connection, and without one "local".
        remote_configs: Ray's options for each actor, such as `num_cpus` and `num_gpus`.
        timeout: replace an actor that takes more than this many seconds over a batch, or to start.

    The other arguments are those of `MultiSyncCollector`.
    """

    _member = _RayMember
    # A run's: it gets an actor's policy, its env and the function that rolls out, and returns the steps and a report.
    _errand: Any = None
    _reports: Sequence[Any] = ()  # Those of the last batch.

    def __init__(
        self,
        create_env_fn: Sequence[MakeEnv | EnvBase],
        policy: Callable[..., Any] | None = None,
        *,
        frames_per_batch: int,
        sync: bool = False,
        address: str | None = None,
        remote_configs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        self._is_sync = sync
        self._open_pool = functools.partial(ActorPool, address=address, options=remote_configs)
        super().__init__(create_env_fn, policy, frames_per_batch=frames_per_batch, timeout=timeout, **options)

    def _make_team(self, workers: Sequence[int]) -> "_RayTeam":
        return _RayTeam(weakref.proxy(self), workers)

    def _collect(self) -> tuple[Record, int]:
        self._pool.publish(self._published_weights())
        return super()._collect()

    def _save_sources(self) -> Any:
        self._pool.publish(self._published_weights())
        state = super()._save_sources()
        workers = [saved.load() for saved in state["workers"]]
        return state | {"workers": workers, "policy_version": self._pool.version}

    def _load_sources(self, state: Any) -> None:
        self._pool.publish(self._published_weights(), state["policy_version"])
        super()._load_sources(state | {"workers": [Pickled.of(saved) for saved in state["workers"]]})

    def _kind(self) -> str:
        return f"{super()._kind()} and sync={self._is_sync}"


class _RayTeam:
    """A `Team` whose batch comes back through the object store."""

    def __init__(self, collector: RayCollector, workers: Sequence[int]) -> None:
        self._collector, self._workers = collector, workers

    def start(self, steps: int, at_random: bool, weights: Weights, modes: list[bool]) -> None:
        """The pool has been given the `weights`, once for all teams."""
        for worker in self._workers:
            self._collector._pool.send(worker, "roll_out", steps, at_random, modes, self._collector._errand)

    def finish(self, replies: Sequence[tuple[Record, bool, Any]]) -> Record:
        collector = self._collector
        parts, begins, collector._reports = zip(*replies, strict=True)
        collector._ids._restart_rows(self._workers[0], np.repeat(begins, collector._worker_form.rows))
        # Joining also copies: what Ray hands over is read-only.
        return {key: arrays.concatenate([part[key] for part in parts]) for key in common_layout(parts, 0)}
