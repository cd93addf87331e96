"""Tasks whose envs are spread over processes: the ranks of `torchrun`, or Ray actors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from canter.algorithms.common.interface import Interface
from canter.algorithms.common.task import Task
from canter.collectors.actors import ActorPool
from canter.collectors.weights import Weights, load_weights, weights_of
from canter.core import process_streams
from canter.core.ranks import Ranks
from canter.core.record import FlatPolicy, Record, key_parts
from canter.core.seeding import derive_seed
from canter.envs import EnvBase


class RankTask(Task):
    """One rank's envs. Frames, episodes and, after each batch, normalisers are those of all ranks."""

    def __init__(self, env: EnvBase, interface: Interface, settings: Any, ranks: Ranks) -> None:
        super().__init__(env, interface, settings)
        self._ranks = ranks

    def collect(self, policy: FlatPolicy, steps: int) -> Record:
        before = _statistics(self)
        batch = super().collect(policy, steps)
        self.frames += (self._ranks.size - 1) * self.rows * steps
        for name, moments in self.normalizers().items():
            added = np.zeros((self._ranks.size, len(before[name])))
            added[self._ranks.rank] = moments.since(before[name])
            moments.unpack(before[name])
            for part in self._ranks.sum(added):  # In one order on every rank, so that they stay the same.
                moments.absorb(part)
        return batch

    def drain_figures(self) -> dict[str, float]:
        for figures in self._ranks.gather(super().drain_figures()):
            self._episodes.absorb(figures)
        return super().drain_figures()


class RayTask(Task):
    """Joins the first `workers` rollouts that arrive into a batch. An actor begins its next one at once.

    `make_algorithm(seed)` builds an actor's copy of the algorithm, with its share of the envs. `env` is never
    stepped: it gives the normalisers their shapes. Set `actor` to the network that the actors follow.
    """

    actor: torch.nn.Module

    def __init__(
        self, env: EnvBase, interface: Interface, settings: Any, make_algorithm: Callable[[int], Any]
    ) -> None:
        super().__init__(env, interface, settings)
        self.rows = settings.num_envs
        self._lags: list[int] = []
        self._is_collecting = False
        self._pool = ActorPool([functools.partial(_Actor, make_algorithm)] * settings.workers, settings.ray)
        try:
            self._seed_actors()
        except BaseException:
            self.close()
            raise

    def collect(self, policy: FlatPolicy, steps: int) -> Record:
        """The actors have a `policy` of their own."""
        pool, workers, parts = self._pool, range(len(self._pool)), []
        statistics = {f"/{name}": torch.from_numpy(packed) for name, packed in _statistics(self).items()}
        pool.publish(weights_of(self.actor) | statistics)
        for worker in () if self._is_collecting else workers:
            pool.send(worker, "collect")
        self._is_collecting = True
        for _ in workers:
            worker, (part, version, added, figures) = pool.receive_first(workers)
            pool.send(worker, "collect")
            parts.append(part)
            self._lags.append(pool.version - version)
            self._episodes.absorb(figures)
            for name, moments in self.normalizers().items():
                moments.absorb(added[name])
        self.frames += self.rows * steps
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def drain_figures(self) -> dict[str, float]:
        lags, self._lags = self._lags, []
        ours = {"policy_lag": sum(lags) / max(len(lags), 1), "actors_replaced": self._pool.replaced}
        return super().drain_figures() | ours

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self.frames}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        super().load_state_dict({"frames": state["frames"]})
        self._seed_actors()
        return False

    def close(self) -> None:
        self._pool.close()
        super().close()

    def _seed_actors(self) -> None:
        for worker in range(len(self._pool)):
            self._pool.send(worker, "set_seed", derive_seed(self._seed, f"actor {worker} at {self.frames}"))
        for worker in range(len(self._pool)):
            self._pool.receive(worker)
        self._is_collecting = False


class _Actor:
    def __init__(self, make_algorithm: Callable[[int], Any]) -> None:
        self._make_algorithm = make_algorithm
        self._algorithm: Any = None

    def set_seed(self, seed: int) -> None:
        self.close()
        process_streams.seed_process(seed)
        self._algorithm = self._make_algorithm(seed)

    def take_weights(self, weights: Weights, version: int) -> None:
        self._weights, self._version = weights, version

    def collect(self) -> tuple[Record, int, dict[str, np.ndarray], dict[str, float]]:
        """A rollout, the version that acted, what it added to the normalisers, and its episodes' figures."""
        algorithm, task = self._algorithm, self._algorithm.task
        load_weights(algorithm.actor, self._weights)
        for name, moments in task.normalizers().items():
            moments.unpack(self._weights[f"/{name}"].numpy())
        before = _statistics(task)
        batch = {k: v for k, v in algorithm.next_batch().items() if key_parts(k)[-1] != "raw_observation"}
        added = {name: moments.since(before[name]) for name, moments in task.normalizers().items()}
        return batch, self._version, added, task.drain_figures()

    def close(self) -> None:
        if self._algorithm:
            self._algorithm.task.close()


def _statistics(task: Task) -> dict[str, np.ndarray]:
    return {name: moments.packed() for name, moments in task.normalizers().items()}
