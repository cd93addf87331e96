"""Group relative policy optimisation: post-trains a language model on prompts and a reward."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from canter.objectives import grpo_sums
from canter.training import Algorithm, Learner, Loss, Prompts, RunSettings, UsageError, setting

_MOST_ROUNDING = 0.01  # Of a token's log-probability, on average, between sampling and training.


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(RunSettings):
    """The settings of `GRPO`."""

    model: str | None = setting(
        None, "the Hugging Face id or the folder of a causal language model; required"
    )
    reward: str | None = setting(None, "module:callable that scores (prompt, completion, **fields); required")
    frames: int | None = setting(
        10_000, "completions to train on; the --*-every settings count them too", at_least=1
    )
    prompts_per_batch: int = setting(8, "prompts in one update", at_least=1, at_most=2**16)
    group_size: int = setting(8, "completions of each prompt, which are compared", at_least=2, at_most=2**16)
    micro_batch: int = setting(16, "completions in one backward pass; fewer need less memory", at_least=1)
    max_new_tokens: int = setting(64, "a completion is cut off after this many tokens", at_least=1)
    temperature: float = setting(1.0, "divides the logits, in sampling and in the loss alike", above=0)
    chat_template: bool = setting(True, "put prompts into the tokenizer's chat template, if it has one")
    epochs: int = setting(1, "updates on each batch", at_least=1)
    clip: float = setting(0.2, "how far a token's probability ratio may move from 1 over --epochs", above=0)
    kl_coef: float = setting(0.02, "weight of the KL from the start model; 0 keeps no copy of it", at_least=0)
    held_out: float = setting(0.1, "share of the prompts that is kept for evaluation", at_least=0, below=1)
    eval_episodes: int = setting(100, "held-out prompts in each evaluation, at most", at_least=1)
    device: str = setting("auto", "cpu, cuda, cuda:N or mps; auto takes a GPU if there is one")
    threads: int | None = setting(None, "CPU threads; by default one for each core", at_least=1, at_most=1024)
    lr: float = 1e-5
    max_grad_norm: float | None = 1.0

    def reconciled(self, given: Mapping[str, Any]) -> Self:
        if self.epochs == 1:
            self.refuse_changed(["clip"], "grpo cannot honour this {}: it needs --epochs above 1.")
        return self


class GRPO(Algorithm):
    """Makes the completions likelier that beat the others of their prompt, and stays near the start model.

    Its update is not captured: every batch has other lengths, and a model's products take all of the time.
    """

    Settings, Experience = GRPOSettings, Prompts

    def __init__(self, settings: GRPOSettings, experience: Prompts) -> None:
        super().__init__(settings, experience)
        self.actor = experience.model
        self.loss = Loss(self.make_loss(), settings.device)
        self.learner = Learner(self, self.loss)

    def make_loss(self) -> Any:
        """It is given one piece of `Prompts.collect` at a time, and its terms add up over the pieces."""
        settings = self.settings

        def loss(piece: Any) -> dict[str, Tensor]:
            log_probs = self.actor.log_probs(piece.prompts, piece.tokens, settings.temperature)
            if not self.updates:
                _require_agreement(log_probs.detach()[piece.mask], piece.sampled[piece.mask])
            sums = grpo_sums(
                log_probs, piece.sampled, piece.reference, piece.advantages, piece.mask, settings.clip
            )
            if "kl" in sums:
                sums["loss_kl"] = settings.kl_coef * sums["kl"]
            return {name: total / piece.batch_tokens for name, total in sums.items()}

        return loss

    def advance(self) -> dict[str, float]:
        pieces = self.experience.collect()
        for _ in range(self.settings.epochs):
            self.learner.accumulate(pieces)
        return self.learner.figures()


def _require_agreement(trained: Tensor, sampled: Tensor) -> None:
    if (gap := (trained - sampled).abs().mean()) > _MOST_ROUNDING:
        raise UsageError(
            f"This model's log-probabilities differ by {gap:.2g} between one token at a time and all at once, "
            "so it would learn from wrong ones. Choose a --model of another architecture."
        )
