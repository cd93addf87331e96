"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from dataclasses import dataclass
from typing import Any

from canter import objectives, training
from canter.training import Actor, Algorithm, Envs, OffPolicySettings, setting


@dataclass(frozen=True, kw_only=True)
class TD3Settings(OffPolicySettings):
    """The settings of `TD3`."""

    target_every: int = 2
    num_critics: int = setting(2, "how many critics to train", at_least=1, at_most=100)
    policy_delay: int = setting(2, "updates of the critics for each of the actor", at_least=1)
    policy_noise: float = setting(0.2, "deviation of the noise on the target's action", at_least=0)
    noise_clip: float = setting(0.5, "limit of the noise on the target's action", at_least=0)
    actor_lr: float | None = setting(None, "the actor's learning rate; by default --lr", above=0)
    exploration_noise: float = setting(
        0.1, "deviation of the noise on actions, whose range is ±1", at_least=0
    )
    noise_theta: float = setting(
        1.0, "share of the noise that fades in a step; below 1 it is Ornstein-Uhlenbeck's", above=0, at_most=1
    )


class TD3(Algorithm):
    """DDPG with the least of several critics and a noisy next action as its target, and a slower actor."""

    Settings, actions = TD3Settings, ("continuous",)

    def __init__(self, settings: TD3Settings, experience: Envs) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.critics = training.Critics(settings, self.actor, settings.num_critics)
        self.loss = training.Loss(self.make_loss(), settings.device)
        groups = {"actor": (self.actor.head_parameters(), settings.actor_lr)}
        targets = objectives.SoftUpdate(self.loss.base, tau=settings.tau)
        self.learner = training.Learner(self, self.loss, groups=groups, targets=targets)
        self.replay = training.Replay(experience, self.actor)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(settings, interface, training.TanhHead(settings.exploration_noise, settings.noise_theta))

    def make_loss(self) -> Any:
        return objectives.TD3Loss(
            self.actor.module(trains_torso=False),
            self.critics.module(),
            bounds=(-1.0, 1.0),
            policy_noise=self.settings.policy_noise,
            noise_clip=self.settings.noise_clip,
            loss_function=self.settings.loss_function,
        ).make_value_estimator(gamma=self.settings.gamma)

    def advance(self) -> dict[str, float]:
        self.replay.collect()
        for batch in self.replay.due():
            waiting = ["actor"] if (self.updates + 1) % self.settings.policy_delay else []
            self.replay.prioritize(self.learner.step(batch, hold=waiting))
        return self.learner.figures() | self.replay.figures()
