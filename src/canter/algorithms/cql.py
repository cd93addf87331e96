"""Conservative Q-learning (Kumar et al., 2020): on SAC for continuous actions, on DQN for discrete ones."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from canter import objectives, training
from canter.training import Actor, Algorithm, Dataset, OfflineSettings, SoftSettings, setting


@dataclass(frozen=True, kw_only=True)
class CQLSettings(OfflineSettings, SoftSettings):
    """The settings of `CQL`."""

    lr_schedule: Literal["constant", "linear"] = "linear"
    min_q_weight: float = setting(
        1.0, "weight of the penalty on the values of actions that the data lacks", at_least=0
    )
    temperature: float = setting(1.0, "of the penalty's soft maximum over continuous actions", above=0)
    num_random: int = setting(
        10, "continuous actions that the penalty draws from each of its three proposals", at_least=1
    )
    lagrange_thresh: float | None = setting(
        None, "for continuous actions, learn the penalty's weight so as to hold it at this level"
    )
    cloning_updates: int = setting(
        0, "first updates in which a continuous actor only clones the data", at_least=0
    )
    deterministic_backup: bool = setting(True, "leave the entropy bonus out of the critics' targets")

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        defaults = super().defaults_for(interface)
        return (
            defaults | {"num_random": 2} if "hidden" in defaults else defaults
        )  # A small task needs fewer of both.


class CQL(Algorithm):
    """Pushes down the values of actions that the data lacks. For discrete actions, the actor is the critic."""

    Settings, Experience, actions = CQLSettings, Dataset, ("discrete", "continuous")

    def __init__(self, settings: CQLSettings, experience: Dataset) -> None:
        super().__init__(settings, experience)
        self.actor, discrete = self.make_actor(settings, experience.interface), experience.interface.discrete
        self.critics: Any = None if discrete else training.Critics(settings, self.actor, settings.num_critics)
        self.loss = training.Loss(self.make_loss(), settings.device)
        base, groups = self.loss.base, {}
        if not discrete:
            groups["actor"] = self.actor.head_parameters(), settings.actor_lr
            groups["alpha"] = [base.log_alpha], settings.alpha_lr
            groups["alpha_prime"] = [base.log_alpha_prime] if base.with_lagrange else [], None
        self.learner = training.Learner(
            self, self._terms, groups=groups, targets=objectives.SoftUpdate(base, tau=settings.tau)
        )

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(
            settings,
            interface,
            training.QValueHead(epsilon=0.01) if interface.discrete else training.SquashedHead(),
        )

    def make_loss(self) -> Any:
        settings = self.settings
        if self.experience.interface.discrete:
            options = {
                "loss_function": settings.loss_function,
                "double_dqn": True,
                "action_space": "categorical",
            }
            return objectives.DiscreteCQLLoss(self.actor.module(), **options).make_value_estimator(
                gamma=settings.gamma
            )
        return objectives.CQLLoss(
            self.actor.module(trains_torso=False),
            self.critics.module(),
            temperature=settings.temperature,
            min_q_weight=settings.min_q_weight,
            num_random=settings.num_random,
            deterministic_backup=settings.deterministic_backup,
            with_lagrange=settings.lagrange_thresh is not None,
            lagrange_thresh=settings.lagrange_thresh or 0.0,
            **settings.loss_options(),
        ).make_value_estimator(gamma=settings.gamma)

    def advance(self) -> dict[str, float]:
        self.learner.step(self.experience.sample(), self.updates < self.settings.cloning_updates)
        return self.learner.figures()

    def _terms(self, batch: Any, clones: bool) -> dict[str, Tensor]:
        terms = self.loss(batch)
        if self.critics is None:
            return terms | {"loss_cql": self.settings.min_q_weight * terms["loss_cql"]}
        cloning = terms.pop("loss_actor_bc")
        return terms | {"loss_actor": cloning} if clones else terms
