"""Runs a command, and turns its outcome into an exit status."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

from canter.cli import commands
from canter.cli.parser import parse
from canter.core.errors import UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    """0 when done, 2 for a mistake of the user's, 130 when interrupted."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            options = vars(parse(sys.argv[1:] if arguments is None else arguments))
            getattr(commands, f"run_{options.pop('command')}")(**options)
    except Exception as error:
        if (mistake := _as_mistake(error)) is None:
            raise
        print(f"canter: {mistake}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("canter: interrupted.", file=sys.stderr)
        return 130
    return 0


def _as_mistake(error: Exception) -> str | None:
    """What to tell the user; None for a fault of canter's, whose traceback is wanted."""
    if isinstance(error, UsageError):
        return str(error)
    from canter.core.pool.failures import WorkerError
    from canter.sources.user_code import came_from_users_env, describe_error

    if came_from_users_env(error):
        return f"The env raised {describe_error(error)}. Mend the env; a run keeps its last checkpoint."
    return str(error) if isinstance(error, OSError | WorkerError) else None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
