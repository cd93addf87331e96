"""Buffers that make their own `PrioritizedSampler`."""

from typing import Any

from canter.core.errors import checks_arguments
from canter.data.buffers import DEFAULT_SIZE, ReplayBuffer
from canter.data.samplers.prioritized import PrioritizedSampler
from canter.data.storages.base import Storage
from canter.data.storages.lists import ListStorage
from canter.data.tensordict_buffers import TensorDictReplayBuffer


class PrioritizedReplayBuffer(ReplayBuffer):
    """A `ReplayBuffer` with a `PrioritizedSampler` that fits its storage.

    Args:
        alpha: row i is drawn with probability P(i) ∝ (priority + eps)^alpha.
        beta: its weight is (P(i) / min P)^-beta.
        eps: keeps a row of priority 0 in play.
        storage: by default a `ListStorage` of 1,000 items.
        **arguments: those of `ReplayBuffer`, but for `sampler`.
    """

    @checks_arguments
    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        storage: Storage | None = None,
        **arguments: Any,
    ) -> None:
        if "sampler" in arguments:
            raise TypeError(f"{type(self).__name__} makes its own sampler. Give yours to a plain buffer.")
        storage = ListStorage(DEFAULT_SIZE) if storage is None else storage
        sampler = PrioritizedSampler(storage.max_size, alpha, beta, eps)
        super().__init__(storage=storage, sampler=sampler, **arguments)


class TensorDictPrioritizedReplayBuffer(PrioritizedReplayBuffer, TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` with a `PrioritizedSampler` that fits its storage.

    Samples carry "index" and "priority_weight". Once a loss has written "td_error" into one, pass it to
    `update_tensordict_priority`.

    Args:
        alpha: row i is drawn with probability P(i) ∝ (priority + eps)^alpha.
        beta: its weight is (P(i) / min P)^-beta.
        eps: keeps a row of priority 0 in play.
        storage: by default a `ListStorage` of 1,000 items.
        **arguments: `priority_key`, and those of `ReplayBuffer` but for `sampler`.
    """
