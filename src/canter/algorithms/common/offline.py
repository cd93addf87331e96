"""What the offline algorithms share: draw steps from a dataset, and make one update on them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from canter.algorithms.common.env_algorithm import bytes_per_step
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.options import flag, setting
from canter.algorithms.common.replay_learner import ReplayLearner, ReplaySettings
from canter.core.errors import UsageError
from canter.core.record import Record

_FEW_FEATURES = 8
_OF_ENVS = ("num_envs", "workers")


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(ReplaySettings):
    updates: int = setting(100_000, "updates to train for; the --*-every settings count them too", at_least=1)
    frames: int | None = setting(None, "offline, another name for --updates", at_least=1)  # type: ignore[assignment]
    hidden: tuple[int, ...] = (256, 256)
    lr: float = 3e-4
    batch_size: int = setting(256, "steps of the dataset in one update", at_least=1)
    normalize_observations: bool = setting(
        True, "standardise vector observations by the dataset's statistics"
    )
    normalize_rewards: bool = setting(True, "divide rewards by their root mean square in the dataset")


class Offline(ReplayLearner):
    """Its task is a `Transitions`. No env is stepped, so the training loop's frames are updates."""

    task: Any

    @classmethod
    def small_task_defaults(cls) -> dict[str, Any]:
        """For a few observed numbers, where the papers' sizes would only waste time."""
        return {"updates": 10_000, "hidden": (64, 64), "lr": 1e-3, "batch_size": 128, "tau": 0.02}

    @classmethod
    def defaults_for(cls, interface: Interface, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults, features = super().defaults_for(interface, given), interface.features
        defaults.pop("frames", None)
        if not interface.mask_key:  # So that an env's mask, which the dataset lacks, is not used either.
            defaults["action_mask"] = False
        if features.image_scales:
            return defaults | {"batch_size": 32}
        return defaults | cls.small_task_defaults() if features.vector_size <= _FEW_FEATURES else defaults

    @classmethod
    def reconciled(cls, settings: Any, given: Mapping[str, Any]) -> Any:
        for name in _OF_ENVS:
            if getattr(settings, name) != getattr(cls.Settings, name):
                raise UsageError(f"An offline run steps no envs: leave out {flag(name)}.")
        if settings.frames is None:
            return settings
        if given.get("updates", settings.frames) != settings.frames:
            raise UsageError("--updates sets the length of an offline run: leave out --frames.")
        return replace(settings, updates=settings.frames, frames=None)

    @classmethod
    def lengthened(cls, settings: Any, **lengths: Any) -> dict[str, Any]:
        named = {"updates" if name == "frames" else name: length for name, length in lengths.items()}
        return super().lengthened(settings, **named)

    @classmethod
    def why_not_fused(cls, settings: Any, interface: Interface) -> str:
        return "the offline losses need autograd"

    @classmethod
    def memory_needed(cls, settings: Any, interface: Interface) -> tuple[int, str]:
        per_row = 4 * bytes_per_step(interface) + 16 * sum(settings.hidden)
        return cls.rows_per_update(settings) * per_row, "--batch-size"

    @property
    def frames(self) -> int:
        return self.updates

    @property
    def total_frames(self) -> int:
        return self.settings.updates

    def next_batch(self) -> Record:
        return self.task.take(self.rng.integers(len(self.task), size=self.settings.batch_size))

    def update(self, batch: Record) -> dict[str, float]:
        self.schedule_rates(self.updates)
        self.learn(batch)
        return self.latest_figures()
