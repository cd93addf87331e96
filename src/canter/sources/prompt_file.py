"""A JSON Lines file of prompts, and the user's reward for a completion of one."""

import copy
import inspect
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from canter.core.errors import UsageError
from canter.sources.user_code import users_code
from canter.training.networks.language_model import Prompt

_EXAMPLE = 'Write one object a line, such as {"prompt": "What is 2 + 3?", "answer": 5}.'
PROMPT_FORMS = 'text, or a list of messages such as {"role": "user", "content": "Hi"}'


class Line(NamedTuple):
    place: str  # For messages: "line 3 of prompts.jsonl".
    prompt: Prompt
    fields: dict[str, Any]


def is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_message, value))
    return isinstance(value, str) and bool(value.strip())


def _is_message(value: Any) -> bool:
    """All else is for the chat template to judge."""
    return isinstance(value, dict) and bool(value.keys() - {"role"})


def read_prompts(name: str) -> list[Line]:
    try:
        data = Path(name).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(
            f"The prompts {name} cannot be read: {error.strerror}. Name a .jsonl file."
        ) from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = len(_split(error.object[: error.start].decode(error.encoding, "replace")))
        raise UsageError(
            f"The text in line {number} of {name} is not {error.encoding}. Save it as UTF-8."
        ) from None
    numbered = enumerate(
        (row.lstrip("\ufeff") for row in _split(text)), 1
    )  # Joined files have several marks.
    if not (lines := [_parse(row, f"line {number} of {name}") for number, row in numbered if row.strip()]):
        raise UsageError(f"{name} holds no prompts. {_EXAMPLE}")
    return lines


def _split(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text)  # `splitlines` also splits at characters that JSON allows in a string.


def _parse(row: str, place: str) -> Line:
    try:
        fields = json.loads(row)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"There is no JSON in {place}: {error.msg} (column {error.colno}). {_EXAMPLE}"
        ) from None
    if not isinstance(fields, dict) or "prompt" not in fields:
        raise UsageError(f'There is no "prompt" in {place}. {_EXAMPLE}')
    if not is_prompt(prompt := fields.pop("prompt")):
        raise UsageError(f'The "prompt" in {place} must be {PROMPT_FORMS}, and not empty.')
    if re.search("[\ud800-\udfff]", json.dumps(prompt, ensure_ascii=False)):  # No tokenizer takes it.
        raise UsageError(
            f'The "prompt" in {place} holds half of a character, as a \\ud... escape. Remove it.'
        )
    return Line(place, prompt, fields)


class Reward:
    """Calls `function(prompt, completion, **fields)` with those of a line's fields that it takes."""

    def __init__(self, function: Callable[..., Any], lines: list[Line]) -> None:
        self.function, signature = function, inspect.signature(function)
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self._takes = list(signature.parameters)[2:]
        for line in lines:
            try:
                signature.bind(line.prompt, "", **self._fields(line))
            except TypeError as error:
                raise UsageError(
                    f"The reward {signature} does not fit {line.place}: {error}. "
                    "It is called with the prompt, the completion, and the line's further fields by name."
                ) from None

    def __call__(self, line: Line, completion: str) -> float:
        case = f"for {line.place} and the completion {completion[:200]!r}"
        prompt, fields = copy.deepcopy((line.prompt, self._fields(line)))  # It may change what it is given.
        with users_code(f"The reward, {case},"):
            reward = self.function(prompt, completion, **fields)
        try:
            if getattr(reward, "ndim", 0) == 0 and math.isfinite(reward):
                return float(reward)
        except (TypeError, OverflowError):
            pass
        raise UsageError(f"The reward is {reward!r:.80} {case}. It must return one finite number.")

    def _fields(self, line: Line) -> dict[str, Any]:
        return {key: value for key, value in line.fields.items() if self._takes_all or key in self._takes}
