"""REINFORCE (Williams, 1992), with the critic as a baseline."""

from dataclasses import dataclass
from typing import Any, Literal

from canter import objectives, training
from canter.training import Actor, Algorithm, Envs, OnPolicySettings


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(OnPolicySettings):
    """The settings of `Reinforce`."""

    num_envs: int = 8
    lr: float = 3e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    rollout_steps: int = 512


class Reinforce(Algorithm):
    """Returns are Monte Carlo sums. The critic stands in only for what lies past a time limit or the batch."""

    Settings = ReinforceSettings
    actions = (*Algorithm.actions, "multi-part")

    def __init__(self, settings: ReinforceSettings, experience: Envs) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.critic = training.Critic(settings, self.actor, orthogonal=True)
        self.loss = training.Loss(self.make_loss(), settings.device)
        self.learner = training.Learner(self, self.loss)
        self.advantages = training.Advantages(self.critic, settings.gamma, lmbda=1.0)
        experience.follow(self.actor, settings.rollout_steps)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(settings, interface, training.policy_head(settings, interface), orthogonal=True)

    def make_loss(self) -> Any:
        return objectives.ReinforceLoss(self.actor.module(), self.critic.module(), loss_critic_type="l2")

    def advance(self) -> dict[str, float]:
        (batch,) = training.minibatches(self.experience, self.advantages(self.experience.collect()))
        self.learner.step(batch)
        return self.learner.figures() | {"explained_variance": self.advantages.explained_variance}
