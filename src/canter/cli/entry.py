"""Runs a command, and turns its outcome into an exit status."""

import contextlib
import gc
import importlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from canter.cli import commands
from canter.cli.parser import parse
from canter.core.environment import sleeping_threads
from canter.core.errors import UsageError
from canter.core.terminal import ForgivingStream

_OUT_OF_MEMORY = ("DefaultCPUAllocator", "CUDA out of memory")  # torch raises RuntimeError.


def main(arguments: Sequence[str] | None = None) -> int:
    """0 when done, 2 for a mistake of the user's, 130 when interrupted."""
    with _talking_to_a_person(), sleeping_threads():
        try:
            options = vars(parse(sys.argv[1:] if arguments is None else arguments))
            if arguments is None and options["command"] in ("train", "resume", "tune"):
                _import_without_collection()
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


def _import_without_collection() -> None:
    """The libraries' million objects stay for good. Searching them for garbage, at the exit too, takes two seconds."""
    gc.disable()
    importlib.import_module("canter.runs.launch")
    importlib.import_module("canter.core.jit").load_compiler()
    gc.freeze()
    gc.enable()


@contextlib.contextmanager
def _talking_to_a_person() -> Iterator[None]:
    """Warnings and notes are plain lines, and no character or closed stream can stop a command."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    stream: Any = ForgivingStream(sys.stderr)
    logger, handler = logging.getLogger("canter"), logging.StreamHandler(stream)
    with contextlib.redirect_stderr(stream), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.showwarning = _show_warning
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        yield


def _as_mistake(error: Exception) -> str | None:
    """What to tell the user; None for a fault of canter's, whose traceback is wanted."""
    if isinstance(error, UsageError):
        return str(error)
    is_torchs = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    if is_torchs or isinstance(error, MemoryError):
        cause = str(error).partition("\n")[0] or "MemoryError"
        return f"There is not enough memory ({cause}). Use fewer envs or steps, or smaller networks."
    from canter.core.pool.failures import WorkerError
    from canter.sources.user_code import came_from_users_env, describe_error

    if came_from_users_env(error):
        return f"The env raised {describe_error(error)}. Mend the env; a run keeps its last checkpoint."
    return str(error) if isinstance(error, OSError | WorkerError) else None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
