"""The multi-agent envs that a team trains in, with their normalisers and their counts."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.errors import EnvOutputError
from canter.core.moments import RunningMoments
from canter.core.record import Record, as_key, key_parts, next_key
from canter.envs import EnvBase
from canter.objectives.keys import MASK_KEY
from canter.training.experience.envs import Stepping
from canter.training.experience.episodes import EpisodeLog, RewardScaler
from canter.training.networks.acting import Acting
from canter.training.networks.policy import Policy, TeamPolicy
from canter.training.spaces.features import Features
from canter.training.spaces.roster import Group, Roster, checked_features

_SEEN = "seen"  # Under it, a group keeps what its network read and chose.


class Team(Stepping):
    """Envs of several agents. Like agents form a group, which has one network. A frame is a step of a whole env.

    Attributes:
        interface: its `groups` each have a `name`, `agents`, and the `interface` of one agent.
        view_size: with `--critic central`, the numbers in a "view" of the whole env: its state if it gives one, or
            else the vectors that all agents observe, and then a flag for each agent that is present.
    """

    def __init__(self, env: EnvBase, interface: Roster, settings: Any) -> None:
        super().__init__(interface, settings)
        self._open(env)
        specs = env.observation_spec.leaves().items()
        self._state_specs = {key: spec[0] for key, spec in specs if key_parts(key)[0] == "state"}
        self._env_state = Features(self._state_specs) if self._state_specs else None
        sizes = {group.name: group.interface.features.vector_size for group in interface.groups}
        counts = {group.name: len(group.agents) for group in interface.groups}
        sizes["state"] = self._env_state.vector_size if self._env_state else 0
        seen = sizes["state"] or sum(sizes[name] * count for name, count in counts.items())
        self.view_size = (seen + sum(counts.values())) * (settings.critic == "central")
        for name, size in sizes.items() if settings.normalize_observations else ():
            self._moments |= {f"observation/{name}": RunningMoments((size,))} if size else {}
        self._logs = {name: EpisodeLog(env._batch_rows) for name in counts}
        self._scalers = {
            name: RewardScaler(env._batch_rows * count, settings.gamma)
            for name, count in counts.items()
            if settings.normalize_rewards
        }
        self._moments |= {f"reward/{name}": scaler.moments for name, scaler in self._scalers.items()}
        self._sums = [*self._logs.values(), *self._scalers.values()]

    def follow(self, actors: Sequence[Any], steps: int) -> None:
        """As `Envs.follow`, with one actor for each group."""
        self._actors, self._steps = actors, steps
        self._acting = [Acting(actor, self.rng) for actor in actors]

    def collect(self) -> list[Record]:
        """For each group a batch like that of `Envs.collect`, of shape `[envs, agents, steps, ...]`.

        Rewards and flags are each agent's own. ("collector", "mask") marks the steps in which the agent acted.
        """
        with contextlib.ExitStack() as stack:
            for acting in self._acting:
                stack.enter_context(acting.begin({}))
            batch = self._collector.collect(self._act, self._steps)
        self._count(batch["done"].size)
        steps = {key: _merged(array) for key, array in batch.items()}
        following = {as_key(key[1:]): array for key, array in steps.items() if key_parts(key)[0] == "next"}
        seen, seen_next, present, present_next = {}, {}, {}, {}
        for group in self.interface.groups:
            name = group.name
            seen[name] = {key[2]: array for key, array in steps.items() if key[:2] == (name, _SEEN)}
            present[name] = steps[name, "mask"]
            # An agent that was only cut short still has a next value.
            present_next[name] = following[name, "mask"] | (
                present[name] & ~following[name, "terminated"][..., 0]
            )
            features = self._features(name, group.features(following, present_next[name].ravel()))
            seen_next[name] = {next_key(key): group.by_env(array) for key, array in features.items()}
        views: Record = {}
        if self.view_size:
            views["view"] = self._view(steps, seen, "observation", present, learn=True)
            views["next", "view"] = self._view(following, seen_next, ("next", "observation"), present_next)
        return [
            self._of_group(group, batch, seen[group.name] | seen_next[group.name], views)
            for group in self.interface.groups
        ]

    def _act(self, step: Record) -> Record:
        acted: Record = {}
        for group, policy in zip(self.interface.groups, self._acting, strict=True):
            present = step[group.name, "mask"].ravel()
            seen = self._features(group.name, group.features(step, present), present)
            seen |= policy(seen)
            acted |= {(group.name, _SEEN, str(key)): group.by_env(array) for key, array in seen.items()}
            acted |= group.env_actions(seen["action"])
        return acted

    def _of_group(self, group: Group, batch: Record, seen: Record, views: Record) -> Record:
        name, (envs, steps, agents) = group.name, batch[group.name, "mask"].shape
        reward, over = earned(batch, name), batch["next", "done"]
        self._logs[name].add(reward.mean(2), over)
        own = {key: array.reshape(envs, steps, *array.shape[1:]) for key, array in seen.items()} | {
            MASK_KEY: batch[name, "mask"],
            ("next", "reward"): reward.clip(-1, 1) if self._settings.clip_rewards else reward,
            # An agent that goes on in an episode that is over was cut short.
            ("next", "done"): ~batch["next", name, "mask"][..., None] | over[:, :, None],
            ("next", "terminated"): batch["next", name, "terminated"],
        }
        own = {key: np.ascontiguousarray(array.swapaxes(1, 2)) for key, array in own.items()}
        if scaler := self._scalers.get(name):
            scaler.observe(_merged(own["next", "reward"]), _merged(own["next", "done"]), own[MASK_KEY])
            own["next", "reward"] = scaler.scale(own["next", "reward"])
        for key, view in views.items():
            own[key] = np.broadcast_to(
                view.reshape(envs, 1, steps, -1), (envs, agents, steps, self.view_size)
            )
        return own

    def _view(
        self, steps: Record, seen: Record, key: Any, present: Record, learn: bool = False
    ) -> np.ndarray:
        count = len(steps["done"])
        if self._env_state:
            state = checked_features(self._env_state, {key: steps[key] for key in self._state_specs}, "a")
            parts = [self._features("state", state, np.full(count, learn))["observation"]]
        else:
            parts = [
                (own[key] * present[name][..., None]).reshape(count, -1)
                for name, own in seen.items()
                if key in own
            ]
        return np.concatenate([*parts, *present.values()], 1, dtype=np.float32)

    def _features(self, name: str, features: Record, counted: np.ndarray | None = None) -> Record:
        """`features` normalised, once their `counted` rows have reached the statistics. No absent agent's do."""
        if (moments := self._moments.get(f"observation/{name}")) and counted is not None and counted.any():
            moments.update(features["observation"][counted])
        return self._normalized(features, f"observation/{name}")

    def _policy(self, algorithm: Any) -> TeamPolicy:
        policies = [
            Policy.trained(group.interface, actor, self._moments.get(f"observation/{group.name}"))
            for group, actor in zip(self.interface.groups, self._actors, strict=True)
        ]
        return TeamPolicy(self.interface, policies)

    def _drain_figures(self) -> dict[str, float]:
        groups, drained = self.interface.groups, [log.drain() for log in self._logs.values()]
        if not drained[0]:
            return {}
        returns = {
            self.interface.named("return", group): own["return"]
            for group, own in zip(groups, drained, strict=True)
        }
        mean = np.average(list(returns.values()), weights=[len(group.agents) for group in groups])
        return drained[0] | {"return": float(mean)} | returns


def earned(batch: Record, group: str) -> np.ndarray:
    """The rewards of the agents that acted, and 0 for the others: `[envs, steps, agents, 1]`."""
    reward = np.where(batch[group, "mask"][..., None], batch["next", group, "reward"], np.float32(0))
    if not np.isfinite(reward).all():
        raise EnvOutputError(f"The env gave the group {group!r} a reward that is not finite. Mend the env.")
    return reward


def _merged(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
