"""Group relative policy optimisation: post-trains a language model on prompts and a reward."""

import collections
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from canter.algorithms.common.algorithm import Algorithm
from canter.algorithms.common.language_model import Completions, LanguageModel, Tokens
from canter.algorithms.common.learner import TorchAdam
from canter.algorithms.common.options import setting
from canter.algorithms.common.settings import RunSettings
from canter.core.errors import UsageError
from canter.objectives.grpo import group_advantages, grpo_sums

_MOST_ROUNDING = 0.01  # Of a token's log-probability, on average, between sampling and training.


@dataclass(frozen=True, kw_only=True)
class GRPOSettings(RunSettings):
    model: str | None = setting(
        None, "the Hugging Face id or the folder of a causal language model; required"
    )
    reward: str | None = setting(None, "module:callable that scores (prompt, completion, **fields); required")
    frames: int = setting(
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


class Groups(NamedTuple):
    """A row for each completion, with those of one prompt side by side. `rewards` is `[prompts, group_size]`."""

    prompts: list[Tokens]
    completions: Completions
    rewards: Tensor


class GRPO(Algorithm):
    """Its task has the `model`, and samples `Groups` from it."""

    Settings = GRPOSettings

    def __init__(self, settings: GRPOSettings, task: Any, network: Any) -> None:
        super().__init__(settings, task, network)
        self.model: LanguageModel = task.model
        # Not in `state_dict`: a resumed run loads it from --model again.
        self.reference = None
        if settings.kl_coef:
            self.reference = copy.deepcopy(self.model, {id(self.model.interface): self.model.interface})
        # By parameter, so that a checkpoint holds tied weights once.
        self.networks["model"] = nn.ParameterDict(
            {name.replace(".", "/"): weight for name, weight in self.model.model.named_parameters()}
        )
        self.parts["optimizer"] = self.optimizer = TorchAdam(self.model.parameters(), settings.lr, settings)

    @classmethod
    def make_policy(cls, settings: Any, interface: dict[str, Any], network: Any) -> nn.Module:
        return LanguageModel(interface["folder"], settings.chat_template)

    def policy(self) -> nn.Module:
        return self.model

    def next_batch(self) -> Any:
        return self.task.sample()

    def update(self, batch: Any) -> Mapping[str, float]:
        settings, count = self.settings, int(batch.completions.mask.sum())
        self.optimizer.lr = self.schedule(settings.lr, settings.lr_schedule, self.frames - len(batch.prompts))
        pieces = list(self._micro_batches(batch))
        figures: dict[str, float] = collections.defaultdict(float)
        for _ in range(settings.epochs):
            for prompts, (tokens, mask, sampled), reference, advantages in pieces:
                log_probs = self.model.log_probs(prompts, tokens, settings.temperature)
                if not self.updates:
                    _require_agreement(log_probs.detach()[mask], sampled[mask])
                sums = grpo_sums(log_probs, sampled, reference, advantages, mask, settings.clip)
                ((sums["loss_actor"] + settings.kl_coef * sums.get("kl", 0)) / count).backward()
                for name, total in sums.items():
                    figures[name] += total.item() / count / settings.epochs
            figures["grad_norm"] += self.optimizer.step().item() / settings.epochs
            self.optimizer.zero_grad()
            self.updates += 1
        return figures | {"lr": self.optimizer.lr}

    def _micro_batches(
        self, batch: Groups
    ) -> Iterator[tuple[list[Tokens], Completions, Tensor | None, Tensor]]:
        """Prompts, completions without the padding that all of them have, reference log-probabilities, advantages."""
        advantages = group_advantages(batch.rewards).flatten().to(self.settings.device)
        for start in range(0, len(batch.prompts), self.settings.micro_batch):
            rows = slice(start, start + self.settings.micro_batch)
            width = int(batch.completions.mask[rows].sum(1).max())
            prompts = batch.prompts[rows]
            piece = Completions(*(part[rows, :width] for part in batch.completions))
            reference = None
            if self.reference is not None:
                with torch.no_grad():
                    reference = self.reference.log_probs(prompts, piece.tokens, self.settings.temperature)
            yield prompts, piece, reference, advantages[rows]


def _require_agreement(trained: Tensor, sampled: Tensor) -> None:
    if (gap := (trained - sampled).abs().mean()) > _MOST_ROUNDING:
        raise UsageError(
            f"This model's log-probabilities differ by {gap:.2g} between one token at a time and all at once, "
            "so it would learn from wrong ones. Choose a --model of another architecture."
        )
