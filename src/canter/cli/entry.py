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
    except (UsageError, OSError) as error:
        print(f"canter: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("canter: interrupted.", file=sys.stderr)
        return 130
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
