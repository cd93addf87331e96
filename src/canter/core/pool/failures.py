"""A worker's failure, as the parent raises it."""

import contextlib
import functools
import signal
import traceback
from typing import NamedTuple, Self

from canter.core.errors import UsageError

MISSING_GUARD_STATUS = 86


class WorkerError(RuntimeError):
    """A worker raised, died or got stuck. All workers of its pool have been stopped."""


class Failure(NamedTuple):
    """An exception in transit. The exception itself may hold things that cannot be pickled."""

    usage_class: type[UsageError] | None
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        trace = "".join(traceback.format_exception(error)).rstrip()
        for kind in type(error).__mro__:
            if issubclass(kind, UsageError) and not issubclass(kind, WorkerError):
                return cls(kind, str(error), trace)
        return cls(None, f"{type(error).__name__}: {error}", trace)

    def as_error(self, worker: int) -> WorkerError:
        if self.usage_class is None:
            return WorkerError(f"Worker {worker} raised {self.summary}\n\n{self.traceback}")
        error = _usage_error(self.usage_class, f"In worker {worker}: {self.summary}")
        error.add_note(f"\nIn worker {worker}:\n{self.traceback}")
        return error


def death(worker: int, status: int | None) -> WorkerError:
    """The error for a worker that ended without a word."""
    if status == MISSING_GUARD_STATUS:
        return _usage_error(
            UsageError,
            f"Worker {worker} imported your script, as every worker does, and the script began to start workers "
            'again. Put the code that makes and uses the ParallelEnv or collector under `if __name__ == "__main__":`.',
        )
    if status is None:
        return WorkerError(f"Worker {worker} closed its connection.")
    cause = ""
    with contextlib.suppress(ValueError):
        name = signal.Signals(-status).name
        cause = f" ({name}: was it out of memory?)" if name == "SIGKILL" else f" ({name})"
    return WorkerError(f"Worker {worker} died with exit code {status}{cause}.")


def _usage_error(kind: type, message: str) -> WorkerError:
    both = _also_worker_error(kind)
    error = both.__new__(both)  # Its constructor may take other arguments than a message.
    error.args = (message,)
    return error


@functools.cache
def _also_worker_error(kind: type) -> type[WorkerError]:
    return type(kind.__name__, (kind, WorkerError), {"__module__": kind.__module__})
