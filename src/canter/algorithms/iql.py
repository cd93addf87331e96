"""Implicit Q-learning (Kostrikov et al., 2022)."""

from dataclasses import dataclass
from typing import Any, Literal

from canter import objectives, training
from canter.training import Actor, Algorithm, Dataset, OfflineSettings, setting


@dataclass(frozen=True, kw_only=True)
class IQLSettings(OfflineSettings):
    """The settings of `IQL`."""

    lr_schedule: Literal["constant", "linear"] = "linear"
    num_critics: int = setting(2, "how many critics to train", at_least=1, at_most=100)
    expectile: float = setting(
        0.7, "of the data's action values that V learns; nearer 1 is nearer the best", above=0, below=1
    )
    temperature: float = setting(
        3.0, "actions are cloned with weight exp(this × advantage); 0 is behaviour cloning", at_least=0
    )
    actor_lr: float | None = setting(None, "the actor's learning rate; by default --lr", above=0)


class IQL(Algorithm):
    """Values only the actions that the data has, and clones the better ones more."""

    Settings, Experience = IQLSettings, Dataset

    def __init__(self, settings: IQLSettings, experience: Dataset) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.critics = training.Critics(settings, self.actor, settings.num_critics)
        self.value = training.Critic(settings, self.actor)
        self.loss = training.Loss(self.make_loss(), settings.device)
        groups = {"actor": (self.actor.head_parameters(), settings.actor_lr)}
        targets = objectives.SoftUpdate(self.loss.base, tau=settings.tau)
        self.learner = training.Learner(self, self.loss, groups=groups, targets=targets)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        # Not squashed: through tanh, an action at its bound would have no density to clone.
        return Actor(
            settings, interface, training.CategoricalHead() if interface.discrete else training.GaussianHead()
        )

    def make_loss(self) -> Any:
        return objectives.IQLLoss(
            self.actor.module(trains_torso=False),
            self.critics.module(of_choice=self.experience.interface.discrete),
            self.value.module(),
            temperature=self.settings.temperature,
            expectile=self.settings.expectile,
            loss_function=self.settings.loss_function,
        ).make_value_estimator(gamma=self.settings.gamma)

    def advance(self) -> dict[str, float]:
        self.learner.step(self.experience.sample())
        return self.learner.figures()
