"""The agent that writes text."""

import os
from collections.abc import Sequence
from typing import Any

from canter.core.errors import UsageError
from canter.core.options import options_of
from canter.runs.agents.base import Agent
from canter.runs.given import Given
from canter.sources.prompt_file import PROMPT_FORMS, is_prompt
from canter.sources.prompts import PromptSource, open_source, rows_at_once
from canter.training.networks.language_model import LanguageModel, Prompt


class PromptAgent(Agent):
    policy: LanguageModel
    _remedy = " Call agent.generate(prompt), or load the run's model folder with transformers."
    _opener = staticmethod(open_source)

    @staticmethod
    def _make_policy(kind: Any, settings: Any, interface: dict[str, Any]) -> LanguageModel:
        return LanguageModel(interface["folder"], settings.chat_template)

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
            limit = options_of(type(settings))["max_new_tokens"].read(max_new_tokens)
        tokens = [self.policy.interface.encode(each, limit) for each in prompts]
        texts = self.policy.write(
            tokens, limit, 0 if deterministic else settings.temperature, rows_at_once(settings)
        )
        return texts[0] if single else texts

    def _open_source(self, given: Given = Given(), env_args: Any = None) -> Any:  # noqa: B008
        """The run's own file gives its held-out prompts, and any other file all of its prompts."""
        if env_args:
            raise UsageError("grpo has no env for --env-args: put what the reward needs into the file.")
        env, reward = given.env, given.reward
        if reward is None and isinstance(self._source, PromptSource):
            if env is None:
                return self._source
            reward = self._source.reward.function
        own = env is None or os.path.realpath(str(env)) == os.path.realpath(self.config.env)
        settings = Given(reward=reward, wrappers=given.wrappers).in_place(
            self.config.algorithm, self.config.settings
        )
        return open_source(env or self.config.env, settings | ({} if own else {"held_out": 1}))
