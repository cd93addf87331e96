"""The envs that an algorithm trains in, with their normalisers and their counts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from canter.core.arrays import copy_record
from canter.core.errors import UsageError
from canter.core.record import FlatPolicy, Record
from canter.core.seeding import derive_seed
from canter.training.experience.base import Experience
from canter.training.experience.infos import InfoLog
from canter.training.networks.acting import Acting

if TYPE_CHECKING:
    from canter.envs import EnvBase
    from canter.training.experience.episodes import EpisodeLog, RewardScaler
    from canter.training.experience.tight_loop import TightLoop

_REWARD, _DONE, _TERMINATED = ("next", "reward"), ("next", "done"), ("next", "terminated")


class Stepping(Experience):
    """Steps an env in this process. `_sums` run along its episodes."""

    _sums: list[EpisodeLog | RewardScaler]
    _restarts = 0  # How often the running episodes were lost.
    _closed = False

    def _open(self, env: EnvBase) -> None:
        from canter.collectors.flat import FlatCollector

        env.set_seed(derive_seed(self._settings.seed, "env"))
        self._collector = FlatCollector(env, env._expects_autograd())

    def _change_envs(self, change: Any) -> list[Any]:
        self._changes.append(change)  # Even one that fails, since it may have done a part of its work.
        return self._collector.env._visit("_change", change)

    def _state(self) -> dict[str, Any]:
        own = {"collector": self._collector.state_dict(), "sums": [part.state_dict() for part in self._sums]}
        return super()._state() | own | {"restarts": self._restarts}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if self._changes:
            self._collector.env._visit("_redo", list(self._changes), "collector" in state)
        if "collector" not in state:  # The envs were in Ray actors, or in another number of ranks.
            self._collector.env.set_seed(derive_seed(self._settings.seed, f"env at {self.frames}"))
            self._restarts = self.frames  # More than it has been before.
            return
        restored = self._collector.load_state_dict(state["collector"])
        self._restarts = state["restarts"] + (not restored)
        for part, saved in zip(self._sums, state["sums"], strict=True):
            part.load_state_dict(saved)
            if not restored:
                part.running[:] = 0

    def _close(self) -> None:
        if not self._closed:  # A user's env may count how often it is closed.
            self._closed = True
            self._collector.env.close()


class Envs(Stepping):
    """The run's `--num-envs` envs, wherever they are stepped. They count episodes and keep the normalisers."""

    device: Any = None
    """Where its batches lie, if they are a tensor env's tensors. None if they are NumPy arrays."""
    _loop: TightLoop | None = None
    _rows_go_on = True  # Whether each row of a batch is the same env as in the batch before.
    _goals: Any = None  # With `--her`, the source sets the env's `Goals`.
    _spare: Any = None  # The env that those ask, if the training envs are in other processes.

    def __init__(self, env: EnvBase, interface: Any, settings: Any) -> None:
        from canter.training.spaces.prepared import Normalize, prepared

        super().__init__(interface, settings)
        self._keep_sums(env._batch_rows)
        env = prepared(env, interface)
        if settings.normalize_observations and interface.features.vector_size:
            env.append_transform(normalizer := Normalize())
            self._moments["observation"] = normalizer._moments["observation"]
        self._open(env)
        self._gather_infos()

    def follow(self, actor: Any, steps: int) -> None:
        """Let `actor` act in the envs, for that many `steps` of each in a batch. Call it once, in `__init__`."""
        from canter.envs import InitTracker
        from canter.training.experience.tight_loop import TightLoop

        self._steps = steps
        self._acting = Acting(actor, self.rng)
        if actor.memory:
            self._collector.env.append_transform(InitTracker()).append_transform(
                actor.memory.make_tensordict_primer()
            )
        elif not self.interface.has_images:  # Beside convolutions, Python's share is small.
            self._loop = TightLoop(self._collector, self._moments.get("observation"), self._acting, steps)

    def collect(self, **options: Any) -> Record:
        """The next steps, as a dict of NumPy arrays of shape `[envs, steps, ...]`. `options` go to the actor's head.

        Its keys are "observation" (images are "image_0" and so on), any "action_mask", "action" and what else the
        head draws. Under `("next", key)` are what followed, "reward", "done" and "terminated". Observations and
        rewards are normalised as the settings say, and actions are the network's: an index, or numbers around ±1.
        """
        if not hasattr(self, "_steps"):
            raise UsageError("Call experience.follow(actor, steps) in __init__, before the first collect.")
        batch = copy_record(self._roll_out(options)) if self._loop else self._roll_out(options)
        return batch | {_REWARD: self._scaler.scale(batch[_REWARD])} if self._scaler else batch

    def _roll_out(self, options: dict[str, Any], policy: FlatPolicy | None = None) -> Record:
        """A batch with rewards as the env gave them, whose arrays the next call may refill."""
        with self._acting.begin(options):
            loop = self._loop
            batch = (
                loop.collect(policy) if loop else self._collector.collect(policy or self._acting, self._steps)
            )
        return self._counted(batch)

    def _keep_sums(self, rows: int) -> None:
        from canter.training.experience.episodes import EpisodeLog, PeakScaler, RewardScaler

        self._episodes, self._infos = EpisodeLog(rows), InfoLog()
        settings = self._settings
        self._by_peak = getattr(settings, "normalize_rewards_by", "") == "peak"
        kind: Any = PeakScaler if self._by_peak else RewardScaler
        name = "peak" if self._by_peak else "reward"
        self._scaler: Any = kind(rows, settings.gamma) if settings.normalize_rewards else None
        self._sums = [self._episodes, self._scaler] if self._scaler else [self._episodes]
        self._moments |= {name: self._scaler.moments} if self._scaler else {}

    def _counted(self, batch: Record) -> Record:
        reward, done = batch[_REWARD], batch[_DONE]
        self._count(done.size * self._ranks.size)
        self._episodes.add(reward, done)
        if self._settings.clip_rewards:
            reward.clip(-1, 1, out=reward)
        if self._by_peak and self._scaler:
            self._scaler.observe(reward, done, batch[_TERMINATED])
        elif self._scaler:
            self._scaler.observe(reward, done)
        return batch

    def _as_learned(self, raw: Record) -> Record:
        """Steps that were kept as the env gave them, by the present statistics."""
        if self._scaler:
            raw[_REWARD] = self._scaler.scale(raw[_REWARD])
        return self._normalized(raw)

    def _reward_scale(self) -> float:
        return self._scaler.divisor if self._scaler else 1.0

    def _change_envs(self, change: Any) -> list[Any]:
        if self._spare is not None:
            change(self._spare)
        return super()._change_envs(change)

    def _close(self) -> None:
        if self._spare is not None and not self._closed:
            self._spare.close()
        super()._close()

    def _gather_infos(self) -> None:
        self._infos.add(info for row in self._collector.env._visit("_ended_infos") for info in row)

    def _drain_figures(self) -> dict[str, float]:
        self._gather_infos()
        return self._episodes.drain() | self._infos.drain()

    def _state(self) -> dict[str, Any]:
        self._gather_infos()
        return super()._state() | {"infos": self._infos.state_dict()}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        if "infos" in state:
            self._infos.absorb(state["infos"])
        self._redo_in_spare()

    def _redo_in_spare(self) -> None:
        for change in self._changes if self._spare is not None else ():
            change(self._spare)
