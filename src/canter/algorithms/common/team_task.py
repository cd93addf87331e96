"""The multi-agent env that a team trains in, with its normalisers and its counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.algorithms.common.episodes import EpisodeLog, RewardScaler
from canter.algorithms.common.features import Features
from canter.algorithms.common.policy import OBSERVATION_CLIP, OBSERVATION_EPS
from canter.algorithms.common.policy_gradient import merged
from canter.algorithms.common.team import Group, Roster, checked_features
from canter.collectors.flat import FlatCollector
from canter.core.errors import EnvOutputError
from canter.core.moments import RunningMoments
from canter.core.record import FlatPolicy, Record, as_key, key_parts
from canter.core.seeding import derive_seed
from canter.envs import EnvBase

_SEEN = "seen"  # Under it, a group keeps what its network read and chose.


class TeamTask:
    """Collects steps of a batch of `PettingZooWrapper`s. An absent agent reaches no statistic.

    A central critic reads a `view` of the whole env: its `state` if `env` gives one, or else the vectors that
    all agents observe. Both are followed by a flag for each agent that is present.
    """

    def __init__(self, env: EnvBase, roster: Roster, settings: Any) -> None:
        self.env, self.roster, self.frames, self._settings = env, roster, 0, settings
        env.set_seed(derive_seed(settings.seed, "env"))
        self._collector = FlatCollector(env)
        self._state_specs = {
            key: spec[0]
            for key, spec in env.observation_spec.leaves().items()
            if key_parts(key)[0] == "state"
        }
        self._state = Features(self._state_specs, None) if self._state_specs else None
        sizes = {group.name: group.interface.features.vector_size for group in roster.groups}
        counts = {group.name: len(group.agents) for group in roster.groups}
        seen = self._state.vector_size if self._state else sum(sizes[name] * counts[name] for name in sizes)
        self.view_size = (seen + sum(counts.values())) * (settings.critic == "central")
        sizes["state"] = self._state.vector_size if self._state else 0
        self.moments = {
            name: RunningMoments((size,))
            for name, size in sizes.items()
            if size and settings.normalize_observations
        }
        self._logs = {name: EpisodeLog(env._batch_rows) for name in counts}
        self._scalers = {
            name: RewardScaler(env._batch_rows * count, settings.gamma)
            for name, count in counts.items()
            if settings.normalize_rewards
        }

    def collect(self, policies: Sequence[FlatPolicy], steps: int) -> Record:
        """Arrays of shape `[envs, steps, ...]`, by one policy for each group."""

        def act(step: Record) -> Record:
            acted: Record = {}
            for group, policy in zip(self.roster.groups, policies, strict=True):
                present = step[group.name, "mask"].ravel()
                seen = self._normalized(group.name, group.features(step, present), present)
                seen |= policy(seen)
                acted |= {(group.name, _SEEN, str(key)): group.by_env(array) for key, array in seen.items()}
                acted |= group.env_actions(seen["action"])
            return acted

        batch = self._collector.collect(act, steps)
        self.frames += self.env._batch_rows * steps
        for name, log in self._logs.items():
            log.add(
                {("next", "reward"): earned(batch, name).mean(2), ("next", "done"): batch["next", "done"]}
            )
        return batch

    def rewards(self, batch: Record, group: Group) -> Record:
        """Each agent's `reward` as it is learned from, and its flags, as `[envs × agents, steps, 1]`."""
        name = group.name
        reward = lanes(earned(batch, name))
        # An agent that goes on in an episode that is over was cut short.
        done = lanes(~batch["next", name, "mask"][..., None] | batch["next", "done"][:, :, None])
        if self._settings.clip_rewards:
            reward = reward.clip(-1, 1)
        if scaler := self._scalers.get(name):
            scaler.observe(reward, done, lanes(batch[name, "mask"]))
            reward = scaler.scale(reward)
        return {"reward": reward, "done": done, "terminated": lanes(batch["next", name, "terminated"])}

    def seen(self, batch: Record) -> tuple[dict[str, Record], np.ndarray]:
        """What each group's network read and chose, `[envs × steps, agents, ...]`, and each step's view."""
        steps = {key: merged(array) for key, array in batch.items() if key_parts(key)[0] != "next"}
        seen: dict[str, Record] = {
            group.name: {key[2]: array for key, array in steps.items() if key[:2] == (group.name, _SEEN)}
            for group in self.roster.groups
        }
        return seen, self._view(steps, seen, {name: steps[name, "mask"] for name in seen}, learn=True)

    def seen_next(self, batch: Record, chosen: np.ndarray) -> tuple[dict[str, Record], np.ndarray]:
        """As `seen`, for what followed the `chosen` steps. Agents that were only cut short count as present."""
        steps = {
            as_key(key[1:]): array[chosen] for key, array in batch.items() if key_parts(key)[0] == "next"
        }
        seen, present = {}, {}
        for group in self.roster.groups:
            name = group.name
            present[name] = steps[name, "mask"] | (
                batch[name, "mask"][chosen] & ~steps[name, "terminated"][..., 0]
            )
            features = self._normalized(name, group.features(steps, present[name].ravel()))
            seen[name] = {key: group.by_env(array) for key, array in features.items()}
        return seen, self._view(steps, seen, present, learn=False)

    def _view(
        self, steps: Record, seen: dict[str, Record], present: dict[str, Any], learn: bool
    ) -> np.ndarray:
        count = len(steps["done"])
        if not self.view_size:
            return np.empty((count, 0), np.float32)
        if self._state:
            state = checked_features(self._state, {key: steps[key] for key in self._state_specs}, "a")
            parts = [self._normalized("state", state, np.ones(count, bool) if learn else None)["observation"]]
        else:
            parts = [
                (own["observation"] * present[name][..., None]).reshape(count, -1)
                for name, own in seen.items()
                if "observation" in own
            ]
        return np.concatenate([*parts, *present.values()], 1, dtype=np.float32)

    def _normalized(self, name: str, features: Record, counted: np.ndarray | None = None) -> Record:
        if moments := self.moments.get(name):
            if counted is not None and counted.any():
                moments.update(features["observation"][counted])
            features["observation"] = moments.normalize(
                features["observation"], OBSERVATION_EPS, OBSERVATION_CLIP
            )
        return features

    def drain_figures(self) -> dict[str, float]:
        groups, drained = self.roster.groups, [log.drain() for log in self._logs.values()]
        if not drained[0]:
            return {}
        returns = {
            self.roster.named("return", group): own["return"]
            for group, own in zip(groups, drained, strict=True)
        }
        mean = np.average(list(returns.values()), weights=[len(group.agents) for group in groups])
        return drained[0] | {"return": float(mean)} | returns

    def normalizers(self) -> dict[str, RunningMoments]:
        named = {f"observation/{name}": moments for name, moments in self.moments.items()}
        return named | {f"reward/{name}": scaler.moments for name, scaler in self._scalers.items()}

    def _sums(self) -> list[Any]:
        return [*self._logs.values(), *self._scalers.values()]

    def state_dict(self) -> dict[str, Any]:
        sums = [part.state_dict() for part in self._sums()]
        return {"frames": self.frames, "collector": self._collector.state_dict(), "sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False when the running episodes were lost, and new ones begin."""
        self.frames = state["frames"]
        restored = self._collector.load_state_dict(state["collector"])
        for part, saved in zip(self._sums(), state["sums"], strict=True):
            part.load_state_dict(saved)
            if not restored:
                part.restart()
        return restored

    def close(self) -> None:
        self.env.close()


def earned(batch: Record, group: str) -> np.ndarray:
    """The rewards of the agents that acted, and 0 for the others: `[envs, steps, agents, 1]`."""
    reward = np.where(batch[group, "mask"][..., None], batch["next", group, "reward"], np.float32(0))
    if not np.isfinite(reward).all():
        raise EnvOutputError(f"The env gave the group {group!r} a reward that is not finite. Mend the env.")
    return reward


def lanes(array: np.ndarray) -> np.ndarray:
    """`[envs, steps, agents, ...]` as `[envs × agents, steps, ...]`."""
    return np.ascontiguousarray(merged(array.swapaxes(1, 2)))
