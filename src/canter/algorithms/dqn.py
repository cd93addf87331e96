"""Deep Q-learning (Mnih et al., 2015), with double and dueling forms, priorities and n-step returns."""

from dataclasses import dataclass
from typing import Any, Literal

from canter import objectives, training
from canter.training import Actor, Algorithm, Envs, OffPolicySettings, setting


@dataclass(frozen=True, kw_only=True)
class DQNSettings(OffPolicySettings):
    """The settings of `DQN`."""

    lr_schedule: Literal["constant", "linear"] = "linear"
    max_grad_norm: float | None = 10.0
    updates_per_frame: float = 0.25
    batch_size: int = 64
    n_step: int = 3
    loss_function: Literal["l2", "smooth_l1"] = "smooth_l1"
    tau: float = 1.0
    target_every: int = 100
    double: bool = setting(True, "pick the next action by the network, and value it by the target")
    dueling: bool = setting(True, "learn the state's value and the actions' advantages apart")
    initial_epsilon: float = setting(1.0, "first chance of a random action", at_least=0, at_most=1)
    final_epsilon: float = setting(0.02, "last chance of a random action", at_least=0, at_most=1)
    epsilon_frames: int | None = setting(
        None, "frames from the first chance to the last; by default a fifth of the run", at_least=1
    )

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        defaults = super().defaults_for(interface)
        if interface.has_images:
            defaults["hidden"] = ()
        if interface.atari:
            defaults |= {
                "lr_schedule": "constant",
                "adam_eps": 1.5e-4,
                "target_every": 2000,
                "final_epsilon": 0.01,
            }
        return defaults


class DQN(Algorithm):
    """Learns each action's value from replayed steps, and explores by a falling chance of a random action."""

    Settings, actions = DQNSettings, ("discrete",)

    def __init__(self, settings: DQNSettings, experience: Envs) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.loss = training.Loss(self.make_loss(), settings.device)
        self.learner = training.Learner(
            self, self.loss, targets=objectives.SoftUpdate(self.loss.base, tau=settings.tau)
        )
        self.replay = training.Replay(experience, self.actor)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(settings, interface, training.QValueHead(settings.final_epsilon, settings.dueling))

    def make_loss(self) -> Any:
        settings = self.settings
        options = {"loss_function": settings.loss_function, "double_dqn": settings.double}
        return objectives.DQNLoss(
            self.actor.module(), action_space="categorical", **options
        ).make_value_estimator(gamma=settings.gamma)

    def advance(self) -> dict[str, float]:
        self.replay.collect(epsilon=self._epsilon())
        for batch in self.replay.due():
            self.replay.prioritize(self.learner.step(batch))
        return self.learner.figures() | self.replay.figures() | {"epsilon": self._epsilon()}

    def _epsilon(self) -> float:
        settings, envs = self.settings, self.experience
        share = min(
            envs.frames / settings.epsilon_frames if settings.epsilon_frames else 5 * envs.progress, 1.0
        )
        return (1 - share) * settings.initial_epsilon + share * settings.final_epsilon
