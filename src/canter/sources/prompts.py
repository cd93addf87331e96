"""Prompts and a reward as what a run trains on."""

import dataclasses
import json
import math
import os
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from canter.core.errors import UsageError
from canter.core.options import flag
from canter.core.process_streams import private_streams
from canter.core.threads import usable_cores
from canter.sources.base import PYTHON_OBJECT, Needs, Source, summary
from canter.sources.machine import require_memory
from canter.sources.prompt_file import Line, Reward, read_prompts
from canter.sources.user_code import import_callable
from canter.training.experience.prompts import Prompts
from canter.training.networks.language_model import LanguageModel, Tokens

_LEAST_BYTES_PER_TOKEN = 100
_COPIES_OF_WEIGHTS = 5  # The model, its gradient, Adam's two moments, and the copy that is evaluated.


class PromptSource(Source):
    def __init__(self, name: str, settings: Any, reward: Any) -> None:
        self.name, self._settings, self._device = name, settings, "cpu"
        lines = read_prompts(name)
        self.reward = Reward(import_callable(reward) if isinstance(reward, str) else reward, lines)
        # By the prompt alone, so that neither a repeat, the seed nor the file's order lets one be on both sides.
        keys = [_hashed(line.prompt) for line in lines]
        distinct = sorted(set(keys))
        count = math.ceil(round(settings.held_out * len(distinct), 6))
        held_out = set(distinct[: count if settings.held_out == 1 else min(count, len(distinct) - 1)])
        self.held_out = [line for line, key in zip(lines, keys, strict=True) if key in held_out]
        self.training = [line for line, key in zip(lines, keys, strict=True) if key not in held_out]
        self.fingerprint = _hashed([line[1:] for line in self.training])

    @property
    def can_evaluate(self) -> bool:
        return bool(self.held_out)

    def wants_gpu(self, settings: Any) -> bool:
        return True

    def fitted(self, settings: Any) -> Any:
        if not settings.model:
            raise UsageError(
                "grpo needs --model: a folder, or an id such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        evaluates = settings.eval_every or settings.stop_at is not None
        for name, refused, remedy in (
            ("env_args", settings.env_args, "put what the reward needs into the lines of the file"),
            ("init_from", settings.init_from, "start from a run with --model RUN/model"),
            ("backend", settings.backend not in ("auto", "torch"), "it trains with the torch backend"),
            (
                "held_out",
                evaluates and not self.held_out,
                "it leaves no prompt for --eval-every or --stop-at",
            ),
        ):
            if refused:
                raise UsageError(f"grpo cannot honour this {flag(name)}: {remedy}.")
        folder = os.path.expanduser(settings.model)
        model = os.path.abspath(folder) if os.path.isdir(folder) else settings.model
        reward = settings.reward if isinstance(settings.reward, str) else PYTHON_OBJECT
        return dataclasses.replace(settings, model=model, reward=reward, backend="torch")

    def needs(self, settings: Any) -> Needs:
        # The model's size is known only once it is loaded.
        tokens = rows_at_once(settings) * settings.max_new_tokens * _LEAST_BYTES_PER_TOKEN
        return Needs(usable_cores(), [(tokens, "--prompts-per-batch, --group-size or --max-new-tokens")])

    def note(self, settings: Any) -> str:
        return f"Prompts: {len(self.training):,} to train on, {len(self.held_out):,} held out."

    def make_experience(self, settings: Any) -> Prompts:
        self._device, model = settings.device, LanguageModel(settings.model, settings.chat_template)
        if settings.device == "cpu":
            copies = _COPIES_OF_WEIGHTS + bool(settings.kl_coef)
            require_memory(
                copies * sum(weight.nbytes for weight in model.parameters()), "the size of --model"
            )
        return Prompts(self, model, settings)

    def evaluate(self, policy: Any, episodes: int, seed: int) -> dict[str, Any]:
        """The rewards of the likeliest completions. `seed` picks the prompts, if there are more than `episodes`."""
        if not self.held_out:
            raise UsageError("This run held no prompts out. Name a file of others with --env.")
        settings, home = self._settings, policy.model.device
        order = np.random.default_rng(seed).permutation(len(self.held_out))
        lines = [self.held_out[row] for row in order[:episodes]]
        try:
            texts = policy.to(self._device).write(
                self.encode(policy, lines), settings.max_new_tokens, 0, rows_at_once(settings)
            )
        finally:
            policy.to(home)
        with private_streams(seed):
            return summary(list(map(self.reward, lines, texts)))

    def encode(self, model: LanguageModel, lines: list[Line]) -> list[Tokens]:
        encoded = []
        for line in lines:
            try:
                encoded.append(model.interface.encode(line.prompt, self._settings.max_new_tokens))
            except UsageError as error:
                raise UsageError(f"In {line.place}: {error}") from None
        return encoded


def open_source(env: Any, settings: Mapping[str, Any]) -> PromptSource:
    if not isinstance(env, str | os.PathLike):
        raise UsageError(f"grpo trains on a .jsonl file of prompts. Give its name, not {env!r:.80}.")
    if not (reward := settings.get("reward")):
        raise UsageError("grpo needs --reward module:callable, a function that scores (prompt, completion).")
    if reward == PYTHON_OBJECT:
        raise UsageError("This run was given its reward as a Python callable. Pass that again, as reward=.")
    return PromptSource(os.fspath(env), types.SimpleNamespace(**settings), reward)


def rows_at_once(settings: Any) -> int:
    return settings.prompts_per_batch * settings.group_size


def _hashed(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
