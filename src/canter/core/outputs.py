"""The files that commands write beside a run."""

import os
from collections.abc import Sequence
from pathlib import Path

from canter.core.errors import UsageError


def checked_output(file: str | os.PathLike[str], suffixes: Sequence[str]) -> Path:
    """The path of a file to write, whose suffix chooses its format. Its folder is made if need be."""
    path = Path(file).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"Name a file that ends in {' or '.join(suffixes)}: got {path}.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"The folder of {path} cannot be made: {error.strerror}.") from None
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"The folder of {path} cannot be written to. Choose another.")
    return path
