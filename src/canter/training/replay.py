"""Exploring a few steps at a time, keeping them, and replaying as many as are due."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from canter.core.arrays import to_host
from canter.core.errors import UsageError
from canter.core.record import Key, Record, next_key
from canter.core.seeding import derive_seed
from canter.data import PrioritizedSampler
from canter.data.samplers.episodes import DONE, TRAJ_IDS
from canter.training.buffer import StepBuffer
from canter.training.device_buffer import DeviceBuffer
from canter.training.experience.envs import Envs
from canter.training.hindsight import Hindsight
from canter.training.networks.acting import random_actions
from canter.training.settings.off_policy import ROUNDING
from canter.training.shortening import Shortening

_LEAST_PRIORITY = 1e-6
_LONGEST_WARMUP = 0.2  # As a share of a run by the clock, which might otherwise never learn in a slow env.


class Replay:
    """A `ReplayBuffer` that `actor` fills from `envs`, as the `OffPolicySettings` say.

    After f frames it has given ⌊(f − `warmup_frames`) × `updates_per_frame`⌋ batches, whatever the envs.

    Args:
        squared_errors: whether the loss's "td_error" is squared. Priorities are absolute errors.
        random_warmup: if false, the untrained actor explores in the warm-up too.
        shorten_after: after this many batches, returns have one step, for as long as no episode has terminated.
    """

    def __init__(
        self,
        envs: Envs,
        actor: Any,
        *,
        squared_errors: bool = True,
        random_warmup: bool = True,
        shorten_after: int | None = None,
    ) -> None:
        self._envs, self._squared, self._given = envs, squared_errors, 0
        self._batch: Record | None = None  # The envs' last, which they may refill.
        self._restarts = 0
        self._waiting: list[tuple[Any, Any]] = []  # Rows and their errors.
        self._buffer: Any
        self._settings = settings = envs._settings
        # A run that starts from another's networks has better than random actions to warm up with.
        self._warms_up_at_random, self._warmup = (
            random_warmup and not settings.init_from,
            settings.warmup_frames,
        )
        envs.follow(actor, settings._steps_per_batch())
        seen = [*envs.interface.features.keys, *["action_mask"] * bool(envs.interface.mask_key)]
        keys: list[Key] = [*seen, *map(next_key, seen), "action", ("next", "reward"), ("next", "terminated")]
        self._hindsight = Hindsight(envs) if settings.her else None
        self._looks_ahead = settings.n_step > 1 or settings.her
        self._shortening = None
        if shorten_after is not None and settings.n_step > 1:
            self._shortening = Shortening(shorten_after, settings.n_step, envs._ranks)
        self._sources = {key: key for key in (*keys, *[DONE] * self._looks_ahead)}
        if "observation" in envs._moments:
            self._sources |= {
                "observation": "raw_observation",
                ("next", "observation"): ("next", "raw_observation"),
            }
        self._allocate(settings._rows_kept())

    @property
    def is_warming_up(self) -> bool:
        """Whether the frames so far are too few for the first update."""
        return self._envs.frames < self._warmup

    def collect(self, **options: Any) -> Record:
        """Take the next few steps and keep them: at random in the warm-up, and then as `Envs.collect` does.

        Returns them as they are kept, not normalised, in arrays that the next call may refill.
        """
        envs, settings = self._envs, self._settings
        if envs.frames < self._warmup and settings.minutes and envs.progress >= _LONGEST_WARMUP:
            self._warmup = envs.frames
        if self._waiting:
            self._take_errors()
        at_random = envs.frames < self._warmup and self._warms_up_at_random
        batch = envs._roll_out(options, self._act_at_random if at_random else None)
        if not envs._rows_go_on:
            self._steps = self._end_to_end(batch)
        elif batch is not self._batch or envs._restarts != self._restarts:
            self._batch, self._restarts = batch, envs._restarts
            self._steps = {key: batch[source] for key, source in self._sources.items()}
            if self._looks_ahead and not envs.device:  # No return or goal may span episodes that were lost.
                self._steps[TRAJ_IDS] = np.full(batch[DONE].shape[1::-1], envs._restarts, np.int32).T
        self._buffer.keep(self._steps)
        if self._shortening:
            self._shortening.note(self._steps)
        return self._steps

    def due(self) -> Iterator[Record]:
        """The batches that the frames so far have earned, each drawn when it is asked for."""
        envs, settings = self._envs, self._settings
        earned = math.floor((envs.frames - self._warmup) * settings.updates_per_frame + ROUNDING)
        if settings.prioritized:
            (self._buffer if envs.device else self._buffer.sampler).beta = self._beta()
        while self._given < earned:
            if self._shortening:
                self._buffer.limit_returns(self._shortening.longest(self._given))
            self._given += 1
            batch = self._buffer.draw(envs, self._hindsight)
            self._rows = batch.pop("index")
            yield batch

    def prioritize(self, errors: Any) -> None:
        """Give the last batch's rows the `errors` that `Learner.step` returned, which are None without priorities."""
        if errors is None:
            return
        if isinstance(self._buffer, DeviceBuffer):
            return self._buffer.prioritize(self._rows, errors.sqrt() if self._squared else errors)
        self._waiting.append((self._rows, errors))
        if errors.is_cpu:  # Those on a device wait for the next steps, so that no update waits for them.
            self._take_errors()

    def _take_errors(self) -> None:
        rows, errors = zip(*self._waiting, strict=True)
        self._waiting, read = [], to_host(torch.cat(errors) if len(errors) > 1 else errors[0])
        if np.isfinite(read).all():  # If not, neither is the loss, which the training loop will report.
            self._buffer.update_priority_flat(np.concatenate(rows), np.sqrt(read) if self._squared else read)

    def figures(self) -> dict[str, float]:
        """With `--prioritized`, the present exponent of the importance weights."""
        return {"priority_beta": self._beta()} if self._settings.prioritized else {}

    def state_dict(self) -> dict[str, Any]:
        """Views of the buffer, which the next `collect` changes. A copy might not fit in memory."""
        rest = {"given": self._given}
        if self._warmup != self._settings.warmup_frames:
            rest["warmup"] = self._warmup
        if self._shortening:
            rest["has_terminated"] = bool(self._shortening.has_terminated)
        if self._envs.device:
            return {"buffer": self._buffer.state_dict()} | rest
        if self._waiting:
            self._take_errors()
        with self._buffer.snapshot() as state:
            return {"buffer": state} | rest

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`."""
        saved, self._given = state["buffer"], state["given"]
        self._warmup = state.get("warmup", self._warmup)
        if self._shortening:  # A run that was saved without shortening keeps its long returns.
            self._shortening.has_terminated = state.get("has_terminated", True)
        if self._envs.device:
            self._buffer.load_state_dict(saved)
            if self._envs._restarts:
                self._buffer.cut_episodes()
            return
        if (columns := saved["storage"]["columns"]) and (DONE in columns) != self._looks_ahead:
            raise UsageError(
                "A buffer for returns of one step keeps other columns than one for longer returns."
            )
        # A buffer that is no larger than its run has never wrapped, so it can grow when the run is lengthened.
        size = max(saved["settings"]["max_size"], self._buffer.storage.max_size)
        self._allocate(size)
        self._buffer.load_state_dict(saved | {"settings": saved["settings"] | {"max_size": size}})
        lanes = self._settings.num_envs if self._envs._rows_go_on else 1
        if (
            len(earlier := self._buffer) and earlier.storage._lanes != lanes
        ):  # The run is now spread otherwise.
            self._allocate(size)
            for steps in earlier.in_lanes(lanes):
                self._buffer.keep(steps)

    def _end_to_end(self, batch: Record) -> Record:
        """The batch's rollouts in one row, each as an episode of its own."""
        envs, (rows, steps) = self._envs, batch[DONE].shape[:2]
        kept = {key: batch[source] for key, source in self._sources.items()}
        if self._looks_ahead:
            ids = (envs.frames - steps * np.arange(rows)) % 2**31
            kept[TRAJ_IDS] = ids.astype(np.int32)[:, None].repeat(steps, 1)
        return {key: array.reshape(1, rows * steps, *array.shape[2:]) for key, array in kept.items()}

    def _allocate(self, size: int) -> None:
        settings = self._settings
        if self._envs.device:
            self._buffer = DeviceBuffer(size, settings, _LEAST_PRIORITY)
            return
        sampler = (
            PrioritizedSampler(size, settings.priority_alpha, 1.0, _LEAST_PRIORITY)
            if settings.prioritized
            else None
        )
        seed = derive_seed(settings.seed, "replay")
        self._buffer = StepBuffer(size, self._envs.interface, settings, sampler=sampler, generator=seed)

    def _beta(self) -> float:
        settings = self._settings
        share = self._envs.progress * (settings.priority_beta_schedule == "linear")
        return settings.priority_beta + share * (1 - settings.priority_beta)

    def _act_at_random(self, step: Record) -> Record:
        envs, hold = self._envs, self._settings.warmup_hold
        rng = envs.rng
        if hold > 1:  # The same draws until the hold is over, and no state to save.
            rng = np.random.default_rng([self._settings.seed, envs.frames // (hold * len(step["done"]))])
        return random_actions(rng, step, envs.interface)
