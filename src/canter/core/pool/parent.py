"""The parent's side of the worker pool."""

import atexit
import contextlib
import math
import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from canter.core.errors import UsageError
from canter.core.pool import spawning
from canter.core.pool.channel import BEAT, CALL, FAILURE, PING, SIGNAL, Channel, Hangup, Pickled
from canter.core.pool.failures import WorkerError, death

DEFAULT_TIMEOUT = 300.0
_START_SECONDS = 300.0  # At least, since many workers may be importing torch at once.
_STOP_SECONDS, _STOP_AFTER_FAILURE_SECONDS = 5.0, 2.0
_CHECK_SECONDS = 0.25
_NO_REPLY = object()


@dataclass
class _Worker:
    process: BaseProcess
    channel: Channel
    tag: int = 0
    is_asked: bool = False
    # How long we have waited since its last word. Counting only that, a suspended program times nobody out.
    silent_seconds: float = 0.0


class WorkerPool:
    """One spawned process for each of `makers`, which serves the object that its maker returns.

    A worker answers one request at a time. Waiting is done by the system, so nothing spins. When a worker
    raises, dies, or shows no progress for `timeout` seconds, all are stopped and a `WorkerError` is raised.
    After an interrupt the pool can be used on: replies that were not collected are dropped.
    """

    def __init__(
        self, makers: Sequence[Callable[[], object]], timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise UsageError(f"timeout must be a positive number of seconds, or None: got {timeout}.")
        pickled = [pickled_maker(maker) for maker in makers]
        self._workers: list[_Worker] = []
        self._owner = os.getpid()
        self._when_dropped = weakref.finalize(self, _stop, self._workers, self._owner, _STOP_SECONDS)
        self._timeout = max(timeout or math.inf, _START_SECONDS)
        _OPEN_POOLS.add(self)
        try:
            for index in range(len(makers)):
                beat_seconds = (timeout or DEFAULT_TIMEOUT) / 4
                process, channel = spawning.spawn(index, beat_seconds, _stall_handler(self, index))
                self._workers.append(_Worker(process, channel))
                channel.set_timeout(_CHECK_SECONDS)
            self.pids = [worker.process.pid for worker in self._workers]
            for index, maker in enumerate(pickled):
                self._request(index, CALL, maker)
            for index in range(len(makers)):
                self.receive(index)
        except BaseException:
            self.close(0)
            raise
        self._timeout = timeout or math.inf

    def __len__(self) -> int:
        return len(self.pids)

    def signal(self, index: int, number: int) -> None:
        """Ask for `served.signal(number)`. Nothing is pickled, if the result too is a number."""
        self._request(index, SIGNAL, number)

    def send(self, index: int, method: str, *arguments: Any) -> None:
        """Ask for `served.method(*arguments)`."""
        self._request(index, CALL, (method, arguments))

    def receive(self, index: int) -> Any:
        """The result of the worker's latest request."""
        while (reply := self._read(index)) is _NO_REPLY:
            self._check([], 0)
        return reply

    def receive_first(self, indices: Sequence[int]) -> tuple[int, Any]:
        """The first of these workers to have a result, and that result."""
        while True:
            ends = [self._worker(index).channel.incoming for index in indices]
            start = time.monotonic()
            ready = connection.wait(ends, _CHECK_SECONDS)
            silent = [index for index, end in zip(indices, ends, strict=True) if end not in ready]
            self._check(silent, min(time.monotonic() - start, _CHECK_SECONDS))
            for index in indices:
                if index not in silent and (reply := self._read(index)) is not _NO_REPLY:
                    return index, reply

    def call(self, index: int, method: str, *arguments: Any) -> Any:
        self.send(index, method, *arguments)
        return self.receive(index)

    def call_each(self, method: str, *arguments: Any, among: Sequence[int] | None = None) -> list[Any]:
        """Call `method` in all workers at once, or in those of `among`."""
        indices = range(len(self)) if among is None else among
        for index in indices:
            self.send(index, method, *arguments)
        return [self.receive(index) for index in indices]

    def close(self, timeout: float | None = None) -> None:
        """Have the workers close their objects and end. After `timeout` seconds in all, they are killed."""
        if self._when_dropped.detach():
            _stop(self._workers, self._owner, _STOP_SECONDS if timeout is None else timeout)

    def _worker(self, index: int) -> _Worker:
        if not self._workers:
            raise WorkerError("The workers have been stopped, by closing or after a failure. Start new ones.")
        return self._workers[index]

    def _request(self, index: int, kind: int, content: Any) -> None:
        worker = self._worker(index)
        if worker.is_asked and kind != PING:
            if worker.channel.is_torn:
                self._fail(
                    WorkerError(f"An interrupt cut off a message of worker {index}. Start new workers.")
                )
            self._request(index, PING, 0)  # Whatever it still has to say comes before the answer to this.
            self.receive(index)
        worker.tag, worker.is_asked, worker.silent_seconds = (worker.tag + 1) % 256, True, 0.0
        try:
            worker.channel.send(kind, worker.tag, content)
        except Hangup:
            self._fail(self._last_words(index))

    def _read(self, index: int) -> Any:
        worker = self._worker(index)
        try:
            kind, tag, content = worker.channel.receive()
        except Hangup:
            self._fail(self._last_words(index))
        worker.silent_seconds = 0.0
        if kind == BEAT or (tag != worker.tag and kind != FAILURE):
            return _NO_REPLY
        worker.is_asked = False
        reply = content.load() if isinstance(content, Pickled) else content
        if kind == FAILURE:
            self._fail(reply.as_error(index))  # type: ignore[union-attr]
        return reply

    def _check(self, awaited: Sequence[int], seconds: float) -> None:
        for index, worker in enumerate(self._workers):
            if not worker.process.is_alive():
                self._fail(self._last_words(index))
        for index in awaited:
            self._workers[index].silent_seconds += seconds
            if self._workers[index].silent_seconds >= self._timeout:
                self._workers[index].process.kill()
                message = f"Worker {index} is stuck: it has made no progress in {self._timeout:g} seconds."
                self._fail(WorkerError(f"{message} If a step can take that long, pass a larger timeout."))

    def _last_words(self, index: int) -> WorkerError:
        """The error for a worker that has gone: the one that it sent, if any."""
        worker = self._workers[index]
        with contextlib.suppress(Hangup):
            while not worker.channel.is_torn:
                kind, _, content = Channel(
                    worker.channel.incoming, worker.channel.outgoing, _hang_up
                ).receive()
                if kind == FAILURE and isinstance(content, Pickled):
                    return content.load().as_error(index)
        worker.process.join(_STOP_AFTER_FAILURE_SECONDS)
        return death(index, worker.process.exitcode)

    def _fail(self, error: WorkerError) -> NoReturn:
        self.close(_STOP_AFTER_FAILURE_SECONDS)
        raise error from None


def _stall_handler(pool: WorkerPool, index: int) -> Callable[[], None]:
    proxy = weakref.proxy(pool)  # A pool that is dropped must be free to stop its workers.
    return lambda: proxy._check([index], _CHECK_SECONDS)


def _hang_up() -> NoReturn:
    raise Hangup


def pickled_maker(maker: Callable[[], object]) -> Pickled:
    try:
        return Pickled.of(maker)
    except Exception as error:
        raise UsageError(
            f"What a worker needs cannot be sent to it ({error}). "
            "Make that thing inside the function that makes the env, or inside policy_factory."
        ) from error


def _stop(workers: list[_Worker], owner: int, seconds: float) -> None:
    stopping, workers[:] = list(workers), []
    if os.getpid() == owner:  # A forked process leaves its parent's workers alone.
        for worker in stopping:
            worker.channel.close()
        spawning.stop([worker.process for worker in stopping], seconds)


_OPEN_POOLS: weakref.WeakSet[WorkerPool] = weakref.WeakSet()


@atexit.register  # This runs before multiprocessing's handler, which gives workers no time to close.
def _close_pools() -> None:
    for pool in list(_OPEN_POOLS):
        pool.close()
