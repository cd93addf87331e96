"""AlphaZero (Silver et al., 2018): a network learns to say at once what a search with it finds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from canter.training import Algorithm, BoardPolicy, Learner, Loss, RunSettings, SelfPlay, setting

_WARMUP_UPDATES = 100  # Adam's first steps are all as long as the rate, whatever the gradient.
_ILLEGAL = -1e9  # A logit. With -inf, 0 · log 0 would be NaN.
_RULE_OF = dict.fromkeys(("considered_moves", "q_scale"), "gumbel")
_RULE_OF |= dict.fromkeys(("c_puct", "root_noise", "temperature"), "puct")


@dataclass(frozen=True, kw_only=True)
class AlphaZeroSettings(RunSettings):
    """The settings of `AlphaZero`."""

    frames: int | None = setting(None, "positions to search, in place of --minutes", at_least=1)
    minutes: float | None = setting(5.0, "how long to train, by the clock", above=0)
    lr: float = 3e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    max_grad_norm: float | None = 1.0
    eval_every: int | None = setting(
        None, "positions between ratings; by default a tenth of the run", at_least=1
    )
    eval_episodes: int = setting(48, "games in each rating, shared among the opponents", at_least=1)

    simulations: int = setting(
        32, "simulations for each move, in self-play and in ratings", at_least=1, at_most=10**6
    )
    rule: Literal["gumbel", "puct"] = setting("gumbel", "how the search chooses moves")
    considered_moves: int = setting(16, "gumbel: the moves that sequential halving starts from", at_least=1)
    q_scale: float = setting(0.2, "gumbel: how far values outweigh the prior in self-play", above=0)
    c_puct: float = setting(1.25, "puct: the weight of exploration", at_least=0)
    root_noise: float = setting(0.25, "puct: the share of noise in the root's prior", at_least=0, at_most=1)
    temperature: float = setting(1.0, "puct: self-play draws a move by visits^(1/temperature)", at_least=0)

    num_envs: int = setting(
        512, "games that are played side by side; 128 of a game in Python", at_least=1, at_most=2**20
    )
    workers: int | None = setting(
        None, "processes that play while this one learns; by default one a core", at_least=0, at_most=1024
    )
    rollout_steps: int = setting(16, "moves of each game in a round", at_least=1)
    opening_moves: int = setting(
        8, "a game of self-play starts with up to this many random moves", at_least=0, at_most=10**4
    )
    gamma: float = setting(1.0, "discount for each move", at_least=0, at_most=1)
    lmbda: float = setting(
        0.7, "0 learns the search's own value, and 1 the game's result", at_least=0, at_most=1
    )

    architecture: Literal["mlp", "conv"] = setting("mlp", "the kind of residual network")
    hidden: tuple[int, ...] = setting(
        (128, 128, 128), "the width, or channels, of each residual block", at_least=1
    )
    buffer_size: int = setting(300_000, "positions to keep for replay", at_least=1)
    batch_size: int = setting(512, "positions in an update", at_least=1)
    reuse: float = setting(6.0, "positions that are learned from for each new one", above=0)
    value_coef: float = setting(1.0, "weight of the value's loss", at_least=0)
    weight_decay: float = setting(0.01, "as in AdamW", at_least=0)

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        for name, rule in _RULE_OF.items():
            if rule != self.rule:
                self.refuse_changed([name], f"{{}} is for --rule {rule}, and this run uses {self.rule}.")
        return self


class AlphaZero(Algorithm):
    """In each round the workers play with the weights so far, while this process learns from earlier rounds."""

    Settings, Experience = AlphaZeroSettings, SelfPlay

    def __init__(self, settings: AlphaZeroSettings, experience: SelfPlay) -> None:
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface).to(settings.device)
        self.loss = Loss(self.make_loss(), settings.device)
        self.learner = Learner(self, self.loss, weight_decay=settings.weight_decay, warmup=_WARMUP_UPDATES)
        experience.follow(self.actor)

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> BoardPolicy:
        return BoardPolicy(settings, interface)

    def make_loss(self) -> Any:
        actor, value_coef = self.actor, self.settings.value_coef

        def loss(batch: Any) -> dict[str, Tensor]:
            """The cross-entropy to the search's policy over the legal moves, and the value's squared error."""
            logits, value = actor(batch["observation"])
            log_probs = torch.where(batch["legal"], logits, _ILLEGAL).log_softmax(-1)
            return {
                "loss_policy": -(batch["policy"] * log_probs).sum(-1).mean(),
                "loss_value": value_coef * (value - batch["value_target"]).square().mean(),
            }

        return loss

    def advance(self) -> dict[str, float]:
        games, is_first = self.experience, not self.experience.frames
        games.start()
        if not is_first:
            self._learn()
        games.finish()
        if is_first:
            self._learn()
        return self.learner.figures()

    def _learn(self) -> None:
        settings = self.settings
        for _ in range(
            math.ceil(settings.reuse * settings.num_envs * settings.rollout_steps / settings.batch_size)
        ):
            self.learner.step(self.experience.sample(settings.batch_size))
