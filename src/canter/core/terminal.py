"""Text for a person's terminal, which may belong to another system or may have gone."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Callable
from typing import Any


def shell_word(text: object) -> str:
    """`text` as one word of a command for this system's shell."""
    if sys.platform != "win32":
        return shlex.quote(str(text))
    return (
        str(text) if re.fullmatch(r"[\w+=:./\\-]+", str(text)) else '"' + str(text).replace('"', r"\"") + '"'
    )


class ForgivingStream:
    """Standard error, for messages that are not worth a run: once it is closed, they are dropped."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda: self._stream.flush())

    def isatty(self) -> bool:
        return bool(self._attempt(lambda: self._stream.isatty()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (AttributeError, ValueError):  # There is no stream, or Python has closed it.
            return None
        except OSError:
            # What is still buffered, and what an env prints, must have somewhere to go as well.
            with contextlib.suppress(AttributeError, OSError, ValueError):
                own = self._stream.fileno()
                if (nowhere := os.open(os.devnull, os.O_WRONLY)) != own:
                    os.dup2(nowhere, own)
                    os.close(nowhere)
            return None
