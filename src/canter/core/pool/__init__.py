"""The one worker pool. It loads neither NumPy nor torch, so a worker loads only what its job needs."""

from canter.core.pool.failures import WorkerError
from canter.core.pool.parent import DEFAULT_TIMEOUT, WorkerPool
from canter.core.pool.worker import heartbeat

__all__ = ["DEFAULT_TIMEOUT", "WorkerError", "WorkerPool", "heartbeat"]
