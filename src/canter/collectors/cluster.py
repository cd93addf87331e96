"""All that canter asks of Ray."""

import signal
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from canter.core.environment import default_variables
from canter.core.errors import UsageError, import_extra

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, also on Linux. Ray reads it when it is imported.
    "RAY_worker_niceness": "0",  # By default actors starve beside any other busy process.
}


class ActorLostError(Exception):
    """The actor, or the machine that held its reply, is gone."""


class RayCluster:
    """A share in this process's connection to Ray. One that canter opened ends with its last share.

    `address` is that of a running cluster, "auto" to find one, or "local" to start one. None takes the
    present connection, and without one is "local". `options` are Ray's, for each of the `actors`.
    """

    _shares: ClassVar[list[str]] = []  # The address that canter opened, once for each of its users.

    def __init__(self, address: str | None, actors: int, options: Mapping[str, Any] | None = None) -> None:
        is_local = address in (None, "local")
        with default_variables(_NO_REPORTS | (_LOCAL if is_local else {})):
            self._ray = ray = import_extra("ray", "ray")
            if ray.is_initialized():
                if address not in (None, "auto", *self._shares):
                    raise UsageError(
                        f"This process is already connected to Ray, so it cannot use {address}. "
                        'Give the address "auto" to use that connection, or call ray.shutdown() first.'
                    )
                self._shares.extend(self._shares[:1])
            else:
                self._connect(address or "local", {"include_dashboard": False} if is_local else {})
        self._has_share, is_ours = bool(self._shares), "local" in self._shares
        # Ours never grows, so an actor that waited there for a free CPU would wait for ever.
        self._options = {"num_cpus": 0 if is_ours else 1, **(options or {})}
        present = ray.cluster_resources() if is_ours else ray.available_resources()
        for kind, option in (("CPU", "num_cpus"), ("GPU", "num_gpus")):
            if (wanted := actors * (self._options.get(option) or 0)) > present.get(kind, 0):
                lack = f"The actors need {wanted:g} {kind}s, and Ray has {present.get(kind, 0):g} for them"
                if is_ours:
                    self.close()
                    raise UsageError(f"{lack}. Lower {option} in remote_configs, or use a larger cluster.")
                warnings.warn(f"{lack}: waiting for more.", stacklevel=2)

    def _connect(self, address: str, options: Mapping[str, Any]) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        try:
            self._ray.init(address, logging_level="error", **options)
        except (ConnectionError, ValueError) as error:
            raise UsageError(
                f"Ray cannot use the address {address}: {error} Give the HOST:PORT of a running cluster, or local."
            ) from error
        finally:  # Ray puts in a handler of its own, which would end a run before it has saved.
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)
        self._shares[:] = [address]

    def spawn(self, kind: type, *arguments: Any) -> Any:
        return self._ray.remote(kind).options(**self._options).remote(*arguments)

    def put(self, value: Any) -> Any:
        """A reference that a call receives as the value itself. Each machine fetches it once."""
        return self._ray.put(value)

    def call(self, actor: Any, *arguments: Any) -> Any:
        """Begin `actor.serve(*arguments)`, and return a ticket for the reply."""
        return actor.serve.remote(*arguments)

    def first(self, tickets: Sequence[Any], timeout: float | None) -> int | None:
        """The place of the first of `tickets` whose call has ended; None if none has in time."""
        # A reply that was made in time, but still lies on another machine, is not late.
        ready, _ = self._ray.wait(list(tickets), timeout=timeout, fetch_local=timeout is None)
        return tickets.index(ready[0]) if ready else None

    def get(self, ticket: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(ticket)
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            raise ActorLostError(str(error)) from error

    def kill(self, actor: Any) -> None:
        self._ray.kill(actor)

    @property
    def is_connected(self) -> bool:
        return self._ray.is_initialized()

    def close(self) -> None:
        if self._has_share and self._shares:
            self._has_share = False
            self._shares.pop()
            if not self._shares:
                self._ray.shutdown()
