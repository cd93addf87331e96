"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from canter.algorithms.common.interface import Interface
from canter.algorithms.common.on_policy import OnPolicy, OnPolicySettings
from canter.algorithms.common.options import setting
from canter.algorithms.common.policy_gradient import PolicyGradientSettings
from canter.core.errors import UsageError
from canter.core.record import Record
from canter.objectives import ClipPPOLoss

FIGURES = ("loss_objective", "loss_critic", "entropy", "kl_approx", "clip_fraction", "grad_norm")


@dataclass(frozen=True, kw_only=True)
class ClipSettings(PolicyGradientSettings):
    """Those that MAPPO has too."""

    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    minibatch_size: int = setting(256, "steps in one update", at_least=1)
    epochs: int = setting(10, "passes over each batch", at_least=1)
    gae_lambda: float = setting(0.95, "λ of the advantage estimate", at_least=0, at_most=1)
    clip_epsilon: float = setting(0.2, "how far the ratio of probabilities may move from 1", above=0)
    entropy_coeff: float = setting(0.0, "weight of the entropy bonus", at_least=0)
    critic_coeff: float = setting(0.5, "weight of the critic's loss", at_least=0)


@dataclass(frozen=True, kw_only=True)
class PPOSettings(ClipSettings, OnPolicySettings):
    clip_schedule: Literal["constant", "linear"] = setting("constant", "linear falls to 0 over the run")
    sequence_length: int = setting(
        32, "with --recurrent, the most steps that a gradient goes back", at_least=1
    )


class PPO(OnPolicy):
    Settings = PPOSettings
    settings: PPOSettings

    @classmethod
    def defaults_for(cls, interface: Interface, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().defaults_for(interface, given)
        if interface.actions.discrete:
            defaults["entropy_coeff"] = 0.01
        if interface.features.image_scales:
            defaults |= {"epochs": 4, "lr": 5e-4}
        if interface.atari:
            defaults |= {"lr": 2.5e-4, "clip_epsilon": 0.1}
        return defaults

    @classmethod
    def reconciled(cls, settings: PPOSettings, given: Mapping[str, Any]) -> PPOSettings:
        batch = settings.num_envs * settings.rollout_steps
        if given.get("minibatch_size", 0) > batch:
            raise UsageError(
                f"--minibatch-size {settings.minibatch_size} is more than the {batch} steps of a batch. "
                "Lower it, or raise --num-envs or --rollout-steps."
            )
        return replace(settings, minibatch_size=min(settings.minibatch_size, batch))

    @classmethod
    def rows_per_update(cls, settings: PPOSettings) -> int:
        return settings.minibatch_size

    def make_loss(self, policy: Any, critic: Any) -> ClipPPOLoss:
        return clipped_loss(self.settings, policy, critic)

    def fused_options(self) -> dict[str, Any]:
        return clip_options(self.settings)

    def update(self, batch: Record) -> dict[str, float]:
        settings = self.settings
        self.learner.objective.clip_epsilon = self.schedule(
            settings.clip_epsilon, settings.clip_schedule, self._frames_before
        )
        steps_per_row = (
            _largest_divisor(settings.rollout_steps, settings.sequence_length) if settings.recurrent else 1
        )
        columns = self.with_advantages(batch, settings.gae_lambda, steps_per_row)
        count = len(columns["advantage"])
        # Minibatches are made equal in size, so that no update rests on a few rows that were left over.
        parts = min(math.ceil(self.ranks.size * count * steps_per_row / settings.minibatch_size), count)
        steps = []
        for _ in range(settings.epochs):
            order = self.rng.permutation(count)
            minibatches = [order[i * count // parts : (i + 1) * count // parts] for i in range(parts)]
            is_shared = settings.normalize_advantage and self.ranks.size > 1
            ready = self.standardized(columns, minibatches, unbiased=True) if is_shared else columns
            steps += [self.step(ready, rows) for rows in minibatches]
        return self.summarize(steps, FIGURES)


def clip_options(settings: ClipSettings) -> dict[str, Any]:
    names = ("clip_epsilon", "entropy_coeff", "critic_coeff", "normalize_advantage")
    return {name: getattr(settings, name) for name in names}


def clipped_loss(settings: ClipSettings, policy: Any, critic: Any) -> ClipPPOLoss:
    options = clip_options(settings)
    return ClipPPOLoss(policy, critic, loss_critic_type="l2", log_explained_variance=False, **options)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, min(limit, number) + 1) if number % divisor == 0)
