"""Starting and stopping worker processes."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess

from canter.core.pool.channel import Channel
from canter.core.pool.failures import MISSING_GUARD_STATUS
from canter.core.pool.worker import TERMINATIONS, serve

_NAME = "canter worker"
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def spawn(index: int, beat_seconds: float, stalled: Callable[[], None]) -> tuple[BaseProcess, Channel]:
    """A new worker, and our end of the line to it."""
    if multiprocessing.current_process().name.startswith(_NAME) and multiprocessing.parent_process() is None:
        os._exit(MISSING_GUARD_STATUS)  # We are a worker that is still importing the user's script.
    (our_in, their_out), (their_in, our_out) = socket.socketpair(), socket.socketpair()
    # A parent that handles one of these may still need its workers, to save them.
    handled = [number for number in TERMINATIONS if callable(signal.getsignal(number))]
    process = multiprocessing.get_context("spawn").Process(
        target=serve, args=(their_in, their_out, beat_seconds, handled), name=f"{_NAME} {index}", daemon=True
    )
    with their_in, their_out, _one_thread(), _importable_main(), _interrupts_held():
        process.start()
    return process, Channel(our_in, our_out, stalled)


def stop(processes: Sequence[BaseProcess], seconds: float) -> None:
    """Wait `seconds` in all for the processes to end, and kill the rest."""
    deadline = time.monotonic() + seconds
    try:
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
            process.close()


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    before = {name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
    try:
        yield
    finally:
        for name in _THREAD_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def _importable_main() -> Iterator[None]:
    """Keep a worker from importing a script that was piped in: it has a name, but no file."""
    main = vars(sys.modules["__main__"])
    hidden = (
        {} if os.path.isfile(main.get("__file__") or sys.executable) else {"__file__": main.pop("__file__")}
    )
    try:
        yield
    finally:
        main.update(hidden)


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A worker inherits this, so a Ctrl-C while it imports prints no traceback."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting it later would let interrupts through again.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
