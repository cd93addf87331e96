"""Sampling ahead in a background thread."""

import concurrent.futures
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_THREAD_NAME = "canter-prefetch"


class Prefetcher:
    """Keeps up to `depth` samples ready.

    One thread makes them in order, and the buffer lets it `settle` before any change. So the samples are the
    same however the threads are scheduled.
    """

    def __init__(self, depth: int, ready: Iterable[Any] = ()) -> None:
        self.depth = depth
        self._executor = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
        self._lock = threading.RLock()
        self._is_paused = False
        self._queue: deque[Future[Any]] = deque()
        self.replace(ready)

    def __reduce__(self) -> tuple[type, tuple[int, list[Any]]]:
        return Prefetcher, (self.depth, self.ready())

    def take(self, make: Callable[[], Any], make_ahead: Callable[[], Any]) -> Any:
        """The oldest sample, or else `make()`. `make_ahead` returns None where it will not go on."""
        with self._lock:
            sample = None
            while sample is None:
                sample = self._queue.popleft().result() if self._queue else make()
            while len(self._queue) < self.depth and not self._is_paused:
                self._queue.append(self._executor.submit(make_ahead))
            return sample

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Only this thread takes samples, and none is made ahead: it may hold the lock which that needs."""
        with self._lock:
            was_paused, self._is_paused = self._is_paused, True
            try:
                yield
            finally:
                self._is_paused = was_paused

    def settle(self) -> None:
        # A transform that reads the buffer must not wait for the very sample that it is part of.
        if not threading.current_thread().name.startswith(_THREAD_NAME):
            concurrent.futures.wait(self._queue.copy())

    def ready(self) -> list[Any]:
        """The samples that `take` will return next."""
        samples = [future.result() for future in self._queue.copy() if future.exception() is None]
        return [sample for sample in samples if sample is not None]

    def replace(self, samples: Iterable[Any]) -> None:
        self._queue = deque()
        for sample in samples:
            self._queue.append(Future())
            self._queue[-1].set_result(sample)
