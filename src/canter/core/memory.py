"""Blocks of memory, on the heap or on disk, that are refused at once if they cannot be had."""

import contextlib
import errno
import mmap
import os
import tempfile
from pathlib import Path
from typing import BinaryIO

import numpy as np
import psutil

from canter.core.atomic import DiskFullError, describe_bytes, require_disk_space
from canter.core.cgroups import memory_quotas
from canter.core.errors import UsageError

CACHE_LINE = 64


class CapacityError(UsageError, MemoryError):
    """A storage is larger than the memory that should hold it."""


def too_large(subject: str, size: int, place: str) -> CapacityError:
    return CapacityError(
        f"{subject} needs {describe_bytes(size)}, which is more than {place}. Lower max_size, store each "
        "observation once (store_once), or use a LazyMemmapStorage."
    )


def memory_limit() -> int:
    """The bytes of this machine's memory, or of this container's share of it."""
    return min([psutil.virtual_memory().total, *memory_quotas()])


def heap_block(size: int, subject: str) -> np.ndarray:
    # The system hands out pages only as they are touched, so a size it cannot honour would end the run hours later.
    if size > (limit := memory_limit()):
        raise too_large(subject, size, f"the {describe_bytes(limit)} of memory here")
    try:
        block = np.empty(size + CACHE_LINE, np.uint8)
    except MemoryError as error:
        raise too_large(subject, size, "the memory that is free") from error
    return block[-block.ctypes.data % CACHE_LINE :][:size]


def disk_block(size: int, subject: str, path: Path | None) -> np.ndarray:
    """A block mapped from a new file at `path`, or from a temporary one that goes when the block does."""
    folder = Path(tempfile.gettempdir()) if path is None else path.parent
    folder.mkdir(parents=True, exist_ok=True)
    require_disk_space(folder, size, subject)
    with contextlib.ExitStack() as on_failure:
        with tempfile.TemporaryFile() if path is None else path.open("x+b") as file:
            if path is not None:
                on_failure.callback(path.unlink)
            _reserve(file, max(size, 1), f"{subject} needs {describe_bytes(size)} in {folder}")
            mapping = mmap.mmap(file.fileno(), 0)
        on_failure.pop_all()
    if size > memory_limit() and hasattr(mmap, "MADV_RANDOM"):
        mapping.madvise(mmap.MADV_RANDOM)  # Reading ahead of a random row would only evict others.
    return np.frombuffer(mapping, np.uint8)


def _reserve(file: BinaryIO, size: int, need: str) -> None:
    """Claim the disk now: a mapped file with holes kills the process when the disk fills up."""
    try:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(
                f"The disk is too full. {need}. Free some space or lower max_size."
            ) from error
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise
