"""Conservative Q-learning (Kumar et al., 2020): on SAC for continuous actions, on DQN for discrete ones."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tensordict.nn import TensorDictSequential
from torch import nn

from canter.algorithms.common.actor_critic import SoftActorCritic, SoftSettings
from canter.algorithms.common.actors import ActorNetwork
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.off_policy_actors import QActor
from canter.algorithms.common.offline import Offline, OfflineSettings
from canter.algorithms.common.options import setting
from canter.core.record import Record
from canter.objectives import CQLLoss, DiscreteCQLLoss


@dataclass(frozen=True, kw_only=True)
class CQLSettings(OfflineSettings, SoftSettings):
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

    # What the actor of discrete actions reads.
    dueling: ClassVar[bool] = False
    final_epsilon: ClassVar[float] = 0.01


class CQL(Offline, SoftActorCritic):
    Settings = CQLSettings
    settings: CQLSettings
    _clones = False

    @classmethod
    def make_actor(cls, settings: CQLSettings, interface: Interface, network: Any) -> ActorNetwork:
        if interface.actions.discrete:
            return QActor(interface, settings, network)
        return super().make_actor(settings, interface, network)

    @classmethod
    def small_task_defaults(cls) -> dict[str, Any]:
        return super().small_task_defaults() | {"num_random": 2}

    @property
    def _discrete(self) -> bool:
        return self.task.interface.actions.discrete

    def make_loss(self) -> Any:
        if not self._discrete:
            return super().make_loss()
        return DiscreteCQLLoss(
            TensorDictSequential(*self.actor.trunk(), self.actor.head_module()),
            loss_function=self.settings.loss_function,
            double_dqn=True,
            action_space="categorical",
        )

    def make_actor_critic_loss(self, policy: Any, critics: list[Any]) -> CQLLoss:
        settings = self.settings
        return CQLLoss(
            policy,
            critics,
            temperature=settings.temperature,
            min_q_weight=settings.min_q_weight,
            num_random=settings.num_random,
            deterministic_backup=settings.deterministic_backup,
            with_lagrange=settings.lagrange_thresh is not None,
            lagrange_thresh=settings.lagrange_thresh or 0.0,
            **self.soft_options(),
        )

    def make_optimizers(self) -> None:
        if self._discrete:
            return self.add_optimizer("critic", self.actor.parameters(), self.settings.lr)
        super().make_optimizers()
        if self.loss.with_lagrange:
            self.networks["log_alpha_prime"] = nn.ParameterList([self.loss.log_alpha_prime])
            self.add_optimizer("alpha_prime", [self.loss.log_alpha_prime], self.settings.lr)

    def start_from(self, state: dict[str, Any]) -> None:
        if self._discrete:  # There is no α to fix.
            return Offline.start_from(self, state)
        super().start_from(state)

    def update(self, batch: Record) -> dict[str, float]:
        # A flag, since a compiled update that read the count would be compiled again at each.
        self._clones = self.updates < self.settings.cloning_updates
        return super().update(batch)

    def terms(self, batch: Any, trains_actor: bool) -> dict[str, Any]:
        terms = super().terms(batch, trains_actor)
        if self._discrete:
            return terms | {"loss_cql": self.settings.min_q_weight * terms["loss_cql"]}
        cloning = terms.pop("loss_actor_bc")
        return terms | {"loss_actor": cloning} if self._clones else terms
