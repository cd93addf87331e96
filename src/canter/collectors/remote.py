"""The collector whose envs and policies run in Ray actors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from canter.collectors.actors import ActorPool
from canter.collectors.batches import TrajectoryIds
from canter.collectors.multi import MultiCollector
from canter.collectors.team import Member
from canter.collectors.weights import Weights
from canter.core import arrays
from canter.core.pool.channel import Pickled
from canter.core.record import Record
from canter.envs.adapters.changes import Refusal
from canter.envs.base import EnvBase
from canter.envs.batched import MakeEnv
from canter.envs.parallel import common_layout

POLICY_VERSION = ("collector", "policy_version")
# The steps, whether they begin new episodes, and the infos of those that ended, with any change's `Refusal`.
_Reply = tuple[Record, bool, list[Any]]


class _RayMember(Member):
    _changes_made = 0

    def take_weights(self, weights: Weights, version: int) -> None:
        self._weights, self._version = weights, version

    def roll_out(self, steps: int, at_random: bool, modes: list[bool], changes: Sequence[Any]) -> _Reply:
        """`changes` are all that its envs should have had, so that an actor that replaces another gets them too."""
        env, begins = self._rollouts.flat.env, not self._rollouts.flat.state
        results = env._visit("_redo", changes[self._changes_made :], False)
        self._changes_made = len(changes)
        env._visit("_ended_infos")  # The first call has them kept.
        record = self._roll_out(steps, at_random, modes)
        infos = [info for row in env._visit("_ended_infos") for info in row]
        infos += [result for result in results if isinstance(result, Refusal)]
        return record | {POLICY_VERSION: np.full(record["done"].shape[:2], self._version)}, begins, infos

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
        self._changes: list[Any] = []  # For the actors' envs.
        self._infos: list[Any] = []  # Of the last batch's episodes.
        self._open_pool = functools.partial(ActorPool, address=address, options=remote_configs)
        super().__init__(create_env_fn, policy, frames_per_batch=frames_per_batch, timeout=timeout, **options)

    def _make_team(self, workers: Sequence[int]) -> "_RayTeam":
        return _RayTeam(self._pool, workers, self._worker_form.rows, self._ids, self._changes, self._infos)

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

    def __init__(
        self, pool: ActorPool, workers: Sequence[int], rows: int, ids: TrajectoryIds, changes: Any, infos: Any
    ) -> None:
        self._changes, self._infos = changes, infos
        self._pool, self._workers, self._rows, self._ids = pool, workers, rows, ids

    def start(self, steps: int, at_random: bool, weights: Weights, modes: list[bool]) -> None:
        """The pool has been given the `weights`, once for all teams."""
        for worker in self._workers:
            self._pool.send(worker, "roll_out", steps, at_random, modes, list(self._changes))

    def finish(self, replies: Sequence[_Reply]) -> Record:
        parts, begins, infos = zip(*replies, strict=True)
        self._infos[:] = [info for own in infos for info in own]
        self._ids._restart_rows(self._workers[0], np.repeat(begins, self._rows))
        # Joining also copies: what Ray hands over is read-only.
        return {key: arrays.concatenate([part[key] for part in parts]) for key in common_layout(parts, 0)}
