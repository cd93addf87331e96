"""The indices that users see, which are TorchRL's, and the rows of a storage that they stand for."""

from typing import Any

import numpy as np
import torch

from canter.data.arrays import to_numpy
from canter.data.storages.base import Storage


def index_of(storage: Storage, rows: np.ndarray, as_column: bool = False) -> torch.Tensor:
    """[n, 2] of time and env for a storage of two dimensions. Otherwise [n], or [n, 1] as for sampled slices."""
    if storage.ndim == 2:
        return torch.from_numpy(np.stack(np.divmod(rows, storage._lanes), -1))
    return torch.from_numpy(rows[:, None] if as_column else rows)


def rows_at(storage: Storage, index: Any) -> np.ndarray:
    """The inverse of `index_of`."""
    pairs = storage.ndim == 2
    if isinstance(index, tuple) and len(index) == storage.ndim:
        index = np.stack([to_numpy(part) for part in index], -1)
    index = to_numpy(index)
    if (index.size and index.dtype.kind not in "iu") or (pairs and index.shape[-1:] != (2,)):
        raise IndexError(
            f"An index is made of {'(time, env) pairs of ' * pairs}integers, as sample gives it."
        )
    if pairs and ((index < 0).any() or (index[..., 1] >= storage._lanes).any()):
        raise IndexError(f"An index is out of range: the buffer holds {storage._lanes} envs.")
    rows = index[..., 0] * storage._lanes + index[..., 1] if pairs else index
    return np.ascontiguousarray(rows, np.int64).reshape(-1)


def is_key(index: Any) -> bool:
    return isinstance(index[0] if isinstance(index, tuple) and index else index, str)
