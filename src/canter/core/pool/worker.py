"""What runs in a worker process: it builds one object, and calls its methods for the parent."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from multiprocessing import connection
from typing import Any

from canter.core.pool.channel import BEAT, CALL, FAILURE, PING, REPLY, SIGNAL, Channel, Hangup
from canter.core.pool.failures import Failure

_LOOK_UP_SECONDS = 0.1
# Beside Ctrl-C, the signals that ask a whole group of processes to end.
TERMINATIONS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class _Superseded(BaseException):
    """The parent no longer waits for the running call."""


class _Pulse:
    """This process's line to its parent, if it is a worker."""

    channel: Channel | None = None
    beat_seconds = next_look = next_beat = 0.0


def heartbeat(*_: object) -> None:
    """Call this often in a long job: it shows progress, and abandons the job if the parent has moved on."""
    if (now := time.monotonic()) < _Pulse.next_look or _Pulse.channel is None:
        return
    _Pulse.next_look = now + _LOOK_UP_SECONDS
    if connection.wait([_Pulse.channel.incoming], 0):
        raise _Superseded
    if now >= _Pulse.next_beat:
        _Pulse.next_beat = now + _Pulse.beat_seconds
        _Pulse.channel.send(BEAT, 0)


def serve(
    incoming: socket.socket, outgoing: socket.socket, beat_seconds: float, left_to_parent: list[int]
) -> None:
    """The first request brings the maker of the object. The worker ends when a call raises, or on a hangup."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent decides.
    _leave_to_parent(left_to_parent)
    _end_with_parent()
    multiprocessing.current_process().daemon = False  # An env may start processes of its own.
    channel = _Pulse.channel = Channel(incoming, outgoing)
    channel.set_timeout(None)
    _Pulse.beat_seconds = beat_seconds
    served, tag = None, 0
    try:
        _, tag, maker = channel.receive()
        served = _build(maker)
        channel.send(REPLY, tag)
        while True:
            kind, tag, content = channel.receive()
            try:
                channel.send(REPLY, tag, _answer(served, kind, content))
            except _Superseded:
                continue
    except Hangup:
        pass
    except Exception as error:
        with contextlib.suppress(Hangup):
            channel.send(FAILURE, tag, Failure.of(error))
    finally:
        gc.unfreeze()  # Extension modules report what is left at the exit as leaked.
        if hasattr(served, "close"):
            served.close()  # type: ignore[union-attr]


def _answer(served: Any, kind: int, content: Any) -> Any:
    if kind == SIGNAL:
        return served.signal(content)
    if kind == PING:
        return 0
    assert kind == CALL
    method, arguments = content.load()
    return getattr(served, method)(*arguments)


def _build(maker: Any) -> Any:
    # Unpickling imports the libraries. Their objects live for good, and need not be searched for garbage.
    gc.disable()
    try:
        make = maker.load()
    finally:
        gc.freeze()
        gc.enable()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # The user's script, imported again, may have asked for more.
    return make()


def _leave_to_parent(numbers: list[int]) -> None:
    """With a handler and not with SIG_IGN, which an env's own processes would inherit: it could not end them."""
    for number in numbers:
        signal.signal(number, lambda *_: None)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, name="parent watch", daemon=True).start()
    if sys.platform == "linux":
        import fcntl

        # That thread cannot run while a simulator holds the GIL. SIGIO, sent when this pipe closes, can end us.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)
