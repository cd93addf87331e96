"""An actor and critics of its actions that learn from replayed steps, with or without an entropy bonus."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from canter.algorithms.common.actors import ActorNetwork, CategoricalActor
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.networks import make_head
from canter.algorithms.common.off_policy_actors import TanhNormalActor
from canter.algorithms.common.options import setting
from canter.algorithms.common.replay_learner import Gradients, ReplayLearner, ReplaySettings
from canter.fused.actor_critic import FusedActorCritic
from canter.modules import ValueOperator


@dataclass(frozen=True, kw_only=True)
class ActorCriticSettings(ReplaySettings):
    actor_lr: float | None = setting(None, "the actor's learning rate; by default --lr", above=0)


@dataclass(frozen=True, kw_only=True)
class SoftSettings(ActorCriticSettings):
    num_critics: int = setting(2, "how many critics to train", at_least=1, at_most=100)
    alpha: float = setting(
        0.1, "first weight of the entropy, beside the rewards as they are learned", above=0
    )
    fixed_alpha: bool = setting(False, "keep --alpha, and do not tune it towards the target entropy")
    alpha_lr: float | None = setting(None, "learning rate of log α; by default --lr", above=0)
    target_entropy: float | None = setting(
        None, "entropy to hold the policy at; by default minus the number of continuous actions"
    )


class ActorCritic(ReplayLearner):
    """A critic values one continuous action, or all discrete ones at once.

    Where there is a torso, all share it and only the critics train it (Yarats et al., 2021).
    """

    @property
    def num_critics(self) -> int:
        return self.settings.num_critics

    @classmethod
    def blas_threads(cls, settings: Any, interface: Interface) -> int:
        return settings.threads if interface.actions.discrete else max(settings.threads // 2, 1)

    @abstractmethod
    def make_actor_critic_loss(self, policy: Any, critics: list[Any]) -> Any:
        """The loss on these TensorDict modules. `on_trunk` makes such a module of any further head."""

    def make_loss(self) -> Any:
        actor, actions, settings = self.actor, self.task.interface.actions, self.settings
        inputs, outputs = (actor.width, actions.size) if actions.discrete else (actor.width + actions.size, 1)
        self.critics = [
            make_head(inputs, outputs, settings).to(settings.device) for _ in range(self.num_critics)
        ]
        self.networks.update({f"critic_{index}": critic for index, critic in enumerate(self.critics)})
        self._trunk = actor.trunk()
        policy = actor.head_module()
        if self._trunk:
            detach = TensorDictModule(_Detach(), [actor.head_key], [actor.head_key])
            policy = TensorDictSequential(*self._trunk, detach, policy)
        keys = ([actor.head_key], ["action_value"]) if actions.discrete else ([actor.head_key, "action"],)
        return self.make_actor_critic_loss(
            policy, [self.on_trunk(ValueOperator(critic, *keys)) for critic in self.critics]
        )

    def on_trunk(self, head: TensorDictModule) -> Any:
        return TensorDictSequential(*self._trunk, head) if self._trunk else head

    def make_optimizers(self) -> None:
        settings = self.settings
        self.add_optimizer("critic", nn.ModuleList([*self._trunk, *self.critics]).parameters(), settings.lr)
        self.add_optimizer("actor", self.actor.head.parameters(), settings.actor_lr or settings.lr)

    def fuse(self, policy: Any, **options: Any) -> Gradients:
        """The fused gradient on these critics, for one of the policies of `canter.fused.squashing`."""
        targets = [self.target_of(critic) for critic in self.critics]
        settings = self.settings
        options["two_threads"] = settings.threads > 1
        return FusedActorCritic(
            policy, self.critics, targets, settings.gamma, settings.loss_function, **options
        )


class SoftActorCritic(ActorCritic):
    """The actor is stochastic, and the weight α of its entropy is learned too."""

    @classmethod
    def make_actor(cls, settings: Any, interface: Interface, network: Any) -> ActorNetwork:
        kind = CategoricalActor if interface.actions.discrete else TanhNormalActor
        return kind(interface, settings, network)

    def soft_options(self) -> dict[str, Any]:
        """The arguments that every maximum-entropy loss takes."""
        settings = self.settings
        return {
            "loss_function": settings.loss_function,
            "alpha_init": settings.alpha,
            "min_alpha": None,
            "max_alpha": None,
            "target_entropy": "auto" if settings.target_entropy is None else settings.target_entropy,
        }

    def make_optimizers(self) -> None:
        super().make_optimizers()
        settings, log_alpha = self.settings, self.loss.log_alpha.requires_grad_(not self.settings.fixed_alpha)
        self.networks["log_alpha"] = nn.ParameterList([log_alpha])
        if not settings.fixed_alpha:
            unclipped = replace(settings, max_grad_norm=None)
            self.add_optimizer("alpha", [log_alpha], settings.alpha_lr or settings.lr, unclipped)

    def start_from(self, state: dict[str, Any]) -> None:
        super().start_from(state)
        if self.settings.fixed_alpha:
            with torch.no_grad():
                self.loss.log_alpha.fill_(math.log(self.settings.alpha))


class _Detach(nn.Module):
    def forward(self, encoded: Tensor) -> Tensor:
        return encoded.detach()
