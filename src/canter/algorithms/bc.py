"""Behaviour cloning (Pomerleau, 1989)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from torch import Tensor

from canter import training
from canter.training import Actor, Algorithm, Dataset, OfflineSettings

_OF_VALUES = "gamma", "n_step", "loss_function", "target_every", "normalize_rewards", "clip_rewards", "tau"


@dataclass(frozen=True, kw_only=True)
class BCSettings(OfflineSettings):
    """The settings of `BC`."""

    learns_values: ClassVar[bool] = False
    updates: int | None = 30_000
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        return {
            name: each for name, each in super().defaults_for(interface).items() if name not in _OF_VALUES
        }

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        self.refuse_changed(_OF_VALUES, "bc learns no values, so it has no use for {}. Leave it out.")
        return super().reconciled(given)


class BC(Algorithm):
    """Makes the logged actions as likely as it can, whatever they earned."""

    Settings, Experience = BCSettings, Dataset

    def __init__(self, settings: BCSettings, experience: Dataset) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.loss = training.Loss(self.make_loss(), settings.device)
        self.learner = training.Learner(self, self.loss)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(
            settings, interface, training.CategoricalHead() if interface.discrete else training.GaussianHead()
        )

    def make_loss(self) -> Any:
        actor = self.actor.module()

        def terms(batch: Any) -> dict[str, Tensor]:
            policy = actor.get_dist(batch.copy())
            return {
                "loss_actor": -policy.log_prob(batch["action"]).mean(),
                "entropy": policy.entropy().mean(),
            }

        return terms

    def advance(self) -> dict[str, float]:
        self.learner.step(self.experience.sample())
        return self.learner.figures()
