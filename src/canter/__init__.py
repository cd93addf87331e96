"""Fast, small reinforcement learning on PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from canter.runs import Agent, evaluate, load, resume, train

__version__ = "0.1.0"
__all__ = ["Agent", "evaluate", "load", "resume", "train"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing canter loads neither torch nor numba.
    if name in __all__:
        return getattr(importlib.import_module("canter.runs"), name)
    if name in ("collectors", "data", "envs", "modules", "objectives", "search"):
        return importlib.import_module(f"canter.{name}")
    raise AttributeError(f"module 'canter' has no attribute {name!r}")
