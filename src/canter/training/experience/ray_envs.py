"""Envs that are stepped in Ray actors."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from canter.collectors import RayCollector
from canter.collectors.batches import TRAJECTORY_IDS
from canter.collectors.remote import POLICY_VERSION
from canter.core.moments import RunningMoments
from canter.core.record import FlatPolicy, Record, flatten
from canter.core.seeding import derive_seed
from canter.core.specs.base import generator_from_torch
from canter.envs import EnvBase
from canter.envs.adapters.changes import Change, Refusal
from canter.training.experience.base import Experience
from canter.training.experience.envs import Envs
from canter.training.networks.acting import Acting, random_actions
from canter.training.networks.policy import Policy, standardized
from canter.training.spaces.prepared import prepared


class RayEnvs(Envs):
    """Joins the first `workers` rollouts that a `RayCollector` hands out into a batch.

    `make_env` makes one actor's share of the envs. Its steps arrive raw, and are counted and normalised here.
    """

    _ray: Any = None
    _rows_go_on = False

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
        explorer = Explorer(copy.deepcopy(self._present_policy()).cpu().eval())
        frames = steps * settings.num_envs // settings.workers
        self._ray = RayCollector(
            [self._make_env] * settings.workers, explorer, frames_per_batch=frames, address=settings.ray
        )
        self._seed_actors()

    def _change_envs(self, change: Any) -> list[Any]:
        self._changes.append(change)  # Each actor makes it before its next rollout.
        if self._spare is not None:
            change(self._spare)
        return []

    def _roll_out(self, options: dict[str, Any], policy: FlatPolicy | None = None) -> Record:
        """A `policy` is that of a warm-up, for which the actors draw their own random actions."""
        hold = self._settings.warmup_hold if policy else 0
        self._ray._errand = Errand(options, hold, tuple(self._changes))
        self._ray.policy.policy.load_state_dict(self._present_policy().state_dict())
        progress, parts = self.progress, [self._receive() for _ in range(self._settings.workers)]
        self._progress = progress
        common = [key for key in parts[0] if all(key in part for part in parts)]  # Some may still be random.
        batch = {key: np.concatenate([part[key] for part in parts]) for key in common}
        if moments := self._moments.get("observation"):
            moments.update(batch["observation"].reshape(-1, *moments.shape))
            batch["raw_observation"] = batch["observation"]
            batch["next", "raw_observation"] = batch["next", "observation"]
        return self._normalized(batch)

    def _receive(self) -> Record:
        part = flatten(next(iter(self._ray)))
        ids, ended = part[TRAJECTORY_IDS], part["next", "done"][:, -1, 0]
        # A new episode, also a new actor's, starts from 0.
        for row, episode in enumerate(ids[:, 0].tolist()):
            for sums, value in zip(self._sums, self._open_sums.pop(episode, [0, 0]), strict=False):
                sums.running[row] = value
        self._counted(part)
        for row in np.flatnonzero(~ended).tolist():
            self._open_sums[ids[row, -1]] = [sums.running[row].copy() for sums in self._sums]
        for infos, refusals in self._ray._reports:
            self._infos.add(infos)
            for refusal in refusals:
                warnings.warn(f"A Ray actor could not do what the callback asked. {refusal}", stacklevel=2)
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
        self._redo_in_spare()
        self._seed_actors()

    def _close(self) -> None:
        if self._spare is not None:
            self._spare.close()
            self._spare = None
        if self._ray:
            self._ray.shutdown()


class Explorer(nn.Module):
    """An actor's copy of the policy. It explores as its last `Errand` said."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.errand, self.changes_made = policy, Errand({}, 0, ()), 0
        self._acting: Acting | None = None  # Made in the actor, and once, since it is captured.
        self._random_steps = self._random_seed = 0

    def _flat_policy(self) -> FlatPolicy:
        if self.errand.hold:
            return self._act_at_random
        acting = self._acting = self._acting or Acting(self.policy.actor, generator_from_torch())
        acting.rng, acting.options = generator_from_torch(), self.errand.options
        if not self.policy.normalizes:
            return acting
        mean, deviation = self.policy.mean.numpy(), self.policy.deviation.numpy()
        return lambda step: acting(
            step | {"observation": standardized(step["observation"], mean, deviation).astype("f")}
        )

    def _act_at_random(self, step: Record) -> Record:
        if self._random_steps % self.errand.hold == 0:
            self._random_seed = int(generator_from_torch().integers(2**62))
        self._random_steps += 1
        return random_actions(np.random.default_rng(self._random_seed), step, self.policy.interface)


class Errand(NamedTuple):
    """What goes with each request for a rollout.

    Attributes:
        options: for the actor's head.
        hold: for how many steps to keep each random action; 0 lets the policy act.
        changes: all that the envs should have had, so that an actor that replaces another gets them too.
    """

    options: dict[str, Any]
    hold: int
    changes: Sequence[Change]

    def __call__(
        self, explorer: Explorer, env: EnvBase, roll_out: Callable[[], Record]
    ) -> tuple[Record, Any]:
        """The steps, and a report: the infos of the episodes that ended, and the changes that were refused."""
        results = env._visit("_redo", self.changes[explorer.changes_made :], False)
        explorer.errand, explorer.changes_made = self, len(self.changes)
        env._visit("_ended_infos")  # The first call has them kept.
        steps = roll_out()
        infos = [info for row in env._visit("_ended_infos") for info in row]
        return steps, (infos, [result.message for result in results if isinstance(result, Refusal)])
