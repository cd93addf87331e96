"""A Hugging Face causal language model as a policy: it writes completions, and gives their log-probabilities."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError, import_extra
from canter.training.networks.chats import chat_text
from canter.training.networks.decoding import Tokens, reader_for

Prompt = str | list[dict[str, Any]]  # Text, or the messages of a chat.

_MODEL_FILES = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model"]  # Neither code nor pickles.
# A config could otherwise name kernels on the hub, which are code.
_OWN_KERNELS = {"attn_implementation": None, "experts_implementation": None}
_NEVER_SHARD = 2**60  # One file of weights can be replaced atomically.


class Completions(NamedTuple):
    """`[rows, tokens]` each. The mask takes in a row's stop token, and nothing after it."""

    tokens: Tensor
    mask: Tensor
    log_probs: Tensor


class TextInterface:
    """From prompts to tokens, and from tokens to text."""

    def __init__(self, tokenizer: Any, model: Any, chat_template: bool) -> None:
        self.tokenizer, self.chats = tokenizer, chat_template and bool(tokenizer.chat_template)
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        stops = model.generation_config.eos_token_id
        self.stops = sorted(
            {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None}
        )

    def to_json(self) -> dict[str, Any]:
        return {}  # The tokenizer is saved with the model.

    def encode(self, prompt: Prompt, max_new_tokens: int) -> Tokens:
        if self.chats:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            prompt = chat_text(self.tokenizer, messages)
        elif not isinstance(prompt, str):
            raise UsageError("Messages need a chat template, and this run has none. Give the prompt as text.")
        tokens = tuple(self.tokenizer.encode(prompt, add_special_tokens=not self.chats))
        if not tokens:
            raise UsageError("The tokenizer makes no tokens of the prompt. Check that --model has its files.")
        if self.context and len(tokens) + max_new_tokens > self.context:
            raise UsageError(
                f"The prompt's {len(tokens)} tokens and {max_new_tokens} new ones exceed the model's "
                f"{self.context}. Shorten it, or lower --max-new-tokens."
            )
        return tokens

    def decode(self, completions: Completions) -> list[str]:
        rows = (tokens[mask].tolist() for tokens, mask in zip(*completions[:2], strict=True))
        return [
            self.tokenizer.decode(row[:-1] if row[-1] in self.stops else row, skip_special_tokens=True)
            for row in rows
        ]


class LanguageModel(nn.Module):
    """`model` is the transformers module. It stays in eval mode, so that dropout never parts sampling from training."""

    def __init__(self, name: str, chat_template: bool) -> None:
        super().__init__()
        self.model, tokenizer = _from_pretrained(name)
        self.interface = TextInterface(tokenizer, self.model, chat_template)
        self.eval()
        self._reader = reader_for(self.model)

    def save_pretrained(self, folder: Path) -> None:
        with _without_progress_bars():
            self.model.save_pretrained(folder, max_shard_size=_NEVER_SHARD)
            self.interface.tokenizer.save_pretrained(folder)

    def write(
        self, prompts: Sequence[Tokens], max_new_tokens: int, temperature: float, rows: int
    ) -> list[str]:
        """The text of one completion for each prompt, made `rows` at a time."""
        batches = (prompts[start : start + rows] for start in range(0, len(prompts), rows))
        sampled = (self.sample(batch, max_new_tokens, temperature) for batch in batches)
        return [text for completions in sampled for text in self.interface.decode(completions)]

    @torch.no_grad()
    def sample(self, prompts: Sequence[Tokens], max_new_tokens: int, temperature: float) -> Completions:
        """Draw from softmax(logits / temperature) and nothing else; at 0, take the likeliest tokens.

        `generate` is not used: it applies the top-k, top-p and penalties of the model's generation config.
        """
        reader = self._reader(self.model, prompts)
        logits = reader.first_logits()
        tokens = logits.new_zeros((len(prompts), max_new_tokens), dtype=torch.long)
        mask, log_probs = torch.zeros_like(tokens, dtype=torch.bool), logits.new_zeros(tokens.shape)
        rows, stops = (
            torch.arange(len(prompts), device=tokens.device),
            tokens.new_tensor(self.interface.stops),
        )
        for step in range(max_new_tokens):
            scores = (logits[:, -1] / (temperature or 1)).log_softmax(-1)
            # A diverged model draws anything, and its NaN is reported from the loss.
            drawn = scores.exp().nan_to_num(1).multinomial(1) if temperature else scores.argmax(-1, True)
            tokens[rows, step], log_probs[rows, step] = drawn[:, 0], scores.gather(1, drawn)[:, 0]
            mask[rows, step] = True
            going = (~torch.isin(drawn[:, 0], stops)).nonzero()[:, 0]
            if not len(going) or step + 1 == max_new_tokens:
                break
            if len(going) < len(rows):
                reader.keep(going)
                rows, drawn = rows[going], drawn[going]
            logits = reader.logits_after(drawn)
        return Completions(tokens[:, : step + 1], mask[:, : step + 1], log_probs[:, : step + 1])

    def log_probs(self, prompts: Sequence[Tokens], tokens: Tensor, temperature: float) -> Tensor:
        """Of each of `[rows, tokens]` after its row's prompt. Padding on the right changes nothing before it."""
        logits = self._reader(self.model, prompts).all_logits(tokens[:, :-1])
        return (logits / temperature).log_softmax(-1).gather(2, tokens[..., None])[..., 0]


def _from_pretrained(name: str) -> tuple[Any, Any]:
    transformers, hub = import_extra("transformers", "llm"), import_extra("huggingface_hub", "llm")
    safely = {"trust_remote_code": False, "local_files_only": True}
    try:
        folder = name
        if not Path(name).is_dir():
            folder = hub.snapshot_download(name, allow_patterns=_MODEL_FILES, ignore_patterns="*/*")
        with _without_progress_bars():
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                **safely,
                **_OWN_KERNELS,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safely)
        if report["missing_keys"]:
            raise ValueError(f"it has no weight {min(report['missing_keys'])}")
    except Exception as error:  # The hub, safetensors and each architecture have errors of their own.
        raise UsageError(
            f"The model {name} cannot be loaded: {str(error).strip().partition(chr(10))[0].rstrip('.')}. Name a "
            "folder or a Hugging Face id of a causal language model with safetensors weights and no code of its own."
        ) from error
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # Sampling options without do_sample load, but transformers refuses to save them.
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=model.generation_config.eos_token_id
        )
    return model, tokenizer


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    logging = import_extra("transformers", "llm").logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
