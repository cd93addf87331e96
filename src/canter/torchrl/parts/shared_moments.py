"""Running statistics that several processes add to."""

import functools
import math
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from canter.core.moments import RunningMoments

_POLL_SECONDS = 1e-4


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as this process, and so as long as its workers."""
    return tempfile.TemporaryDirectory(prefix="canter-")


class SharedMoments(RunningMoments):
    """`RunningMoments` in a mapped file. A copy, in any process, is on the same file."""

    def __init__(self, shape: Sequence[int], path: Path) -> None:
        super().__init__(shape)
        self._path, self._lock = path, FileLock(path.with_suffix(".lock"))
        values = np.asarray(np.memmap(path, np.float64, "r+"))
        self._count, self._mean, self._variance = np.split(values, [1, 1 + math.prod(shape)])

    @classmethod
    def like(cls, moments: RunningMoments) -> Self:
        path = Path(_folder().name, uuid.uuid4().hex)
        moments.packed().tofile(path)
        return cls(moments.shape, path)

    def update(self, rows: np.ndarray, decay: float = 1.0) -> None:
        with self._lock.acquire(poll_interval=_POLL_SECONDS):
            super().update(rows, decay)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shape, self._path)
