"""The column ring in a file."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from canter.core.errors import UsageError
from canter.core.memory import disk_block
from canter.core.record import Key
from canter.data.storages.columns import LazyTensorStorage


class LazyMemmapStorage(LazyTensorStorage):
    """A `LazyTensorStorage` in a file, so it may be larger than memory.

    Args:
        max_size: the number of rows; with `ndim=2`, of the steps of all envs.
        scratch_dir: the file's folder. Without one, the file is temporary.
        ndim: 1 for `[rows]`, or 2 for `[envs, time]` batches, which keeps each env's steps in order.
        existsok: replace another storage's file in that folder, which is otherwise refused. Its values are
            never read: a buffer's `dumps` and `loads` are for that.
        store_once: for each observation key, the number of frames stacked along its first dimension (1 for
            none). What an observation shares with its neighbours in time is then stored once.
    """

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        ndim: int = 1,
        existsok: bool = False,
        store_once: Mapping[Key, int] | None = None,
    ) -> None:
        super().__init__(max_size, ndim=ndim, store_once=store_once)
        self.scratch_dir = None if scratch_dir is None else Path(scratch_dir).absolute()
        self._path = None if self.scratch_dir is None else self.scratch_dir / "rows.memmap"
        self._may_replace = existsok
        self._refuse_used_folder()

    def _block(self, size: int, subject: str) -> np.ndarray:
        self._refuse_used_folder()
        if self._path is not None:
            self._path.unlink(missing_ok=True)  # Not truncated: whoever still maps it keeps their rows.
        block = disk_block(size, subject, self._path)
        self._may_replace = True
        return block

    def _refuse_used_folder(self) -> None:
        if self._path is not None and self._path.exists() and not self._may_replace:
            raise UsageError(
                f"{self.scratch_dir} holds the rows of another storage. Choose another scratch_dir, or pass "
                "existsok=True to replace them."
            )
