"""A conversation as the text that a language model goes on from."""

import warnings
from typing import Any

from canter.core.errors import UsageError

Message = dict[str, Any]

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHORT_TEXT = 20


def chat_text(tokenizer: Any, messages: list[Message]) -> str:
    """By the tokenizer's template. A last message of the assistant's is left open, unless it calls a tool."""
    last = messages[-1]
    goes_on = last.get("role") == "assistant" and bool(last.get("content")) and not last.get("tool_calls")
    if last == {"role": "assistant", "content": ""} and len(messages) > 1:
        messages = messages[:-1]
    text = _rendered(tokenizer, messages, goes_on)
    for place, message in enumerate(messages):
        _require_shown(tokenizer, messages, place, text)
        if isinstance(message.get("content"), list) and str(message["content"]) in text:
            warnings.warn(
                "The model's chat template shows a content of several parts as Python's list. Give it as text.",
                stacklevel=2,
            )
    return text


def _rendered(tokenizer: Any, messages: list[Message], goes_on: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=not goes_on, continue_final_message=goes_on, tokenize=False
        )
    except Exception as error:  # A template raises what it likes.
        cause = str(error).partition("\n")[0]
        raise UsageError(f"The model's chat template refuses the prompt: {cause}") from error


def _require_shown(tokenizer: Any, messages: list[Message], place: int, text: str) -> None:
    """Some templates drop a message without a word, such as one whose role is "User"."""
    message = messages[place]
    keys = ["content"] if "content" in message else message.keys() - {"role"}
    said = {key: message[key] for key in keys if isinstance(message[key], str) and message[key]}
    # A short text may be found by chance, and a template may shorten one. Then only a change to it can tell.
    if not said or any(len(value.strip()) > _SHORT_TEXT and value.strip() in text for value in said.values()):
        return
    changed = list(messages)
    changed[place] = message | {key: f"{value} changed" for key, value in said.items()}
    if _rendered(tokenizer, messages) != _rendered(tokenizer, changed):
        return
    if message.get("role") not in _USUAL_ROLES or "content" not in said:
        raise UsageError(
            f"The model's chat template leaves out the message {message!r:.80}. "
            'Give it a "content", and a "role" that the template knows, such as "user" in lower case.'
        )
    warnings.warn(f"The model's chat template leaves out a message of the {message['role']}.", stacklevel=2)
