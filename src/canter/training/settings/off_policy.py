"""The settings of algorithms that learn from replayed steps: their own, or those of a dataset."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from canter.core.errors import UsageError
from canter.core.memory import memory_limit
from canter.core.options import setting
from canter.training.settings.base import EnvSettings

ROUNDING = 1e-6  # So that 100 frames at 0.29 make 29 updates.
_MOST_STEPS_BY_DEFAULT = 64
_SHARE_OF_MEMORY = 1 / 3  # What a buffer may take unless its size is given.
_FEW_FEATURES = 8


@dataclass(frozen=True, kw_only=True)
class _ReplaySettings(EnvSettings):
    activation: Literal["tanh", "relu"] = "relu"
    lr: float = 1e-3
    batch_size: int = setting(128, "replayed steps in one update", at_least=1)
    n_step: int = setting(1, "rewards that are summed before the target bootstraps", at_least=1, at_most=1000)
    loss_function: Literal["l2", "smooth_l1"] = setting(
        "l2", "distance of a value from its target: squared, or Huber's"
    )
    tau: float = setting(
        0.005, "share of the way that the target networks move; 1 copies", above=0, at_most=1
    )
    target_every: int = setting(1, "updates between two moves of the target networks", at_least=1)

    def _memory_needed(self, interface: Any) -> tuple[int, str]:
        networks = 2 + getattr(self, "num_critics", 0) // 2
        row = 4 * interface.features.nbytes + 8 * networks * sum(self.hidden)
        return self.batch_size * row, "--batch-size"


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(_ReplaySettings):
    """For an algorithm that learns from a `Replay`."""

    frames: int | None = 100_000
    handover_frames: int = 15_000
    normalize_rewards_by: Literal["deviation", "peak"] = setting(
        "deviation", "divide rewards by the deviation, or by the peak, of the discounted return so far"
    )
    warmup_frames: int = setting(
        1000, "frames of random actions before the first update; at most a fifth of any --minutes", at_least=0
    )
    warmup_hold: int = setting(
        1, "steps for which each of those random actions is kept, to get further from the start", at_least=1
    )
    updates_per_frame: float = setting(
        1.0, "updates for each frame after the warm-up; may be a fraction", above=0, at_most=1000
    )
    rollout_steps: int | None = setting(
        None, "steps of each env between updates; by default the fewest that earn one", at_least=1
    )
    buffer_size: int = setting(1_000_000, "most steps to keep; a shorter run claims less memory", at_least=1)
    her: bool = setting(False, "in a goal env, also replay steps as if what they led to had been the goal")
    prioritized: bool = setting(False, "replay steps by the size of their last error")
    priority_alpha: float = setting(
        0.6, "with --prioritized, the exponent of the errors", at_least=0, at_most=1
    )
    priority_beta: float = setting(
        0.4, "with --prioritized, the first exponent of the importance weights", at_least=0, at_most=1
    )
    priority_beta_schedule: Literal["constant", "linear"] = setting(
        "linear", "linear rises to 1 over the run"
    )

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        from canter.training.buffer import bytes_per_row

        defaults = super().defaults_for(interface)
        if (fitting := int(memory_limit() * _SHARE_OF_MEMORY) // bytes_per_row(interface)) < cls.buffer_size:
            defaults["buffer_size"] = fitting
        if interface.has_images:
            defaults |= {"batch_size": 32, "lr": 3e-4, "updates_per_frame": 0.25}
        return defaults | {"lr": 1e-4, "warmup_frames": 20_000} if interface.atari else defaults

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        if given.get("batch_size", 0) > self.buffer_size:
            raise UsageError(
                f"--batch-size {self.batch_size} is more than the {self.buffer_size} steps that the "
                "buffer holds. Lower it, or raise --buffer-size."
            )
        if self.her and (self.n_step > 1 or self.frame_stack > 1):
            raise UsageError(
                "--her relabels single steps, so it goes with neither --n-step nor --frame-stack."
            )
        if not self.normalize_rewards:
            self.refuse_changed(["normalize_rewards_by"], "{} needs --normalize-rewards.")
        if self.frames and self.warmup_frames >= self.frames:
            if "warmup_frames" not in given:
                return replace(self, warmup_frames=self.frames // 2)
            warnings.warn(
                "--warmup-frames is no less than --frames, so this run will learn nothing.", stacklevel=5
            )
        return self

    def _implied(self) -> dict[str, Any]:
        # A round trip to an actor takes milliseconds, and no goal is sought beyond its rollout.
        implied: dict[str, Any] = {"rollout_steps": 128 if self.her else 32} if self.ray else {}
        if not self.her:
            return implied
        # The deviation of rewards that the env has hardly ever paid is no scale for those of hindsight.
        return (
            implied
            | {"n_step": 1}
            | ({} if self.normalize_rewards_by == "peak" else {"normalize_rewards": False})
        )

    def _steps_per_batch(self) -> int:
        earning = math.ceil(1 / (self.updates_per_frame * self.num_envs) - ROUNDING)
        return self.rollout_steps or max(1, min(earning, _MOST_STEPS_BY_DEFAULT))

    def _rows_kept(self) -> int:
        batch = self.num_envs * self._steps_per_batch()
        return min(self.buffer_size, math.ceil((self.frames or self.buffer_size) / batch) * batch)

    def _memory_needed(self, interface: Any) -> tuple[int, str]:
        from canter.training.buffer import bytes_per_row

        in_flight = self.batch_size + self.num_envs * self._steps_per_batch()
        used = super()._memory_needed(interface)[0] // self.batch_size * in_flight
        kept = self._rows_kept() * bytes_per_row(interface)
        return kept + used, "--buffer-size" if kept > used else "--batch-size, --num-envs or --rollout-steps"


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(_ReplaySettings):
    """For an algorithm that learns from a `Dataset`.

    Attributes:
        learns_values: false in a subclass whose algorithm needs neither rewards nor next observations.
    """

    _LENGTHS = "updates", "frames", "minutes"
    learns_values: ClassVar[bool] = True

    updates: int | None = setting(
        100_000, "updates to train for; the --*-every settings count them too", at_least=1
    )
    frames: int | None = setting(None, "offline, another name for --updates", at_least=1)
    columns: dict[str, Any] = setting(
        {}, "ROLE=NAME,NAME for a table whose columns have other than the usual names"
    )
    handover_frames: int = 2000
    hidden: tuple[int, ...] = (256, 256)
    lr: float = 3e-4
    batch_size: int = setting(256, "steps of the dataset in one update", at_least=1)
    normalize_observations: bool = setting(
        True, "standardise vector observations by the dataset's statistics"
    )
    normalize_rewards: bool = setting(True, "divide rewards by their root mean square in the dataset")

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        defaults = super().defaults_for(interface)
        defaults.pop("frames", None)
        if not interface.mask_key:  # So that an env's mask, which the dataset lacks, is not used either.
            defaults["action_mask"] = False
        if interface.has_images:
            return defaults | {"batch_size": 32}
        if interface.features.vector_size <= _FEW_FEATURES:  # The papers' sizes would only waste time.
            defaults |= {"updates": 10_000, "hidden": (64, 64), "lr": 1e-3, "batch_size": 128, "tau": 0.02}
        return defaults

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        self.refuse_changed(["num_envs", "workers"], "An offline run steps no envs: leave out {}.")
        return self

    def _with_one_length(self, given: Mapping[str, Any]) -> Self:
        if self.frames is None:
            return super()._with_one_length(given)
        if given.get("updates") not in (None, self.frames):
            raise UsageError("--updates sets the length of an offline run: leave out --frames.")
        renamed = {"updates": self.frames, "frames": None}
        return replace(self, **renamed)._with_one_length({**given, **renamed})  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class SoftSettings(_ReplaySettings):
    """For an actor with critics and an entropy bonus. Combine it with `OffPolicySettings` or `OfflineSettings`."""

    actor_lr: float | None = setting(None, "the actor's learning rate; by default --lr", above=0)
    num_critics: int = setting(2, "how many critics to train", at_least=1, at_most=100)
    alpha: float = setting(
        0.1, "first weight of the entropy, beside the rewards as they are learned", above=0
    )
    fixed_alpha: bool = setting(False, "keep --alpha, and do not tune it towards the target entropy")
    alpha_lr: float | None = setting(None, "learning rate of log alpha; by default --lr", above=0)
    target_entropy: float | None = setting(
        None, "entropy to hold the policy at; by default minus the number of continuous actions"
    )

    def loss_options(self) -> dict[str, Any]:
        """These settings as the keywords that `SACLoss`, `DiscreteSACLoss`, `REDQLoss` and `CQLLoss` all take."""
        return {
            "loss_function": self.loss_function,
            "alpha_init": self.alpha,
            "fixed_alpha": self.fixed_alpha,
            "min_alpha": None,
            "max_alpha": None,
            "target_entropy": "auto" if self.target_entropy is None else self.target_entropy,
        }
