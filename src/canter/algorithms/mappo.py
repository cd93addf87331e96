"""Multi-agent PPO (Yu et al., 2022), and with an independent critic IPPO (de Witt et al., 2020)."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from canter.objectives import ClipPPOLoss
from canter.training import (
    Actor,
    Advantages,
    Algorithm,
    ClipSettings,
    Critic,
    Learner,
    Loss,
    Team,
    minibatches,
    policy_head,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class MAPPOSettings(ClipSettings):
    """The settings of `MAPPO`."""

    rollout_steps: int = 64
    entropy_coeff: float = 0.01
    critic: Literal["central", "independent"] = setting(
        "central", "whether an agent's critic also sees the whole env, or only what that agent sees"
    )
    share_params: bool = setting(
        True, "one actor and critic for each group of like agents, not for each agent"
    )
    minibatch_size: int = setting(256, "most steps of single agents in one update", at_least=1)


class MAPPO(Algorithm):
    """Each group of agents learns by PPO from its own rewards.

    `actor` and `critic` are those of the group whose turn it is, both in `make_loss` and while its loss runs.
    """

    Settings, Experience = MAPPOSettings, Team
    actions = (*Algorithm.actions, "multi-part")

    def __init__(self, settings: MAPPOSettings, experience: Team) -> None:
        super().__init__(settings, experience)
        self.actors = [self.make_actor(settings, group.interface) for group in experience.interface.groups]
        self.critics = [
            Critic(settings, each, orthogonal=True, view_size=experience.view_size) for each in self.actors
        ]
        self.advantages = [Advantages(critic, settings.gamma, settings.gae_lambda) for critic in self.critics]
        self.losses, self.learners = [], []
        for actor, critic in zip(self.actors, self.critics, strict=True):
            self.actor, self.critic = actor, critic
            self.losses.append(loss := Loss(self.make_loss(), settings.device))
            weights = torch.nn.ModuleList([actor, critic, loss]).parameters()
            self.learners.append(Learner(self, loss, weights=weights))
        experience.follow(self.actors, settings.rollout_steps)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(settings, interface, policy_head(settings, interface), orthogonal=True)

    def make_loss(self) -> Any:
        return ClipPPOLoss(
            self.actor.module(),
            self.critic.module(),
            clip_epsilon=self.settings.clip_epsilon,
            entropy_coeff=self.settings.entropy_coeff,
            critic_coeff=self.settings.critic_coeff,
            loss_critic_type="l2",
            log_explained_variance=False,
        )

    def advance(self) -> dict[str, float]:
        settings, team, figures = self.settings, self.experience, {}
        for index, batch in enumerate(team.collect()):
            self.actor, self.critic = self.actors[index], self.critics[index]
            learner, advantages = self.learners[index], self.advantages[index]
            for rows in minibatches(team, advantages(batch), settings.minibatch_size, settings.epochs):
                learner.step(rows)
            if own := learner.figures():  # A group may not have acted yet.
                figures["lr"], own["explained_variance"] = own.pop("lr"), advantages.explained_variance
                group = team.interface.groups[index]
                figures |= {team.interface.named(name, group): value for name, value in own.items()}
        return figures
