"""Twin delayed DDPG (Fujimoto et al., 2018)."""

from dataclasses import dataclass
from typing import Any

from canter.algorithms.common.options import setting
from canter.algorithms.common.replay_learner import Gradients
from canter.algorithms.ddpg import DDPG, DDPGSettings
from canter.fused.squashing import TanhPolicy
from canter.objectives import TD3Loss


@dataclass(frozen=True, kw_only=True)
class TD3Settings(DDPGSettings):
    target_every: int = 2
    num_critics: int = setting(2, "how many critics to train", at_least=1, at_most=100)
    policy_delay: int = setting(2, "updates of the critics for each of the actor", at_least=1)
    policy_noise: float = setting(0.2, "deviation of the noise on the target's action", at_least=0)
    noise_clip: float = setting(0.5, "limit of the noise on the target's action", at_least=0)


class TD3(DDPG):
    Settings = TD3Settings
    settings: TD3Settings

    @property
    def num_critics(self) -> int:
        return self.settings.num_critics

    @property
    def policy_delay(self) -> int:
        return self.settings.policy_delay

    def make_actor_critic_loss(self, policy: Any, critics: list[Any]) -> TD3Loss:
        settings = self.settings
        return TD3Loss(
            policy,
            critics,
            bounds=(-1.0, 1.0),
            policy_noise=settings.policy_noise,
            noise_clip=settings.noise_clip,
            loss_function=settings.loss_function,
        )

    def terms(self, batch: Any, trains_actor: bool) -> dict[str, Any]:
        if not trains_actor:
            return {"loss_qvalue": self.loss.value_loss(batch)[0]}
        terms = self.loss(batch)
        return {name: terms[name] for name in ("loss_actor", "loss_qvalue")}

    def fused_gradients(self) -> Gradients:
        head, settings = self.actor.head, self.settings
        smoothing = (settings.policy_noise, settings.noise_clip)
        return self.fuse(TanhPolicy(head, self.target_of(head), smoothing), judges="first")
