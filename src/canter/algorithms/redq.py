"""Randomised ensembled double Q-learning (Chen et al., 2021): SAC with many critics and many updates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from canter import objectives, training
from canter.training import Actor, Algorithm, Envs, OffPolicySettings, SoftSettings, UsageError, setting


@dataclass(frozen=True, kw_only=True)
class REDQSettings(OffPolicySettings, SoftSettings):
    """The settings of `REDQ`."""

    frames: int = 30_000
    updates_per_frame: float = 10.0
    num_critics: int = 10
    target_critics: int = setting(
        2, "critics, drawn anew for each update, whose least value is the target", at_least=1
    )
    policy_delay: int | None = setting(
        None, "updates of the critics for each of the actor; by default those of one frame", at_least=1
    )

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        if given.get("target_critics", 0) > self.num_critics:
            raise UsageError(
                f"--target-critics {self.target_critics} is more than --num-critics {self.num_critics}."
            )
        return replace(super().reconciled(given), target_critics=min(self.target_critics, self.num_critics))


class REDQ(Algorithm):
    """The critics make many updates a frame, towards the least of a few of them. The actor makes one."""

    Settings, actions = REDQSettings, ("continuous",)

    def __init__(self, settings: REDQSettings, experience: Envs) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.critics = training.Critics(settings, self.actor, settings.num_critics)
        self.loss = training.Loss(self.make_loss(), settings.device)
        groups = {
            "actor": (self.actor.head_parameters(), settings.actor_lr),
            "alpha": ([self.loss.base.log_alpha], settings.alpha_lr),
        }
        targets = objectives.SoftUpdate(self.loss.base, tau=settings.tau)
        self.learner = training.Learner(self, self.loss, groups=groups, targets=targets)
        self.replay = training.Replay(experience, self.actor)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(settings, interface, training.SquashedHead())

    def make_loss(self) -> Any:
        settings, networks = self.settings, (self.actor.module(trains_torso=False), self.critics.module())
        loss = objectives.REDQLoss(
            *networks, sub_sample_len=settings.target_critics, **settings.loss_options()
        )
        return loss.make_value_estimator(gamma=settings.gamma)

    def advance(self) -> dict[str, float]:
        delay = self.settings.policy_delay or max(round(self.settings.updates_per_frame), 1)
        self.replay.collect()
        for batch in self.replay.due():
            waiting = ["actor", "alpha"] if (self.updates + 1) % delay else []
            self.replay.prioritize(self.learner.step(batch, hold=waiting))
        return self.learner.figures() | self.replay.figures()
