"""The env that an algorithm trains on, with its normalisers and its counts."""

from collections.abc import Iterable
from typing import Any

from canter.algorithms.common.episodes import EpisodeLog, RewardScaler
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.policy import OBSERVATION_CLIP, OBSERVATION_EPS
from canter.algorithms.common.prepared import Prepare
from canter.algorithms.common.refill import Refill
from canter.algorithms.common.settings import Settings
from canter.collectors.flat import FlatCollector
from canter.core.moments import RunningMoments
from canter.core.record import Array, FlatPolicy, Key, Record
from canter.core.seeding import derive_seed
from canter.envs import Compose, EnvBase, TransformedEnv, VecNorm


class Task:
    """Collects batches of `Features`, a network's actions and the env's own rewards.

    When observations are normalised, `observation` is as the policy saw it and `raw_observation` is not
    normalised. `env` takes further transforms before the first batch.
    """

    def __init__(self, env: EnvBase, interface: Interface, settings: Settings) -> None:
        self.interface, self.rows, self.frames = interface, env._batch_rows, 0
        self._clip_rewards, self._seed = settings.clip_rewards, settings.seed
        self.env = TransformedEnv(env, Compose(Prepare(interface)), auto_unwrap=False)
        self.observation_moments: RunningMoments | None = None
        if settings.normalize_observations and interface.features.vector_size:
            normalizer = _Normalize()
            self.env.append_transform(normalizer)
            self.observation_moments = normalizer._moments["observation"]
        self.env.set_seed(derive_seed(settings.seed, "env"))
        self._collector = FlatCollector(self.env)
        self._refill: Refill | None = None
        self._episodes = EpisodeLog(self.rows)
        self._scaler = RewardScaler(self.rows, settings.gamma) if settings.normalize_rewards else None

    def collect(self, policy: FlatPolicy, steps: int) -> Record:
        """Arrays of shape `[rows, steps, ...]`. Rewards are clipped if the settings say so, but not scaled."""
        return self._counted(self._collector.collect(policy, steps), steps)

    def collect_in_place(self, policy: FlatPolicy, steps: int, keys: Iterable[Key]) -> Record:
        """`collect`, which overwrites the last batch and may give only `keys`. Those and `steps` never change."""
        if self._refill and self._collector.state:
            return self._counted(self._refill(policy), steps)
        batch = self._collector.collect(policy, steps)
        self._refill = Refill(self._collector, batch, [*keys, ("next", "reward"), ("next", "done")])
        return self._counted(batch, steps)

    def _counted(self, batch: Record, steps: int) -> Record:
        self.frames += self.rows * steps
        self._episodes.add(batch)
        if self._clip_rewards:
            batch["next", "reward"] = batch["next", "reward"].clip(-1, 1)
        if self._scaler:
            self._scaler.observe(batch["next", "reward"], batch["next", "done"])
        return batch

    def scaled(self, reward: Array) -> Array:
        """`reward` as it is learned from, by the present statistics."""
        return self._scaler.scale(reward) if self._scaler else reward

    def normalized(self, raw_observation: Array) -> Array:
        """`raw_observation` as the policy would see it now."""
        moments = self.observation_moments
        return (
            moments.normalize(raw_observation, OBSERVATION_EPS, OBSERVATION_CLIP)
            if moments
            else raw_observation
        )

    def drain_figures(self) -> dict[str, float]:
        return self._episodes.drain()

    def normalizers(self) -> dict[str, RunningMoments]:
        moments = {"observation": self.observation_moments, "reward": self._scaler and self._scaler.moments}
        return {name: value for name, value in moments.items() if value}

    def state_dict(self) -> dict[str, Any]:
        return {
            "frames": self.frames,
            "collector": self._collector.state_dict(),
            "episodes": self._episodes.state_dict(),
            "rewards": self._scaler and self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False when the running episodes were lost, and new ones begin."""
        self.frames = state["frames"]
        if "collector" not in state:  # The envs were in Ray actors, or in another number of ranks.
            self.env.set_seed(derive_seed(self._seed, f"env at {self.frames}"))
            return False
        restored = self._collector.load_state_dict(state["collector"])
        for name, part in (("episodes", self._episodes), ("rewards", self._scaler)):
            if part:
                part.load_state_dict(state[name])
                if not restored:
                    part.restart()
        return restored

    def close(self) -> None:
        self.env.close()


class _Normalize(VecNorm):
    """Normalises `observation`, and keeps it as it was in `raw_observation`."""

    def __init__(self) -> None:
        super().__init__(["observation"], decay=1.0, eps=OBSERVATION_EPS, clip=OBSERVATION_CLIP)

    def _normalize(self, record: Record, new_rows: Any) -> Record:
        record["raw_observation"] = record["observation"]
        return super()._normalize(record, new_rows)
