from dataclasses import dataclass

from torch import nn

from canter.algorithms import PPO, PPOSettings


class AuxiliaryPPO(PPO):
    @dataclass(frozen=True, kw_only=True)
    class Settings(PPOSettings):
        aux_coeff: float = 0.1

    def make_loss(self):
        ppo, guess = super().make_loss(), nn.Linear(self.critic[-1].in_features, 1)

        def loss(batch):
            error = guess(self.critic[:-1](self.actor.features(batch))) - batch["next", "reward"]
            return ppo(batch).set("loss_aux", self.settings.aux_coeff * error.square().mean())

        return loss
