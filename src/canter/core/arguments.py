"""An env's arguments as text: KEY=VALUE, where a value is Python's, JSON's, or else plain text."""

import ast
import contextlib
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from canter.core.errors import UsageError

_CONSTANTS: dict[str, Any] = {"true": True, "false": False, "none": None, "null": None}
_CONSTANTS |= {"inf": math.inf, "nan": math.nan}
_NO_LITERAL = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
# A dict or a list that has lost its quotes to the shell, or several pairs in one word.
_MEANT_OTHERWISE = re.compile(r"\{.*\}|\[.*\]|[^,\s=]*[,\s]\s*\w+=.*", re.DOTALL)


def literal(text: str) -> Any:
    """The value that `text` spells; else the text itself."""
    if text == "nan":  # Alone, it is more often the name of a case. The number is JSON's NaN.
        return text
    with contextlib.suppress(*_NO_LITERAL):
        return json.loads(text)
    with contextlib.suppress(*_NO_LITERAL), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(_WithConstants().visit(ast.parse(text.lstrip(" \t"), mode="eval")))
    return text


def read_argument(word: str) -> dict[str, Any] | None:
    """What KEY=VALUE, or a whole dict, says; None for anything else."""
    if isinstance(whole := literal(word), dict):
        return whole
    key, equals, text = word.partition("=")
    if not (equals and key.strip()):
        return None
    if (value := literal(text)) == text and _MEANT_OTHERWISE.fullmatch(text):
        warnings.warn(
            f"The env gets {key.strip()} as the text {text!r}. If that is not meant, put spaces between pairs, "
            """and quote a dict or a list whole, as in 'config={"lanes": 2}'.""",
            stacklevel=2,
        )
    return {key.strip(): value}


def words_with_arguments(text: str) -> list[str]:
    """Split at spaces and commas, but not at those within brackets or quotes."""
    words, depth = [""], 0
    for piece in re.findall(r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|.""", text, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if depth > 0 or piece.strip(", \t\n"):
            words[-1] += piece
        else:
            words.append("")
    return [word for word in words if word]


def call_arguments(text: str) -> tuple[list[Any], dict[str, Any]] | None:
    """The literals in "(1, key=2)"; None for anything else."""
    with contextlib.suppress(*_NO_LITERAL), warnings.catch_warnings(action="ignore"):
        call = _WithConstants().visit(ast.parse(f"f{text}", mode="eval")).body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords if each.arg}
            if len(keywords) == len(call.keywords):
                return [*map(ast.literal_eval, call.args)], keywords
    return None


def is_literal(value: Any) -> bool:
    """Whether `call_arguments` reads it back from its `repr`."""
    return _is_same(call_arguments(f"({value!r},)"), ([value], {}))


def spelled_argument(key: Any, value: Any) -> str:
    """The word from which `read_argument` gets this very key and value."""
    if not isinstance(key, str):
        raise UsageError(f"The keys of env_args are the names of arguments, so they are text: got {key!r}.")
    is_bare = type(value) is str and value.isprintable() and literal(value) == value
    text = value if is_bare and not _MEANT_OTHERWISE.fullmatch(value) else repr(value)
    text = "NaN" if text == "nan" and not is_bare else text
    if not _is_same(literal(text), value):
        raise UsageError(
            f"env_args[{key!r}] is a {type(value).__name__}, which a run's config cannot hold. "
            "Give Python's numbers and text, lists and dicts of them, or a function that makes the env."
        )
    return f"{key}={text}" if re.fullmatch(r"[\w.-]+", key) else repr({key: value})


def respelled(word: Any) -> Any:
    """A stored word from when only Python's literals were values, so that its "inf" or "null" stays text."""
    key, _, text = str(word).partition("=")
    with contextlib.suppress(*_NO_LITERAL), warnings.catch_warnings(action="ignore"):
        ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
        return word
    return f"{key}={text!r}" if key.strip().isidentifier() and key != word else word


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Key by key, also inside dicts that both have."""
    both = {
        key: merged(under[key], value)
        for key, value in over.items()
        if isinstance(value, dict) and isinstance(under.get(key), dict)
    }
    return {**under, **over, **both}


def _is_same(read: Any, given: Any) -> bool:
    if type(read) is not type(given):
        return False
    if isinstance(read, dict):
        return _is_same([*read.items()], [*given.items()])
    if isinstance(read, list | tuple):
        return len(read) == len(given) and all(map(_is_same, read, given))
    return read == given or (isinstance(read, float) and math.isnan(given))


class _WithConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id.lower()]) if node.id.lower() in _CONSTANTS else node
