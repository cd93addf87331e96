"""Replacing a file so that a reader, or a crash, sees the old one or the new one, whole."""

import contextlib
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from canter.core.errors import UsageError

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".canter-partial"


class DiskFullError(UsageError, OSError):
    """The disk cannot hold what was to be written."""


@contextlib.contextmanager
def atomic_write(path: Path, size: int = 0) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended without an error.

    Where the `size` in bytes is known, a disk that is too full is noticed before anything is written.
    """
    remove_leftovers(path.parent)
    require_disk_space(path.parent, size, f"{path} was not written, and any earlier version is intact: it")
    try:
        with _partial_file(path) as (partial, file):
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DiskFullError(
            f"The disk is full: {path} was not written, and any earlier version is intact. "
            "Free some space or choose another folder."
        ) from error
    _sync_folder(path.parent)


def require_disk_space(folder: Path, size: int, subject: str) -> None:
    """Raise unless the disk of `folder` has `size` bytes free. `subject` is what needs them."""
    if size and size > (free := shutil.disk_usage(folder).free):
        raise DiskFullError(
            f"The disk is too full. {subject} needs {describe_bytes(size)}, but {folder} has "
            f"{describe_bytes(free)} free. Free some space or choose another folder."
        )


def describe_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def remove_leftovers(folder: Path) -> None:
    """Delete the unfinished files of writers that were killed. Those of living writers stay."""
    for partial in folder.glob(f".*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                partial.unlink()  # Refused while its writer has it open.
            else:
                with partial.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    partial.unlink()


@contextlib.contextmanager
def _partial_file(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file beside `path` that `remove_leftovers` spares for as long as this process lives."""
    with contextlib.ExitStack() as stack:
        while True:
            partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}{_SUFFIX}")
            stack.callback(partial.unlink, missing_ok=True)
            file = stack.enter_context(partial.open("wb"))
            if sys.platform != "win32":
                holder = os.dup(file.fileno())  # Keeps the lock from the file's closing to its renaming.
                stack.callback(os.close, holder)
                with contextlib.suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(holder, fcntl.LOCK_EX)
            if partial.exists():  # Otherwise it was cleaned up just before we locked it.
                break
        yield partial, file


def _sync_folder(folder: Path) -> None:
    """Make the renaming survive a power cut, on systems that can open a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
