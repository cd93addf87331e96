"""Implicit Q-learning (Kostrikov et al., 2022)."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from canter.algorithms.common.actor_critic import ActorCritic, ActorCriticSettings
from canter.algorithms.common.actors import ActorNetwork, CategoricalActor, GaussianActor
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.networks import make_head
from canter.algorithms.common.offline import Offline, OfflineSettings
from canter.algorithms.common.options import setting
from canter.modules import ValueOperator
from canter.objectives import IQLLoss


@dataclass(frozen=True, kw_only=True)
class IQLSettings(OfflineSettings, ActorCriticSettings):
    lr_schedule: Literal["constant", "linear"] = "linear"
    num_critics: int = setting(2, "how many critics to train", at_least=1, at_most=100)
    expectile: float = setting(
        0.7, "of the data's action values that V learns; nearer 1 is nearer the best", above=0, below=1
    )
    temperature: float = setting(
        3.0, "actions are cloned with weight exp(this × advantage); 0 is behaviour cloning", at_least=0
    )


class IQL(Offline, ActorCritic):
    Settings = IQLSettings
    settings: IQLSettings

    @classmethod
    def make_actor(cls, settings: IQLSettings, interface: Interface, network: Any) -> ActorNetwork:
        if interface.actions.discrete:
            return CategoricalActor(interface, settings, network)
        # Not squashed: through tanh, an action at its bound would have no density to clone.
        return GaussianActor(interface, settings, network, memory_size=0, initial_log_std=0.0)

    def make_actor_critic_loss(self, policy: Any, critics: list[Any]) -> IQLLoss:
        settings, key = self.settings, self.actor.head_key
        if self.task.interface.actions.discrete:
            critics = [
                self.on_trunk(ValueOperator(_ValueOfChoice(critic), [key, "action"]))
                for critic in self.critics
            ]
        self.networks["value"] = make_head(self.actor.width, 1, settings).to(settings.device)
        return IQLLoss(
            policy,
            critics,
            self.on_trunk(ValueOperator(self.networks["value"], [key])),
            temperature=settings.temperature,
            expectile=settings.expectile,
            loss_function=settings.loss_function,
        )

    def make_optimizers(self) -> None:
        settings, actor = self.settings, self.actor
        valuers = nn.ModuleList([*actor.trunk(), *self.critics, self.networks["value"]])
        self.add_optimizer("critic", valuers.parameters(), settings.lr)
        own = [*actor.head.parameters(), *actor.parameters(recurse=False)]
        self.add_optimizer("actor", own, settings.actor_lr or settings.lr)


class _ValueOfChoice(nn.Module):
    """Q(s, a) from a head that gives every action's value."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, encoded: Tensor, action: Tensor) -> Tensor:
        return self.head(encoded).gather(-1, action[..., None])
