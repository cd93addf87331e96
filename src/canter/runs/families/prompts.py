"""Prompts and a reward as what a run trains on, and the agent that writes text."""

import collections
import dataclasses
import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from canter.algorithms.common.language_model import LanguageModel, Prompt, Tokens
from canter.algorithms.common.options import flag, options_of
from canter.algorithms.grpo import Groups, GRPOSettings
from canter.core.errors import UsageError
from canter.fused.threads import usable_cores
from canter.runs.agent import Agent, Env, with_reward
from canter.runs.config import PYTHON_OBJECT
from canter.runs.families.prompt_file import PROMPT_FORMS, Line, Reward, is_prompt, read_prompts
from canter.runs.imports import import_callable
from canter.runs.machine import choose_device, require_memory
from canter.runs.policy_files import checksum
from canter.runs.source import Source, summary
from canter.runs.streams import private_streams

_COPIES_OF_WEIGHTS = 5  # The model, its gradient, Adam's two moments, and the copy that is evaluated.


class PromptSource(Source):
    def __init__(self, name: str, settings: GRPOSettings, reward: Any) -> None:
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

    @property
    def can_evaluate(self) -> bool:
        return bool(self.held_out)

    def plan(
        self, algorithm: str, chosen: Mapping[str, Any], given: Mapping[str, Any]
    ) -> tuple[Any, list[str]]:
        settings = GRPOSettings(**chosen)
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
                "clip",
                settings.clip != GRPOSettings.clip and settings.epochs == 1,
                "it needs --epochs above 1",
            ),
            (
                "held_out",
                evaluates and not self.held_out,
                "it leaves no prompt for --eval-every or --stop-at",
            ),
        ):
            if refused:
                raise UsageError(f"grpo cannot honour this {flag(name)}: {remedy}.")
        folder = os.path.expanduser(settings.model)
        settings = dataclasses.replace(
            settings,
            model=os.path.abspath(folder) if os.path.isdir(folder) else settings.model,
            reward=settings.reward if isinstance(settings.reward, str) else PYTHON_OBJECT,
            device=choose_device(settings.device, needs_torch=True),
            backend="torch",
            threads=settings.threads or usable_cores(),
        )
        return settings, [f"Prompts: {len(self.training):,} to train on, {len(self.held_out):,} held out."]

    def make_task(self, settings: Any) -> "PromptTask":
        self._device = settings.device
        return PromptTask(self, settings)

    def evaluate(self, policy: Any, episodes: int, seed: int) -> dict[str, Any]:
        """The rewards of the likeliest completions. `seed` picks the prompts, if there are more than `episodes`."""
        if not self.held_out:
            raise UsageError("This run held no prompts out. Name a file of others with --env.")
        settings, home = self._settings, policy.model.device
        order = np.random.default_rng(seed).permutation(len(self.held_out))
        lines = [self.held_out[row] for row in order[:episodes]]
        try:
            texts = policy.to(self._device).write(
                self.encode(policy, lines), settings.max_new_tokens, 0, _rows(settings)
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


class PromptTask:
    """Goes through the training prompts, in a new order each time, and has the model complete them."""

    def __init__(self, source: PromptSource, settings: Any) -> None:
        self._source, self._settings, self.frames = source, settings, 0
        model = LanguageModel(settings.model, settings.chat_template)
        if settings.device == "cpu":
            copies = _COPIES_OF_WEIGHTS + bool(settings.kl_coef)
            require_memory(
                copies * sum(weight.nbytes for weight in model.parameters()), "the size of --model"
            )
        self._origin = {
            "model": checksum(dict(model.named_parameters())),
            "prompts": _hashed([line[1:] for line in source.training]),
        }
        self._tokens = source.encode(model, source.training + source.held_out)  # Any misfit is refused now.
        self.model = model.to(settings.device)
        self._pending: dict[str, list[float]] = collections.defaultdict(list)  # Each batch's figures.
        self._order = (-1, np.arange(0))

    def sample(self) -> Groups:
        settings, source, size = self._settings, self._source, self._settings.group_size
        if not self.frames and source.can_evaluate:
            start = source.evaluate(self.model, settings.eval_episodes, settings.seed)
            self._pending["start_return"].append(start["return"])
        rows = [self._row((self.frames + offset) // size) for offset in range(_rows(settings))]
        prompts = [self._tokens[row] for row in rows]
        completions = self.model.sample(prompts, settings.max_new_tokens, settings.temperature)
        texts = self.model.interface.decode(completions)
        scores = [source.reward(source.training[row], text) for row, text in zip(rows, texts, strict=True)]
        rewards = torch.tensor(scores, dtype=torch.float64).view(-1, size)
        tokens, mask, log_probs = (part.cpu() for part in completions)
        stopped = torch.isin(tokens, tokens.new_tensor(self.model.interface.stops)) & mask
        for name, values in {
            "return": rewards,
            "length": mask.sum(1),
            "truncated": ~stopped.any(1),
            "tied_groups": (rewards == rewards[:, :1]).all(1),
            "entropy": -log_probs[mask],
        }.items():
            self._pending[name].append(values.double().mean().item())
        self.frames += len(rows)
        return Groups(prompts, completions, rewards)

    def _row(self, drawn: int) -> int:
        epoch, place = divmod(drawn, count := len(self._source.training))
        if epoch != self._order[0]:
            self._order = epoch, np.random.default_rng([self._settings.seed, epoch]).permutation(count)
        return int(self._order[1][place])

    def drain_figures(self) -> dict[str, float]:
        figures = {name: float(np.mean(values)) for name, values in self._pending.items()}
        figures["episodes"] = len(self._pending["return"]) * _rows(self._settings)
        self._pending.clear()
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {"frames": self.frames, "pending": self._pending, "origin": self._origin}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        if self._settings.kl_coef and state["origin"]["model"] != self._origin["model"]:
            raise UsageError(
                f"{self._settings.model} has changed since this run began, and the KL term needs it as it was. "
                "Put it back, or start a new run with --model RUN/model."
            )
        if state["origin"]["prompts"] != self._origin["prompts"]:
            warnings.warn(
                f"{self._source.name} has changed. Going on with its present prompts.", stacklevel=2
            )
        self.frames = state["frames"]
        self._pending.update(state["pending"])
        return True

    def close(self) -> None:
        pass


class PromptAgent(Agent):
    policy: LanguageModel
    _remedy = " Call agent.generate(prompt), or load the run's model folder with transformers."

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int | None = None,
        deterministic: bool = True,
    ) -> Any:
        settings = self.config.settings
        single = is_prompt(prompt)
        prompts: Any = [prompt] if single else prompt
        if not (isinstance(prompts, list | tuple) and all(map(is_prompt, prompts))):
            raise UsageError(f"A prompt must be {PROMPT_FORMS}, and not empty: got {prompt!r:.80}.")
        limit = settings.max_new_tokens
        if max_new_tokens is not None:
            limit = options_of(GRPOSettings)["max_new_tokens"].read(max_new_tokens)
        tokens = [self.policy.interface.encode(each, limit) for each in prompts]
        texts = self.policy.write(
            tokens, limit, 0 if deterministic else settings.temperature, _rows(settings)
        )
        return texts[0] if single else texts

    def _open_source(self, env: Env | None = None, reward: Any = None, env_args: Any = None) -> Any:
        """The run's own file gives its held-out prompts, and any other file all of its prompts."""
        if env_args:
            raise UsageError("grpo has no env for --env-args: put what the reward needs into the file.")
        if reward is None and isinstance(self._source, PromptSource):
            if env is None:
                return self._source
            reward = self._source.reward.function
        own = env is None or os.path.realpath(str(env)) == os.path.realpath(self.config.env)
        return open_source(
            env or self.config.env, with_reward(self.config, reward) | ({} if own else {"held_out": 1})
        )


make_agent = PromptAgent


def open_source(env: Any, settings: Mapping[str, Any]) -> PromptSource:
    if not isinstance(env, str | os.PathLike):
        raise UsageError(f"grpo trains on a .jsonl file of prompts. Give its name, not {env!r:.80}.")
    if not (reward := settings.get("reward")):
        raise UsageError("grpo needs --reward module:callable, a function that scores (prompt, completion).")
    if reward == PYTHON_OBJECT:
        raise UsageError("This run was given its reward as a Python callable. Pass that again, as reward=.")
    return PromptSource(os.fspath(env), GRPOSettings(**settings), reward)


def _rows(settings: GRPOSettings) -> int:
    return settings.prompts_per_batch * settings.group_size


def _hashed(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
