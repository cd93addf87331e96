"""Envs that are spread over processes: the ranks of `torchrun`, or Ray actors."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.collectors import RayCollector
from canter.collectors.batches import TRAJECTORY_IDS
from canter.collectors.remote import POLICY_VERSION
from canter.core.errors import UsageError
from canter.core.moments import RunningMoments
from canter.core.ranks import Ranks
from canter.core.record import FlatPolicy, Record, flatten
from canter.core.seeding import derive_seed
from canter.envs import EnvBase
from canter.envs.adapters.changes import Refusal
from canter.training.experience.base import Experience
from canter.training.experience.envs import Envs
from canter.training.networks.policy import Policy
from canter.training.spaces.prepared import prepared


class RankEnvs(Envs):
    """One rank's envs. Frames, episodes and, after each batch, normalisers are those of all ranks."""

    def __init__(self, env: EnvBase, interface: Any, settings: Any, ranks: Ranks) -> None:
        super().__init__(env, interface, settings)
        self._ranks = ranks

    def _roll_out(self, options: dict[str, Any], policy: FlatPolicy | None = None) -> Record:
        before = {name: moments.packed() for name, moments in self._moments.items()}
        batch = super()._roll_out(options, policy)
        for name, moments in self._moments.items():
            added = self._ranks.stack(moments.since(before[name]))
            moments.unpack(before[name])
            for part in added:  # In one order on every rank, so that they stay the same.
                moments.absorb(part)
        return batch

    def _drain_figures(self) -> dict[str, float]:
        for figures in self._ranks.gather(self._episodes.drain()):
            self._episodes.absorb(figures)
        self._gather_infos()
        for rank, infos in enumerate(self._ranks.gather(self._infos.state_dict())):
            if rank != self._ranks.rank:
                self._infos.absorb(infos)
        return super()._drain_figures()


class RayEnvs(Envs):
    """Joins the first `workers` rollouts that a `RayCollector` hands out into a batch.

    `make_env` makes one actor's share of the envs. Its steps arrive raw, and are counted and normalised here.
    """

    _ray: Any = None

    def __init__(self, make_env: Callable[[], EnvBase], interface: Any, settings: Any) -> None:
        Experience.__init__(self, interface, settings)
        self._make_env = lambda: prepared(make_env(), interface)
        self._keep_sums(settings.num_envs // settings.workers)
        if settings.normalize_observations and interface.features.vector_size:
            self._moments["observation"] = RunningMoments((interface.features.vector_size,))
        self._open_sums: dict[int, list[Any]] = {}  # Those of each running episode, by its id.
        self._lags: list[int] = []

    def follow(self, actor: Any, steps: int) -> None:
        self._actor, self._steps, settings = actor, steps, self._settings
        policy = copy.deepcopy(self._present_policy()).cpu().eval()
        frames = steps * settings.num_envs // settings.workers
        self._ray = RayCollector(
            [self._make_env] * settings.workers, policy, frames_per_batch=frames, address=settings.ray
        )
        self._changes = self._ray._changes
        self._seed_actors()

    def _change_envs(self, change: Any) -> list[Any]:
        self._changes.append(change)  # Each actor makes it before its next rollout.
        return []

    def _roll_out(self, options: dict[str, Any], policy: FlatPolicy | None = None) -> Record:
        if options:
            raise UsageError(f"Ray actors cannot explore with {', '.join(options)}. Train without --ray.")
        self._ray.policy.load_state_dict(self._present_policy().state_dict())
        progress, parts = self.progress, [self._receive() for _ in range(self._settings.workers)]
        self._progress = progress
        batch = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        if moments := self._moments.get("observation"):
            moments.update(batch["observation"].reshape(-1, *moments.shape))
        return self._normalized(batch)

    def _receive(self) -> Record:
        part = flatten(next(iter(self._ray)))
        ids, ended = part[TRAJECTORY_IDS], part["next", "done"][:, -1, 0]
        for row, episode in enumerate(
            ids[:, 0].tolist()
        ):  # A new episode, also a new actor's, starts from 0.
            for sums, value in zip(self._sums, self._open_sums.pop(episode, [0, 0]), strict=False):
                sums.running[row] = value
        self._counted(part)
        for info in self._ray._infos:
            if isinstance(info, Refusal):
                warnings.warn(
                    f"A Ray actor could not do what the callback asked. {info.message}", stacklevel=2
                )
            else:
                self._infos.add([info])
        for row in np.flatnonzero(~ended).tolist():
            self._open_sums[ids[row, -1]] = [sums.running[row].copy() for sums in self._sums]
        self._lags.append(self._ray._pool.version - int(part[POLICY_VERSION][0, 0]))
        return part

    def _present_policy(self) -> Policy:
        return Policy.trained(self.interface, self._actor, self._moments.get("observation"))

    def _seed_actors(self) -> None:
        self._ray.set_seed(derive_seed(self._settings.seed, f"actors at {self.frames}"))

    def _drain_figures(self) -> dict[str, float]:
        lags, self._lags = self._lags, []
        own = {"policy_lag": sum(lags) / max(len(lags), 1), "actors_replaced": self._ray._pool.replaced}
        return self._episodes.drain() | self._infos.drain() | own

    def _state(self) -> dict[str, Any]:
        return Experience._state(self)

    def _restore(self, state: dict[str, Any]) -> None:
        Experience._restore(self, state)
        self._seed_actors()

    def _close(self) -> None:
        if self._ray:
            self._ray.shutdown()
