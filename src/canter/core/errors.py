"""Errors that are the user's to fix, and helpers that word them."""

import difflib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeVar, cast

_Init = TypeVar("_Init", bound=Callable[..., None])


class UsageError(ValueError):
    """A mistake of the user's. The message names the cause and the remedy; commands exit with 2."""


class EnvOutputError(UsageError):
    """An env gave something that it should not have. The message names the key."""


class DivergedError(UsageError, FloatingPointError):
    """A loss, a weight or an action is no longer a number."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, needed_by: str, extra: str) -> None:
        super().__init__(
            f"{needed_by} needs canter's {extra!r} extra. "
            f'Install it from the canter checkout: pip install ".[{extra}]"'
        )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"Using {module}", extra) from error


def suggest(name: str, known: Iterable[str], likeness: float = 0.5) -> str:
    """A sentence with the known names nearest to `name`, led by a space; empty when none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=likeness)
    return f" Did you mean {' or '.join(by_lower_case[match] for match in nearest)}?" if nearest else ""


def check_arguments(owner: object, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Raise the `TypeError` that `init(owner, ...)` would, in the name of `owner`'s class and not of a base."""
    try:
        inspect.signature(init).bind(owner, *args, **kwargs)
    except TypeError as error:
        inits = [init, *(vars(base).get("__init__") for base in type(owner).__mro__)]
        codes = [inspect.unwrap(each).__code__ for each in inits if inspect.isfunction(each)]
        known = {name for code in codes for name in inspect.getargs(code).args[1:]}
        hint = "".join(suggest(name, sorted(known)) for name in kwargs if name not in known)
        raise TypeError(f"{type(owner).__name__}(): {error}.{hint}") from None


def checks_arguments(init: _Init) -> _Init:
    """For the `__init__` of a base class, to which its subclasses pass on what users give them."""

    @functools.wraps(init)
    def checked(self: object, /, *args: Any, **kwargs: Any) -> None:
        check_arguments(self, init, *args, **kwargs)
        init(self, *args, **kwargs)

    return cast(_Init, checked)
