"""stride: canter's own off-policy algorithm, which is meant to learn an env with no tuning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from canter import modules, objectives, training
from canter.training import Actor, Algorithm, Envs, OffPolicySettings, UsageError, setting

_OF_ACTORS = "actor_lr", "num_critics", "pessimism", "policy_delay", "alpha", "target_entropy"


@dataclass(frozen=True, kw_only=True)
class StrideSettings(OffPolicySettings):
    """The settings of `Stride`."""

    hidden: tuple[int, ...] = (128, 128)
    lr: float = 2e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    batch_size: int = 96
    warmup_frames: int = 3000
    n_step: int = 3
    tau: float = 0.02
    normalize_rewards_by: Literal["deviation", "peak"] = "peak"
    bins: int = setting(48, "bins over which a critic spreads a value", at_least=8, at_most=1024)
    value_limit: float = setting(1.5, "the outermost bins' value, in rewards as they are learned", above=0)
    noise_hold: int = setting(32, "most steps for which exploring noise is kept", at_least=1, at_most=10**6)

    actor_lr: float | None = setting(None, "continuous: the actor's rate; by default --lr / 5", above=0)
    num_critics: int = setting(2, "continuous: how many critics to train", at_least=1, at_most=100)
    pessimism: float = setting(
        1.0, "continuous: 0 takes the mean of the critics, and 1 the least", at_least=0, at_most=1
    )
    policy_delay: int = setting(2, "continuous: updates of the critics for each of the actor", at_least=1)
    alpha: float = setting(0.002, "continuous: first weight of the entropy", above=0)
    target_entropy: float | None = setting(
        None, "continuous: entropy to hold the policy at; by default that of a deviation of 0.15"
    )
    n_step_updates: int = setting(
        20_000, "continuous: updates after which --n-step is 1, until any episode has terminated", at_least=0
    )
    final_epsilon: float = setting(0.02, "discrete: last share of random actions", at_least=0, at_most=1)
    exploration: float = setting(0.1, "discrete: share of the run over which that falls from 1", above=0)

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        defaults = super().defaults_for(interface) | {"normalize_rewards": True}
        defaults["noise_hold"] = max(cls.noise_hold // interface.actions.size, 4)  # Or many joints topple.
        if interface.discrete:
            defaults |= {"noise_hold": 64, "updates_per_frame": 0.25, "batch_size": 64, "warmup_frames": 1000}
        if interface.has_images:
            defaults |= {"hidden": (128,), "batch_size": 32, "lr": 5e-4, "target_every": 4}
        return defaults | {"warmup_frames": 5000, "lr": 3e-4} if interface.atari else defaults

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        self.refuse_changed(["loss_function", "warmup_hold"], "stride has no use for {}. Leave it out.")
        if self.n_step == 1:
            self.refuse_changed(["n_step_updates"], "{} needs an --n-step above 1, and so no --her.")
        is_scaled = self.normalize_rewards and self.normalize_rewards_by == "peak"
        if not is_scaled and self.value_limit == type(self).value_limit:
            raise UsageError("Unless rewards are normalised by peak, set --value-limit above any return.")
        return super().reconciled(given)


class Stride(Algorithm):
    """Normalised networks learn values by classification. With discrete actions, the critic itself acts."""

    Settings, actions = StrideSettings, ("discrete", "continuous")

    def __init__(self, settings: StrideSettings, experience: Envs) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, interface := experience.interface)
        self.discrete, self.critics, groups = interface.discrete, None, {}
        self.has_signal = settings.her or bool(experience.device)  # Looking would wait for the device.
        self.searched, self.least_reward, self.most_reward = 0.0, math.inf, -math.inf
        unused = (*_OF_ACTORS, "n_step_updates") if self.discrete else ("final_epsilon", "exploration")
        settings.refuse_changed(unused, f"{{}} is not for this env's {interface.actions.kind} actions.")
        if not self.discrete:
            self.critics = training.Critics(settings, self.actor, settings.num_critics, bins=settings.bins)
        norms = self.make_constraint()  # Before the targets are copied.
        self.loss = training.Loss(self.make_loss(), settings.device)
        if not self.discrete:
            groups["actor"] = self.actor.head_parameters(), settings.actor_lr or settings.lr / 5
            groups["alpha"] = [self.loss.base.log_alpha], settings.lr / 4
        targets = objectives.SoftUpdate(self.loss.base, tau=settings.tau)
        self.learner = training.Learner(self, self.loss, groups=groups, targets=targets, constraint=norms)
        shorten_after = None if self.discrete else settings.n_step_updates
        self.replay = training.Replay(
            experience, self.actor, squared_errors=False, random_warmup=False, shorten_after=shorten_after
        )

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        head: Any = training.LastingSquashedHead(settings.noise_hold)
        if interface.discrete:
            # Finer bins near 0, since one penalty may dwarf the gaps between good actions.
            bins = modules.ValueBins(settings.bins, settings.value_limit, curvature=4.0)
            head = training.BinnedQHead(bins, settings.final_epsilon, settings.noise_hold)
        return Actor(settings, interface, head, rms_norm=True, light_convolutions=True)

    def make_constraint(self) -> Any:
        return training.UnitNorms(self.actor, self.critics or self.actor)

    def make_loss(self) -> Any:
        settings = self.settings
        if self.critics is None:
            loss = objectives.DiscreteStrideLoss(self.actor.module(), bins=self.actor.bins)
            return loss.make_value_estimator(gamma=settings.gamma)
        return objectives.StrideLoss(
            self.actor.module(trains_torso=False),
            self.critics.module(),
            bins=modules.ValueBins(settings.bins, settings.value_limit),
            pessimism=settings.pessimism,
            alpha_init=settings.alpha,
            target_entropy="auto" if settings.target_entropy is None else settings.target_entropy,
        ).make_value_estimator(gamma=settings.gamma)

    def advance(self) -> dict[str, float]:
        settings, figures = self.settings, {}
        if self.discrete:
            figures["epsilon"] = self._epsilon()
            steps = self.replay.collect(epsilon=figures["epsilon"], longest=self._longest_hold())
            if not self.has_signal:
                self._look_for_signal(steps)
        else:
            self.replay.collect(at_random=self.replay.is_warming_up and not settings.init_from)
        for batch in self.replay.due():
            waits = not self.discrete and (self.updates + 1) % settings.policy_delay
            self.replay.prioritize(self.learner.step(batch, hold=["actor"] if waits else []))
        return self.learner.figures() | self.replay.figures() | figures

    def _look_for_signal(self, steps: Any) -> None:
        """Until a reward differs or an episode terminates, all actions look alike, and greed would gain nothing."""
        rewards, self.searched = steps["next", "reward"], self.experience.progress
        self.least_reward = min(self.least_reward, float(rewards.min()))
        self.most_reward = max(self.most_reward, float(rewards.max()))
        has_differed = self.least_reward < self.most_reward or steps["next", "terminated"].any()
        self.has_signal = bool(has_differed or self.searched > 0.5)

    def _longest_hold(self) -> int:
        """Held actions gather momentum, and single ones solve puzzles. So they take turns of 400 steps."""
        turn = self.experience.frames // (self.settings.num_envs * 400)
        return 1 if turn % 2 else self.settings.noise_hold

    def _epsilon(self) -> float:
        if self.replay.is_warming_up and not self.settings.init_from:
            self.searched = self.experience.progress
        share = min(max(self.experience.progress - self.searched, 0) / self.settings.exploration, 1.0)
        return 1 - share * (1 - self.settings.final_epsilon)
