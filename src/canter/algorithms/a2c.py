"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), with Adam."""

from dataclasses import dataclass
from typing import Any, Literal

from canter import objectives, training
from canter.training import Actor, Algorithm, Envs, OnPolicySettings, setting


@dataclass(frozen=True, kw_only=True)
class A2CSettings(OnPolicySettings):
    """The settings of `A2C`."""

    frames: int = 500_000
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    rollout_steps: int = 8
    normalize_advantage: bool = False
    gae_lambda: float = setting(
        1.0, "lambda of the advantage estimate; 1 gives n-step returns", at_least=0, at_most=1
    )
    critic_coeff: float = setting(0.5, "weight of the critic's loss", at_least=0)
    entropy_coeff: float = setting(0.001, "weight of the entropy bonus", at_least=0)


class A2C(Algorithm):
    """Makes one update on each short rollout."""

    Settings = A2CSettings
    actions = (*Algorithm.actions, "multi-part")

    def __init__(self, settings: A2CSettings, experience: Envs) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.critic = training.Critic(settings, self.actor, orthogonal=True)
        self.loss = training.Loss(self.make_loss(), settings.device)
        self.learner = training.Learner(self, self.loss)
        self.advantages = training.Advantages(self.critic, settings.gamma, settings.gae_lambda)
        experience.follow(self.actor, settings.rollout_steps)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(settings, interface, training.policy_head(settings, interface), orthogonal=True)

    def make_loss(self) -> Any:
        weights = {"entropy_coeff": self.settings.entropy_coeff, "critic_coeff": self.settings.critic_coeff}
        return objectives.A2CLoss(self.actor.module(), self.critic.module(), loss_critic_type="l2", **weights)

    def advance(self) -> dict[str, float]:
        (batch,) = training.minibatches(self.experience, self.advantages(self.experience.collect()))
        self.learner.step(batch)
        return self.learner.figures() | {"explained_variance": self.advantages.explained_variance}
