"""Deep Q-learning (Mnih et al., 2015), with double and dueling forms, priorities and n-step returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tensordict.nn import TensorDictSequential

from canter.algorithms.common.interface import Interface
from canter.algorithms.common.off_policy import OffPolicy, OffPolicySettings
from canter.algorithms.common.off_policy_actors import QActor
from canter.algorithms.common.options import setting
from canter.algorithms.common.replay_learner import Gradients
from canter.core.record import Record
from canter.fused.acting import epsilon_greedy
from canter.fused.q_learning import FusedQLearning
from canter.objectives import DQNLoss

_SHARE_THAT_EXPLORES = 0.2


@dataclass(frozen=True, kw_only=True)
class DQNSettings(OffPolicySettings):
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


class DQN(OffPolicy):
    Settings = DQNSettings
    settings: DQNSettings

    @classmethod
    def make_actor(cls, settings: DQNSettings, interface: Interface, network: Any) -> QActor:
        return QActor(interface, settings, network)

    @classmethod
    def defaults_for(cls, interface: Interface, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().defaults_for(interface, given)
        if interface.features.image_scales:
            defaults["hidden"] = ()
        if interface.atari:
            defaults |= {
                "lr_schedule": "constant",
                "adam_eps": 1.5e-4,
                "target_every": 2000,
                "final_epsilon": 0.01,
            }
        return defaults

    def make_loss(self) -> DQNLoss:
        return DQNLoss(
            TensorDictSequential(*self.actor.trunk(), self.actor.head_module()),
            loss_function=self.settings.loss_function,
            double_dqn=self.settings.double,
            action_space="categorical",
        )

    def make_optimizers(self) -> None:
        self.add_optimizer("critic", self.actor.parameters(), self.settings.lr)

    def fused_gradients(self) -> Gradients:
        head, settings = self.actor.head, self.settings
        return FusedQLearning(
            head,
            self.target_of(head),
            settings.gamma,
            settings.loss_function,
            double=settings.double,
            dueling=settings.dueling,
        )

    def epsilon(self) -> float:
        settings = self.settings
        share = min(self.frames / (settings.epsilon_frames or _SHARE_THAT_EXPLORES * self.total_frames), 1.0)
        return (1 - share) * settings.initial_epsilon + share * settings.final_epsilon

    def next_batch(self) -> Record:
        self._epsilon = self.epsilon()
        return super().next_batch()

    def explore(self, output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        scores = output[:, :-1] if self.settings.dueling else output
        return epsilon_greedy(scores, mask, self._epsilon, self.rng)

    def latest_figures(self) -> dict[str, float]:
        return super().latest_figures() | {"epsilon": self.epsilon()}
