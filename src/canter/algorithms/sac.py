"""Soft actor-critic (Haarnoja et al., 2018), and its form for discrete actions (Christodoulou, 2019)."""

from dataclasses import dataclass
from typing import Any

from canter import objectives, training
from canter.training import Actor, Algorithm, Envs, OffPolicySettings, SoftSettings, setting


@dataclass(frozen=True, kw_only=True)
class SACSettings(OffPolicySettings, SoftSettings):
    """The settings of `SAC`."""

    target_entropy_weight: float = setting(
        0.5, "for discrete actions, the default target as a share of the most entropy", at_least=0, below=1
    )


class SAC(Algorithm):
    """A stochastic actor climbs the least of its critics plus α times its entropy, and α is learned too."""

    Settings, actions = SACSettings, ("discrete", "continuous")

    def __init__(self, settings: SACSettings, experience: Envs) -> None:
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
        self.replay = training.Replay(experience, self.actor, squared_errors=False)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(
            settings, interface, training.CategoricalHead() if interface.discrete else training.SquashedHead()
        )

    def make_loss(self) -> Any:
        settings, options = self.settings, self.settings.loss_options()
        networks = self.actor.module(trains_torso=False), self.critics.module()
        if not self.experience.interface.discrete:
            return objectives.SACLoss(*networks, **options).make_value_estimator(gamma=settings.gamma)
        options |= {"action_space": "categorical", "target_entropy_weight": settings.target_entropy_weight}
        return objectives.DiscreteSACLoss(*networks, **options).make_value_estimator(gamma=settings.gamma)

    def advance(self) -> dict[str, float]:
        self.replay.collect()
        for batch in self.replay.due():
            self.replay.prioritize(self.learner.step(batch))
        return self.learner.figures() | self.replay.figures()
