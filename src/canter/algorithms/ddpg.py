"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from canter import objectives, training
from canter.training import Actor, Algorithm, Envs, OffPolicySettings, setting


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(OffPolicySettings):
    """The settings of `DDPG`."""

    actor_lr: float | None = setting(None, "the actor's learning rate; by default --lr", above=0)
    exploration_noise: float = setting(
        0.1, "deviation of the noise on actions, whose range is ±1", at_least=0
    )
    noise_theta: float = setting(
        1.0, "share of the noise that fades in a step; below 1 it is Ornstein-Uhlenbeck's", above=0, at_most=1
    )


class DDPG(Algorithm):
    """The actor climbs one critic. Only the critic trains a torso (Yarats et al., 2021)."""

    Settings, actions = DDPGSettings, ("continuous",)

    def __init__(self, settings: DDPGSettings, experience: Envs) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.critics = training.Critics(settings, self.actor, 1)
        self.loss = training.Loss(self.make_loss(), settings.device)
        groups = {"actor": (self.actor.head_parameters(), settings.actor_lr)}
        targets = objectives.SoftUpdate(self.loss.base, tau=settings.tau)
        self.learner = training.Learner(self, self._terms, groups=groups, targets=targets)
        self.replay = training.Replay(experience, self.actor)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(settings, interface, training.TanhHead(settings.exploration_noise, settings.noise_theta))

    def make_loss(self) -> Any:
        networks = self.actor.module(trains_torso=False), self.critics.only()
        loss = objectives.DDPGLoss(*networks, loss_function=self.settings.loss_function, delay_actor=True)
        return loss.make_value_estimator(gamma=self.settings.gamma)

    def advance(self) -> dict[str, float]:
        self.replay.collect()
        for batch in self.replay.due():
            self.replay.prioritize(self.learner.step(batch))
        return self.learner.figures() | self.replay.figures()

    def _terms(self, batch: Any) -> dict[str, Tensor]:
        """The critic's term is logged under the name that it has in TD3 and SAC."""
        return {
            "loss_qvalue" if name == "loss_value" else name: term for name, term in self.loss(batch).items()
        }
