"""Tells the user's code from that of the libraries under it."""

import functools
import sys
import sysconfig
from pathlib import Path
from types import FrameType

import numpy as np
import tensordict
import torch

_STANDARD = sysconfig.get_path("stdlib")
_FOLDERS = {Path(module.__file__ or "").parent: module.__name__ for module in (torch, np, tensordict)}
_FOLDERS[Path(__file__).parents[1]] = "capture"


@functools.cache
def library_of(file: str) -> str:
    """ "torch", "numpy", "tensordict", "python" or "capture"; empty for anybody else's file."""
    if file.startswith("<frozen") or (file.startswith(_STANDARD) and "-packages" not in file):
        return "python"
    return next((_FOLDERS[folder] for folder in Path(file).parents if folder in _FOLDERS), "")


def users_line() -> str:
    """The innermost line on the stack that belongs to no library."""
    frame: FrameType | None = sys._getframe(1)
    while frame and library_of(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def caller() -> FrameType:
    """The innermost frame that is not capture's own."""
    frame = sys._getframe(1)
    while library_of(frame.f_code.co_filename) == "capture" and frame.f_back:
        frame = frame.f_back
    return frame
