"""Tells the user's code from that of the libraries under it."""

import functools
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar, cast

import numpy as np
import tensordict
import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_STANDARD = sysconfig.get_path("stdlib")
_FOLDERS = {Path(module.__file__ or "").parent: module.__name__ for module in (torch, np, tensordict)}
_FOLDERS[Path(__file__).parents[1]] = "capture"


@functools.cache
def library_of(file: str) -> str:
    """ "torch", "numpy", "tensordict", "python" or "capture"; empty for anybody else's file."""
    if file.startswith("<frozen") or (file.startswith(_STANDARD) and "-packages" not in file):
        return "python"
    return next((_FOLDERS[folder] for folder in Path(file).parents if folder in _FOLDERS), "")


@functools.cache
def is_users(file: str) -> bool:
    """Whether it belongs neither to those libraries nor to canter."""
    is_generated = file == "<string>"  # As the methods of dataclasses and named tuples are.
    return not (is_generated or library_of(file) or Path(__file__).parents[2] in Path(file).parents)


def unhooked(function: _Function) -> _Function:
    """Without the profiling hook, which would double its time. From Python 3.12 on, switching costs more than that."""

    def quiet(*args: Any) -> Any:
        hook = sys.getprofile()
        if not callable(hook):
            return function(*args)
        sys.setprofile(None)
        try:
            return function(*args)
        finally:
            sys.setprofile(hook)

    return cast(_Function, quiet) if sys.version_info < (3, 12) else function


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
