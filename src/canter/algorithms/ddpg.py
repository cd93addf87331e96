"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.algorithms.common.actor_critic import ActorCritic, ActorCriticSettings
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.off_policy import OffPolicy, OffPolicySettings
from canter.algorithms.common.off_policy_actors import TanhActor
from canter.algorithms.common.options import setting
from canter.algorithms.common.replay_learner import Gradients
from canter.algorithms.common.task import Task
from canter.fused.squashing import TanhPolicy
from canter.objectives import DDPGLoss


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(OffPolicySettings, ActorCriticSettings):
    exploration_noise: float = setting(
        0.1, "deviation of the noise on actions, whose range is ±1", at_least=0
    )
    noise_theta: float = setting(
        1.0, "share of the noise that fades in a step; below 1 it is Ornstein-Uhlenbeck's", above=0, at_most=1
    )


class DDPG(OffPolicy, ActorCritic):
    Settings = DDPGSettings

    def __init__(self, settings: DDPGSettings, task: Task, network: Any) -> None:
        super().__init__(settings, task, network)
        self._noise = np.zeros((task.rows, task.interface.actions.size), np.float32)

    @classmethod
    def make_actor(cls, settings: DDPGSettings, interface: Interface, network: Any) -> TanhActor:
        return TanhActor(interface, settings, network)

    @property
    def num_critics(self) -> int:
        return 1

    def make_actor_critic_loss(self, policy: Any, critics: list[Any]) -> Any:
        return DDPGLoss(policy, critics[0], loss_function=self.settings.loss_function, delay_actor=True)

    def terms(self, batch: Any, trains_actor: bool) -> dict[str, Any]:
        terms = self.loss(batch)
        return {"loss_actor": terms["loss_actor"], "loss_qvalue": terms["loss_value"]}

    def fused_gradients(self) -> Gradients:
        return self.fuse(TanhPolicy(self.actor.head, self.target_of(self.actor.head)), judges="first")

    def explore(self, output: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        fresh = self.settings.exploration_noise * self.rng.standard_normal(output.shape, np.float32)
        self._noise = (1 - self.settings.noise_theta) * self._noise + fresh
        return (np.tanh(output) + self._noise).clip(-1, 1)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"noise": self._noise}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        self._noise = np.array(state["noise"])
        return super().load_state_dict(state)
