"""A language model's completions of prompts, with their rewards."""

import collections
import copy
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter.core.archive import checksum
from canter.core.errors import UsageError
from canter.objectives.grpo import group_advantages
from canter.training.experience.base import Experience
from canter.training.networks.language_model import Completions, LanguageModel, Tokens


class Piece(NamedTuple):
    """A micro-batch. `advantages` is `[rows]`, and the other tensors `[rows, tokens]`."""

    prompts: list[Tokens]
    tokens: Tensor
    mask: Tensor
    sampled: Tensor
    reference: Tensor | None
    advantages: Tensor
    batch_tokens: int


class Prompts(Experience):
    """Goes through the training prompts, in a new order each time, and has `--model` complete each several times.

    Attributes:
        model: the language model. Its `log_probs(prompts, tokens, temperature)` carry gradients.
    """

    _unit = "completion"

    def __init__(self, source: Any, model: LanguageModel, settings: Any) -> None:
        super().__init__(model.interface, settings)
        self._origin = {"model": checksum(dict(model.named_parameters())), "prompts": source.fingerprint}
        self._tokens = source.encode(model, source.training + source.held_out)  # Any misfit is refused now.
        self._source, self.model = source, model.to(settings.device)
        # Not saved: a resumed run loads it from --model again.
        self._reference: Any = (
            copy.deepcopy(model, {id(model.interface): model.interface}) if settings.kl_coef else None
        )
        self._pending: dict[str, list[float]] = collections.defaultdict(list)  # Each batch's figures.
        self._order, self._rows = (-1, np.arange(0)), settings.prompts_per_batch * settings.group_size

    def collect(self) -> list[Piece]:
        """The next completions, `--micro-batch` in a piece.

        A piece has the `prompts`, the `tokens` that were written, their `mask`, their log-probabilities as `sampled`
        and under the start model as `reference`, each row's `advantages` within its group, and `batch_tokens`,
        the count of tokens in all pieces.
        """
        settings, source, size = self._settings, self._source, self._settings.group_size
        if not self.frames and source.can_evaluate:
            start = source.evaluate(self.model, settings.eval_episodes, settings.seed)
            self._pending["start_return"].append(start["return"])
        rows = [self._row((self.frames + offset) // size) for offset in range(self._rows)]
        prompts = [self._tokens[row] for row in rows]
        completions = self.model.sample(prompts, settings.max_new_tokens, settings.temperature)
        texts = self.interface.decode(completions)
        scores = [source.reward(source.training[row], text) for row, text in zip(rows, texts, strict=True)]
        rewards = torch.tensor(scores, dtype=torch.float64).view(-1, size)
        tokens, mask, log_probs = (part.cpu() for part in completions)
        stopped = torch.isin(tokens, tokens.new_tensor(self.interface.stops)) & mask
        for name, values in {
            "return": rewards,
            "length": mask.sum(1),
            "truncated": ~stopped.any(1),
            "tied_groups": (rewards == rewards[:, :1]).all(1),
            "entropy": -log_probs[mask],
        }.items():
            self._pending[name].append(values.double().mean().item())
        self._count(len(rows))
        return self._pieces(prompts, completions, rewards)

    @torch.no_grad()
    def _pieces(self, prompts: list[Tokens], completions: Completions, rewards: Tensor) -> list[Piece]:
        settings, total, pieces = self._settings, int(completions.mask.sum()), []
        advantages = group_advantages(rewards).flatten().to(settings.device)
        for start in range(0, len(prompts), settings.micro_batch):
            rows = slice(start, start + settings.micro_batch)
            width = int(completions.mask[rows].sum(1).max())  # Without the padding that all of them have.
            tokens, mask, sampled = (part[rows, :width] for part in completions)
            reference = self._reference and self._reference.log_probs(
                prompts[rows], tokens, settings.temperature
            )
            pieces.append(Piece(prompts[rows], tokens, mask, sampled, reference, advantages[rows], total))
        return pieces

    def _row(self, drawn: int) -> int:
        epoch, place = divmod(drawn, count := len(self._source.training))
        if epoch != self._order[0]:
            self._order = epoch, np.random.default_rng([self._settings.seed, epoch]).permutation(count)
        return int(self._order[1][place])

    def _policy(self, algorithm: Any) -> LanguageModel:
        return self.model

    def _drain_figures(self) -> dict[str, float]:
        figures = {name: float(np.mean(values)) for name, values in self._pending.items()}
        figures["episodes"] = len(self._pending["return"]) * self._rows
        self._pending.clear()
        return figures

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"pending": self._pending, "origin": self._origin}

    def _restore(self, state: dict[str, Any]) -> None:
        if self._settings.kl_coef and state["origin"]["model"] != self._origin["model"]:
            raise UsageError(
                f"{self._settings.model} has changed since this run began, and the KL term needs it as it was. "
                "Put it back, or start a new run with --model RUN/model."
            )
        if state["origin"]["prompts"] != self._origin["prompts"]:
            warnings.warn(
                f"{self._source.name} has changed. Going on with its present prompts.", stacklevel=2
            )
        super()._restore(state)
        self._pending.update(state["pending"])
