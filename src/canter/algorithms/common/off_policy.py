"""What the off-policy algorithms share: explore for a few steps, keep them, and make the updates now due."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from canter.algorithms.common.env_algorithm import bytes_per_step
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.options import setting
from canter.algorithms.common.replay import Replay, bytes_per_row
from canter.algorithms.common.replay_learner import ReplayLearner, ReplaySettings
from canter.algorithms.common.task import Task
from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Record, to_tensor
from canter.data.storages.memory import memory_limit
from canter.fused.acting import epsilon_greedy
from canter.fused.mlp import FusedMLP

_MOST_STEPS_BY_DEFAULT = 64
_SHARE_OF_MEMORY = 1 / 3  # What a buffer may take unless its size is given.
_ROUNDING = 1e-6  # So that 100 frames at 0.29 make 29 updates.


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(ReplaySettings):
    frames: int = 100_000
    warmup_frames: int = setting(1000, "frames of random actions before the first update", at_least=0)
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


class OffPolicy(ReplayLearner):
    """After f frames it has made ⌊(f − `warmup_frames`) × `updates_per_frame`⌋ updates, whatever the envs."""

    def __init__(self, settings: Any, task: Task, network: Any) -> None:
        super().__init__(settings, task, network)
        exponent = settings.priority_alpha if settings.prioritized else None
        self.replay = self.parts["replay"] = Replay(task, settings, _rows_kept(settings), exponent)
        self._steps = _steps_per_batch(settings)
        self._torso = self.actor.torso
        is_plain = settings.device == "cpu" and not self._torso
        self._fused_head = FusedMLP(self.actor.head, pinned=True) if is_plain else None

    @classmethod
    def memory_needed(cls, settings: Any, interface: Interface) -> tuple[int, str]:
        in_flight = settings.batch_size + settings.num_envs * _steps_per_batch(settings)
        per_row = 4 * bytes_per_step(interface) + 16 * sum(settings.hidden)
        kept, used = _rows_kept(settings) * bytes_per_row(interface), in_flight * per_row
        return kept + used, "--buffer-size" if kept > used else "--batch-size, --num-envs or --rollout-steps"

    @classmethod
    def defaults_for(cls, interface: Interface, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().defaults_for(interface, given)
        fitting = int(memory_limit() * _SHARE_OF_MEMORY) // bytes_per_row(interface)
        if fitting < cls.Settings.buffer_size:  # type: ignore[attr-defined]
            defaults["buffer_size"] = fitting
        if interface.features.image_scales:
            defaults |= {"batch_size": 32, "lr": 3e-4, "updates_per_frame": 0.25}
        if interface.atari:
            defaults |= {"lr": 1e-4, "warmup_frames": 20_000}
        return defaults

    @classmethod
    def reconciled(cls, settings: Any, given: Mapping[str, Any]) -> Any:
        if given.get("batch_size", 0) > settings.buffer_size:
            raise UsageError(
                f"--batch-size {settings.batch_size} is more than the {settings.buffer_size} steps that the "
                "buffer holds. Lower it, or raise --buffer-size."
            )
        if "warmup_frames" not in given and settings.warmup_frames >= settings.frames:
            return replace(settings, warmup_frames=settings.frames // 2)
        return settings

    @abstractmethod
    def explore(self, output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """The actions to try, given the output of the actor's head. Draw from `self.rng`."""

    def next_batch(self) -> Record:
        settings = self.settings
        # A run that starts from another's networks has better than random actions to warm up with.
        at_random = self.frames < settings.warmup_frames and not settings.init_from
        if self._torso:
            self._torso.eval()
        policy = self._act_at_random if at_random else self._act
        return self.task.collect_in_place(policy, self._steps, self.replay.collected_keys)

    def update(self, batch: Record) -> dict[str, float]:
        settings, replay, frames = self.settings, self.replay, self.frames
        replay.extend(batch)
        due = math.floor((frames - settings.warmup_frames) * settings.updates_per_frame + _ROUNDING)
        if due <= self.updates:
            return {}
        if self._torso:
            self._torso.train()
        if settings.lr_schedule != "constant":
            self.schedule_rates(frames - self._steps * self.task.rows)
        if settings.prioritized:
            return self._learn_by_priority(due)
        while self.updates < due:
            self.learn(replay.sample(settings.batch_size))
        return self.latest_figures()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        restored = super().load_state_dict(state)
        if not restored:
            self.replay.end_episodes()
        return restored

    def _learn_by_priority(self, due: int) -> dict[str, float]:
        settings, buffer = self.settings, self.replay.buffer
        beta = 1 - self.schedule(1 - settings.priority_beta, settings.priority_beta_schedule, self.frames)
        buffer.sampler.beta = beta  # type: ignore[attr-defined]
        while self.updates < due:
            sample = self.replay.sample(settings.batch_size)
            errors = arrays.to_host(self.learn(sample))
            if not np.isfinite(errors).all():  # So is the loss, which the training loop will report.
                break
            buffer.update_priority_flat(sample["index"], errors)
        return self.latest_figures() | {"priority_beta": beta}

    def _act(self, step: Record) -> Record:
        if self._fused_head:
            output = self._fused_head.forward(step["observation"])
        else:
            keys = self.task.interface.features.keys
            inputs = [to_tensor(step[key]).to(self.settings.device) for key in keys]
            with torch.no_grad():
                output = arrays.to_host(self.actor.head(self._torso(*inputs) if self._torso else inputs[0]))
        return {"action": self.explore(output, step.get("action_mask"))}

    def _act_at_random(self, step: Record) -> Record:
        actions = self.task.interface.actions
        shape, rng = (self.task.rows, actions.size), self.rng
        if (
            hold := self.settings.warmup_hold
        ) > 1:  # The same draws until the hold is over, and no state to save.
            rng = np.random.default_rng([self.settings.seed, self.frames // (hold * self.task.rows)])
        if actions.discrete:
            values = np.zeros(shape, np.float32)
            return {"action": epsilon_greedy(values, step.get("action_mask"), 1.0, rng)}
        return {"action": rng.uniform(-1, 1, shape).astype(np.float32)}


def _steps_per_batch(settings: Any) -> int:
    earning = math.ceil(1 / (settings.updates_per_frame * settings.num_envs) - _ROUNDING)
    return settings.rollout_steps or max(1, min(earning, _MOST_STEPS_BY_DEFAULT))


def _rows_kept(settings: Any) -> int:
    batch = settings.num_envs * _steps_per_batch(settings)
    return min(settings.buffer_size, math.ceil(settings.frames / batch) * batch)
