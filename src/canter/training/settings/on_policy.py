"""The settings of algorithms that learn from each rollout and then drop it."""

from dataclasses import dataclass
from typing import Any, Literal

from canter.core.options import setting
from canter.training.settings.base import EnvSettings


@dataclass(frozen=True, kw_only=True)
class _PolicyGradientSettings(EnvSettings):
    num_envs: int = 16
    adam_eps: float = 1e-5
    max_grad_norm: float | None = 0.5
    rollout_steps: int = setting(128, "steps of each env in a batch", at_least=1)
    normalize_advantage: bool = setting(True, "standardise the advantages of each update")
    initial_log_std: float = setting(
        0.0, "first log deviation of actions, whose range is ±1", at_least=-10, at_most=5
    )

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        defaults = super().defaults_for(interface)
        return defaults | {"hidden": (), "num_envs": 8} if interface.has_images else defaults


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(_PolicyGradientSettings):
    """For a policy gradient."""

    recurrent: bool = setting(False, "give the networks a GRU, for envs that need memory")
    memory_size: int = setting(64, "width of the GRU", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ClipSettings(_PolicyGradientSettings):
    """For several epochs of a clipped objective, as in PPO and MAPPO."""

    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    minibatch_size: int = setting(256, "steps in one update", at_least=1)
    epochs: int = setting(10, "passes over each batch", at_least=1)
    gae_lambda: float = setting(0.95, "lambda of the advantage estimate", at_least=0, at_most=1)
    clip_epsilon: float = setting(0.2, "how far the ratio of probabilities may move from 1", above=0)
    entropy_coeff: float = setting(0.0, "weight of the entropy bonus", at_least=0)
    critic_coeff: float = setting(0.5, "weight of the critic's loss", at_least=0)
