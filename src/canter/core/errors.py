"""Errors that are the user's to fix, and helpers that word them."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UsageError(ValueError):
    """A mistake of the user's. The message names the cause and the remedy; commands exit with 2."""


class EnvOutputError(UsageError):
    """An env gave something that it should not have. The message names the key."""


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


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the known names nearest to `name`, led by a space; empty when none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(by_lower_case[match] for match in nearest)}?" if nearest else ""
