"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from canter import objectives, training
from canter.training import Actor, Algorithm, ClipSettings, Envs, OnPolicySettings, UsageError, setting


@dataclass(frozen=True, kw_only=True)
class PPOSettings(ClipSettings, OnPolicySettings):
    """The settings of `PPO`."""

    clip_schedule: Literal["constant", "linear"] = setting("constant", "linear falls to 0 over the run")
    target_kl: float | None = setting(
        None, "end a batch's epochs once the policy is 1.5 times this KL from the one that acted", above=0
    )
    sequence_length: int = setting(
        32, "with --recurrent, the most steps that a gradient goes back", at_least=1
    )

    @classmethod
    def defaults_for(cls, interface: Any) -> dict[str, Any]:
        defaults = super().defaults_for(interface)
        if interface.discrete:
            defaults["entropy_coeff"] = 0.01
        if interface.has_images:
            defaults |= {"epochs": 4, "lr": 5e-4}
        return defaults | {"lr": 2.5e-4, "clip_epsilon": 0.1} if interface.atari else defaults

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        batch = self.num_envs * self.rollout_steps
        if given.get("minibatch_size", 0) > batch:
            raise UsageError(
                f"--minibatch-size {self.minibatch_size} is more than the {batch} steps of a batch. "
                "Lower it, or raise --num-envs or --rollout-steps."
            )
        return replace(self, minibatch_size=min(self.minibatch_size, batch))


class PPO(Algorithm):
    """Makes several passes over each rollout, with a clipped ratio that keeps the policy near the one that acted."""

    Settings = PPOSettings
    actions = (*Algorithm.actions, "multi-part")

    def __init__(self, settings: PPOSettings, experience: Envs) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.critic = training.Critic(settings, self.actor, orthogonal=True)
        self.loss = training.Loss(self.make_loss(), settings.device)
        self.learner = training.Learner(self, self.loss)
        self.advantages = training.Advantages(self.critic, settings.gamma, settings.gae_lambda)
        experience.follow(self.actor, settings.rollout_steps)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> Actor:
        return Actor(settings, interface, training.policy_head(settings, interface), orthogonal=True)

    def make_loss(self) -> Any:
        return objectives.ClipPPOLoss(
            self.actor.module(),
            self.critic.module(),
            clip_epsilon=self.settings.clip_epsilon,
            entropy_coeff=self.settings.entropy_coeff,
            critic_coeff=self.settings.critic_coeff,
            loss_critic_type="l2",
            log_explained_variance=False,
        )

    def advance(self) -> dict[str, float]:
        settings, envs = self.settings, self.experience
        batch = self.advantages(envs.collect())
        if settings.clip_schedule == "linear":
            self.loss.base.clip_epsilon = settings.clip_epsilon * self.schedule("linear")
        for rows in training.minibatches(
            envs, batch, settings.minibatch_size, settings.epochs, settings.sequence_length
        ):
            self.learner.step(rows)
            if settings.target_kl and self._divergence() > 1.5 * settings.target_kl:
                break
        return self.learner.figures() | {"explained_variance": self.advantages.explained_variance}

    def _divergence(self) -> float:
        """KL(old ‖ new) on the last minibatch, as the mean of ρ − 1 − log ρ (Schulman, 2020)."""
        figures = self.learner.latest()
        if not {"mean_ratio", "kl_approx"} <= figures.keys():
            raise UsageError(
                "--target-kl needs a loss that gives mean_ratio and kl_approx, as ClipPPOLoss does."
            )
        return figures["mean_ratio"] - 1 + figures["kl_approx"]
