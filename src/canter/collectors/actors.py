"""Objects in Ray actors, called like those of a `WorkerPool`, that follow our weights and survive a loss."""

import secrets
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from canter.collectors.cluster import ActorLostError, RayCluster
from canter.collectors.weights import Weights, copy_weights
from canter.core.errors import UsageError
from canter.core.pool.channel import Pickled
from canter.core.pool.failures import Failure, WorkerError
from canter.core.pool.parent import pickled_maker
from canter.core.record import to_array

_MOST_LOSSES_IN_A_ROW = 3
_SECONDS_TO_CLOSE = 5.0


class ActorReplacedWarning(UserWarning):
    """An actor was lost with its running episodes, and a new one took its place."""


@dataclass
class _Slot:
    maker: Pickled
    actor: Any = None
    stored: Any = None  # The weights that the actor was last sent.
    losses: int = 0  # Since its last reply.
    request: tuple[Any, ...] = ()
    ticket: Any = None
    sent_at: float = 0.0


class ActorPool:
    """An actor for each maker, with at most one reply awaited from each.

    What a maker makes has `set_seed(seed)`, `close()` and `take_weights(weights, version)`, which is called
    before a request whenever newer weights have been published. If an actor dies, or takes more than `timeout`
    seconds to reply, a new one gets a new seed, the newest weights and the request. Ray retries nothing, and
    the old ticket is dropped, so each request has exactly one reply.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[], Any]],
        address: str | None,
        timeout: float | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise UsageError(f"timeout must be a number of seconds above 0, or None: got {timeout}.")
        self._slots = [_Slot(pickled_maker(maker)) for maker in makers]
        self.version, self.replaced, self._timeout = -1, 0, timeout
        self._weights: Weights | None = None
        self._stored: Any = None
        self._cluster = RayCluster(address, len(makers), options)
        try:
            for slot in self._slots:
                self._spawn(slot, None)
        except BaseException:
            self.close(0)
            raise

    def __len__(self) -> int:
        return len(self._slots)

    def publish(self, weights: Mapping[str, torch.Tensor], version: int | None = None) -> None:
        """Make these the weights of every later request. Without a `version`, changed ones get the next."""
        self._require_running()
        new, old = copy_weights(weights), self._weights
        if version is not None or old is None or not all(new[name].equal(old[name]) for name in new):
            self.version, self._weights = self.version + 1 if version is None else version, new
            self._stored = self._cluster.put({name: to_array(tensor) for name, tensor in new.items()})

    def send(self, worker: int, method: str, *arguments: Any) -> None:
        """Begin a call. The reply to an earlier one that has not been received is dropped."""
        self._require_running()
        slot = self._slots[worker]
        weights = self._stored if slot.stored is not self._stored else None
        slot.request, slot.sent_at = (method, *arguments), time.monotonic()
        slot.ticket = self._cluster.call(slot.actor, weights, self.version, method, arguments)
        slot.stored = self._stored

    def receive_first(self, workers: Sequence[int]) -> tuple[int, Any]:
        """A worker that has replied, and its reply. Older requests go first, so that none starves."""
        self._require_running()
        while True:
            waiting = sorted(workers, key=lambda worker: self._slots[worker].sent_at)
            slots = [self._slots[worker] for worker in waiting]
            left = self._timeout and max(slots[0].sent_at + self._timeout - time.monotonic(), 0)
            place = self._cluster.first([slot.ticket for slot in slots], left)
            worker, slot = waiting[place or 0], slots[place or 0]
            try:
                if place is None:
                    raise ActorLostError(f"It gave no reply in {self._timeout:g} seconds.")
                reply = self._cluster.get(slot.ticket)
            except ActorLostError as error:
                self._replace(worker, str(error))
                continue
            slot.ticket, slot.losses = None, 0
            if isinstance(reply, Failure):
                self.close()
                raise reply.as_error(worker)
            return worker, reply

    def receive(self, worker: int) -> Any:
        return self.receive_first([worker])[1]

    def call(self, worker: int, method: str, *arguments: Any) -> Any:
        self.send(worker, method, *arguments)
        return self.receive(worker)

    def call_each(self, method: str, *arguments: Any) -> list[Any]:
        for worker in range(len(self)):
            self.send(worker, method, *arguments)
        return [self.receive(worker) for worker in range(len(self))]

    def close(self, timeout: float | None = None) -> None:
        """Let the actors close their envs for `timeout` seconds in all, and then end them."""
        cluster = self._cluster
        deadline = time.monotonic() + (_SECONDS_TO_CLOSE if timeout is None else timeout)
        actors = [slot.actor for slot in self._slots if slot.actor is not None and cluster.is_connected]
        for slot in self._slots:
            slot.actor = slot.ticket = slot.stored = None
        try:
            for ticket in [cluster.call(actor, None, self.version, "close", ()) for actor in actors]:
                cluster.first([ticket], max(deadline - time.monotonic(), 0))
        finally:
            for actor in actors:
                cluster.kill(actor)
            cluster.close()

    def _require_running(self) -> None:
        # Without a connection, most calls to Ray start a new one, with its dashboard and its reports.
        if self._slots[0].actor is None or not self._cluster.is_connected:
            raise WorkerError("The actors have been stopped. Make a new collector.")

    def _spawn(self, slot: _Slot, seed: int | None) -> None:
        slot.actor, slot.stored = self._cluster.spawn(Host, slot.maker, sys.path, seed), None

    def _replace(self, worker: int, cause: str) -> None:
        slot = self._slots[worker]
        slot.losses += 1
        if slot.losses >= _MOST_LOSSES_IN_A_ROW:
            self.close(0)
            raise WorkerError(f"Actor {worker} was lost {slot.losses} times without a reply between. {cause}")
        self.replaced += 1
        self._cluster.kill(slot.actor)  # It may only be slow or cut off.
        # From the system: a seed of the run's own could come up again after a resume.
        self._spawn(slot, secrets.randbits(31))
        self.send(worker, *slot.request)
        message = f"Actor {worker} was lost, and a new one takes its place ({self.replaced} so far)."
        warnings.warn(message, ActorReplacedWarning, stacklevel=2)


class Host:
    """What an actor runs. It builds at the first request, since Ray reports a failed constructor as a death."""

    def __init__(self, maker: Pickled, path: Sequence[str], seed: int | None) -> None:
        sys.path.extend(folder for folder in path if folder not in sys.path)
        self._maker, self._seed = maker, seed
        self._served: Any = None

    def serve(self, weights: Mapping[str, Any] | None, version: int, method: str, arguments: Any) -> Any:
        try:
            if self._served is None:
                if method == "close":
                    return None
                self._served = self._maker.load()()
                if self._seed is not None:
                    self._served.set_seed(self._seed)
            if weights is not None:  # Arrays from the object store are read-only.
                own = {k: torch.tensor(w) if isinstance(w, np.ndarray) else w for k, w in weights.items()}
                self._served.take_weights(own, version)
            return getattr(self._served, method)(*arguments)
        except Exception as error:
            return Failure.of(error)
