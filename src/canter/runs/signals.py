"""Lets a run save before it obeys Ctrl-C, a scheduler's SIGTERM or a closed terminal's SIGHUP."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from canter.core.pool.worker import TERMINATIONS


@contextlib.contextmanager
def terminations_as_interrupts() -> Iterator[None]:
    """Signals that would end the process raise KeyboardInterrupt. Workers that start meanwhile leave them to us."""
    deadly = [number for number in TERMINATIONS if signal.getsignal(number) is signal.SIG_DFL]
    with _handling(deadly, signal.default_int_handler):
        yield


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """A signal only sets the event, but a second Ctrl-C raises KeyboardInterrupt at once.

    A second SIGTERM does not: it often comes twice, from the scheduler and from a launcher that passes it on.
    """
    asked = threading.Event()

    def handle(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    # Not one that nohup ignores, or that the program has another use for.
    ours = [number for number in TERMINATIONS if signal.getsignal(number) is signal.default_int_handler]
    with _handling([*{signal.SIGINT, signal.SIGTERM, *ours}], handle):
        yield asked


@contextlib.contextmanager
def _handling(numbers: Sequence[int], handler: Callable[..., Any]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # Only that one may handle signals.
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
