"""PQN (Gallici et al., 2024): Q-learning with layer norms in place of a replay buffer and a target network.

canter train examples.pqn:PQN CartPole-v1
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

import canter
from canter.objectives.value.functional import td_lambda_return_estimate
from canter.training import Actor, Algorithm, EnvSettings, Learner, Loss, QValueHead, minibatches, setting


@dataclass(frozen=True, kw_only=True)
class PQNSettings(EnvSettings):
    frames: int = 300_000
    num_envs: int = 32
    hidden: tuple[int, ...] = (128, 128)
    activation: Literal["tanh", "relu"] = "relu"
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    max_grad_norm: float | None = 10.0
    rollout_steps: int = setting(32, "steps of each env in a batch", at_least=1)
    minibatch_size: int = setting(128, "steps in one update", at_least=1)
    epochs: int = setting(4, "passes over each batch", at_least=1)
    lmbda: float = setting(0.65, "λ of the Q(λ) targets", at_least=0, at_most=1)
    final_epsilon: float = setting(0.05, "last chance of a random action", at_least=0, at_most=1)
    exploration: float = setting(0.3, "share of the run over which that chance falls from 1", above=0)


class PQN(Algorithm):
    """Q(λ) on short rollouts of many envs."""

    Settings = PQNSettings
    actions = ("discrete",)

    def __init__(self, settings, experience):
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.loss = Loss(self.make_loss(), settings.device)
        self.learner = Learner(self, self.loss)
        experience.follow(self.actor, settings.rollout_steps)

    @classmethod
    def make_actor(cls, settings, interface):
        return Actor(settings, interface, QValueHead(settings.final_epsilon), layer_norm=True)

    def make_loss(self):
        def loss(batch):
            values = self.actor.head(self.actor.features(batch))
            chosen = values.gather(-1, batch["action"][..., None])
            return {"loss": (chosen - batch["target"]).square().mean(), "value": chosen.mean()}

        return loss

    def advance(self):
        settings, envs = self.settings, self.experience
        share = min(envs.progress / settings.exploration, 1)
        epsilon = 1 + share * (settings.final_epsilon - 1)
        batch = envs.collect(epsilon=epsilon)

        next_values = self.actor.next_outputs(batch)
        if ("next", "action_mask") in batch:
            next_values = np.where(batch["next", "action_mask"], next_values, next_values.min())
        outcome = (batch["next", key] for key in ("reward", "done", "terminated"))
        best = next_values.max(-1, keepdims=True)
        batch["target"] = td_lambda_return_estimate(settings.gamma, settings.lmbda, best, *outcome)

        for rows in minibatches(envs, batch, settings.minibatch_size, settings.epochs):
            self.learner.step(rows)
        return self.learner.figures() | {"epsilon": epsilon}


if __name__ == "__main__":
    print(canter.train(PQN, "CartPole-v1").summary["return"])
