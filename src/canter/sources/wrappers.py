"""`--wrappers`: from `module:Class(key=value)` to a function that wraps an env, and back."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from canter.core.arguments import call_arguments, is_literal
from canter.core.errors import UsageError
from canter.sources.base import PYTHON_OBJECT
from canter.sources.trust import Recorded
from canter.sources.user_code import import_callable, is_import_path

Wrapper = str | Callable[[Any], Any]


def wrapping(wrapper: Wrapper) -> Callable[[Any], Any]:
    if callable(wrapper):
        return wrapper
    if wrapper == PYTHON_OBJECT:
        raise UsageError(
            "This run was given a wrapper as a Python object. Pass them all again, as wrappers=."
        )
    name, bracket, rest = (part.strip() for part in wrapper.partition("("))
    if not is_import_path(name):
        module, _, kind = name.rpartition(".")
        example = f"{module or 'gymnasium.wrappers'}:{kind}" if kind.isidentifier() else "my_module:MyWrapper"
        raise UsageError(
            f"Name a wrapper as module:Class or module:Class(key=value), such as {example}: got {wrapper}."
        )
    if (arguments := call_arguments(bracket + rest or "()")) is None:
        raise UsageError(
            f"The arguments in {wrapper} must be literals, such as 3, 'text' or [1, 2], since none is evaluated. "
            "Quote the whole word for the shell."
        )
    found = import_callable(
        Recorded.of(name, "wrapper", wrapper.file) if isinstance(wrapper, Recorded) else name
    )
    return functools.partial(_wrapped, found, *arguments)


def wrapper_name(wrapper: Any) -> str:
    """What a run records: a name from which `wrapping` makes it again, if it has one."""
    if isinstance(wrapper, str):
        return wrapper
    if not callable(wrapper):
        raise UsageError(
            f"wrappers= takes names, and classes or functions that wrap an env, not {wrapper!r}."
        )
    found, keywords = wrapper, {}
    if isinstance(wrapper, functools.partial) and not wrapper.args:
        found, keywords = wrapper.func, wrapper.keywords
    module, name = getattr(found, "__module__", "__main__"), getattr(found, "__qualname__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is found
    if not (is_importable and all(map(is_literal, keywords.values()))):
        return PYTHON_OBJECT
    arguments = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
    return f"{module}:{name}" + f"({arguments})" * bool(arguments)


def _wrapped(wrap: Callable[..., Any], positional: Any, keywords: dict[str, Any], env: Any) -> Any:
    return wrap(env, *positional, **keywords)
