"""Where new rows go."""

from canter.data.storages.base import Storage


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
