"""The column ring on the user's own tensors."""

from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.data.arrays import Column
from canter.data.batch import as_batch, split
from canter.data.storages.columns import LazyTensorStorage


class TensorStorage(LazyTensorStorage):
    """Rows that exist already. The storage is full from the start, and writes go into the very tensors given.

    Args:
        storage: a tensor, or a container of tensors such as a TensorDict, whose first dimension counts rows.
        max_size: the number of rows, which is that of `storage`.
        device: where the tensors lie. They are not moved.
    """

    def __init__(
        self, storage: Any, max_size: int | None = None, *, device: torch.device | str | None = None
    ) -> None:
        batch = as_batch(*split(storage, 1), 1)
        if max_size not in (None, batch.size):
            raise UsageError(f"max_size is {max_size}, but the data has {batch.size} rows. Leave it out.")
        found = torch.device(next(iter(batch.record.values())).device)
        if device not in (None, "auto") and torch.device(device).type != found.type:
            raise UsageError(f"The data lies on {found}. Move it to {device} first, or leave out device.")
        super().__init__(batch.size, device=found)
        self._arrays, self._structure, self._written = batch.record, batch.structure, batch.size
        self._columns = {key: Column.of(array) for key, array in batch.record.items()}
        self._on_host = all(isinstance(array, np.ndarray) for array in batch.record.values())
