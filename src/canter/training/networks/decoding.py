"""The logits of a causal language model after prompts of different lengths, with its cache or without."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import UsageError

Tokens = tuple[int, ...]

# Other layers of a cache hold a recurrent state, which they change in place and autograd cannot go back through.
_KEYS_AND_VALUES = ("DynamicLayer", "DynamicSlidingWindowLayer")
_TRIAL_PROMPTS, _TRIAL_TOKENS = [(1,), (2, 3, 1)], [[2, 3], [1, 2]]
_MOST_ROUNDING = 0.01  # Of a log-probability.


class CachedReader:
    """Pads on the left and keeps keys and values. A prompt that several rows share is computed once."""

    def __init__(self, model: Any, prompts: Sequence[Tokens]) -> None:
        self._model, self._prompts = model, prompts
        self.cache: Any = None

    def first_logits(self) -> Tensor:
        """`[rows, 1, vocabulary]`, for each row's first token."""
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(self._prompts))}
        width, device = max(map(len, places)), self._model.device
        padded = torch.tensor([(-1,) * (width - len(prompt)) + prompt for prompt in places], device=device)
        self._seen = (padded >= 0).long()
        output = self._forward(padded.clamp(min=0), **_keeping(self._model, 1))
        self.cache, rows = output.cache, padded.new_tensor([places[prompt] for prompt in self._prompts])
        self.keep(rows)
        return output.logits[:, -1:].index_select(0, rows)

    def logits_after(self, tokens: Tensor) -> Tensor:
        """Those that follow each of `[rows, count]` further tokens."""
        self._seen = torch.cat([self._seen, torch.ones_like(tokens)], 1)
        return self._forward(tokens).logits

    def all_logits(self, tokens: Tensor) -> Tensor:
        """`first_logits` and then `logits_after`, joined."""
        first = self.first_logits()
        return torch.cat([first, self.logits_after(tokens)], 1) if tokens.shape[1] else first

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self._seen = self._seen[rows]

    def _forward(self, tokens: Tensor, **options: Any) -> Any:
        positions = (self._seen.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        options |= {"attention_mask": self._seen, "position_ids": positions}
        return self._model(tokens, cache=self.cache, use_cache=True, **options)


class WholeReader:
    """Reads each row from its start every time. Padding goes on the right, where it can change nothing."""

    def __init__(self, model: Any, prompts: Sequence[Tokens]) -> None:
        self._model, self._rows = model, list(prompts)

    def first_logits(self) -> Tensor:
        return self._last_logits(1)

    def logits_after(self, tokens: Tensor) -> Tensor:
        self._append(tokens)
        return self._last_logits(tokens.shape[1])

    def all_logits(self, tokens: Tensor) -> Tensor:
        self._append(tokens)
        return self._last_logits(tokens.shape[1] + 1)

    def keep(self, rows: Tensor) -> None:
        self._rows = [self._rows[row] for row in rows.tolist()]

    def _append(self, tokens: Tensor) -> None:
        self._rows = [(*row, *more) for row, more in zip(self._rows, tokens.tolist(), strict=True)]

    def _last_logits(self, count: int) -> Tensor:
        lengths = [len(row) for row in self._rows]
        width = max(lengths)
        padded = torch.tensor(
            [row + (0,) * (width - len(row)) for row in self._rows], device=self._model.device
        )
        options = _keeping(self._model, width - min(lengths) + count)
        logits = self._model(
            padded, attention_mask=torch.ones_like(padded), use_cache=False, **options
        ).logits
        # Counted from the end, since the model may have left out the first ones.
        places = padded.new_tensor([range(length - count - width, length - width) for length in lengths])
        return logits[torch.arange(len(lengths), device=places.device)[:, None], places]


@torch.no_grad()
def reader_for(model: Any) -> type[CachedReader | WholeReader]:
    """The cached one where a trial shows that it gives what the model gives for whole sequences."""
    tokens = torch.tensor(_TRIAL_TOKENS, device=model.device)
    try:
        whole = WholeReader(model, _TRIAL_PROMPTS).all_logits(tokens)
        alone = WholeReader(model, _TRIAL_PROMPTS[:1]).first_logits()
    except Exception as error:  # Each architecture has errors of its own.
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"{type(model).__name__} cannot read plain tokens ({cause}). Choose another --model."
        ) from error
    if not _agree(alone, whole[:1, :1]):
        raise UsageError(f"{type(model).__name__} is not a decoder. Choose a causal model as --model.")
    try:
        cached = CachedReader(model, _TRIAL_PROMPTS)
        fits = _agree(cached.all_logits(tokens), whole)
        fits &= all(type(layer).__name__ in _KEYS_AND_VALUES for layer in cached.cache.layers)
    except Exception:
        return WholeReader
    return CachedReader if fits else WholeReader


def _agree(logits: Tensor, others: Tensor) -> bool:
    return not ((logits.log_softmax(-1) - others.log_softmax(-1)).abs() > _MOST_ROUNDING).any()


def _keeping(model: Any, count: int) -> dict[str, int]:
    """The option that spares the model all logits but the last `count`, if it has one."""
    return (
        {"logits_to_keep": count} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    )
