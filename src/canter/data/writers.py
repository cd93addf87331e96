"""Where new rows go."""

import heapq

import numpy as np

from canter.core.errors import UsageError
from canter.core.record import Key, Record, as_key
from canter.data.arrays import to_numpy
from canter.data.batch import Batch
from canter.data.storages.base import Storage

_REDUCTIONS = ("sum", "mean", "max", "min", "median")


class RoundRobinWriter:
    """Fills a storage from its first row, and then overwrites the oldest rows. Every buffer has one by default."""

    def _spans(self, storage: Storage, count: int) -> list[tuple[int, int, int]]:
        """For `count` new rows: (row of the storage, row of the batch, length) of each unbroken run."""
        spans, done = [], 0
        while done < count:
            start = (storage._written + done) % storage._capacity
            length = min(count - done, storage._capacity - start)
            spans.append((start, done, length))
            done += length
        return spans


class TensorDictRoundRobinWriter(RoundRobinWriter):
    """TorchRL's name for the writer of TensorDict buffers. Here `index` is added on reading, not stored."""


class TensorDictMaxValueWriter(RoundRobinWriter):
    """Keeps the rows that rank highest. Once the storage is full, a row replaces the lowest if it ranks higher.

    For a row that is not kept, the buffer's `extend` returns −1 and its `add` returns None.

    Args:
        rank_key: the entry by which rows rank; by default `("next", "reward")`.
        reduction: how several values in a row make its rank: "sum", "mean", "max", "min" or "median".
    """

    def __init__(self, rank_key: Key | None = None, reduction: str = "sum") -> None:
        if reduction not in _REDUCTIONS:
            raise UsageError(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}.")
        self.rank_key, self.reduction = as_key(rank_key or ("next", "reward")), reduction

    def _places(self, storage: Storage, batch: Batch) -> np.ndarray:
        """The row of the storage for each row of `batch`, or −1."""
        if batch.objects is not None:
            raise UsageError(
                "A TensorDictMaxValueWriter ranks items of tensors alone. Leave out text and objects."
            )
        ranks, size = self._ranks(batch.record), len(storage)
        lowest: list[tuple[float, int]] = []
        if size and size + batch.size > storage._capacity:
            stored = self._ranks(storage._gather(np.arange(size), [self.rank_key]))
            at_risk = stored.argpartition(min(size, batch.size) - 1)[: batch.size]
            lowest = sorted(zip(stored[at_risk].tolist(), at_risk.tolist(), strict=True))
        taken = {}
        for place, rank in enumerate(ranks.tolist()):
            if (row := size + place) < storage._capacity:
                heapq.heappush(lowest, (rank, row))
            elif rank > lowest[0][0]:
                heapq.heapreplace(lowest, (rank, row := lowest[0][1]))
            else:
                continue
            taken[row] = place
        places = np.full(batch.size, -1)
        places[list(taken.values())] = list(taken)
        return places

    def _ranks(self, record: Record) -> np.ndarray:
        if self.rank_key not in record:
            raise UsageError(f"Rows rank by {self.rank_key!r}, but the data holds {list(record)}.")
        values = to_numpy(record[self.rank_key]).astype(np.float64)
        values = values.reshape(len(values), -1)
        if np.isnan(values).any():
            raise UsageError(f"{self.rank_key!r} holds NaN, which has no rank. Nothing was written.")
        if self.reduction == "median":  # The lower of two middle values, as in torch.
            return np.quantile(values, 0.5, 1, method="lower")
        return getattr(values, self.reduction)(1)
