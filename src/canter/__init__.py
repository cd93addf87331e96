"""Fast, small reinforcement learning on PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from canter.core.environment import sleeping_threads as _sleeping_threads
from canter.core.version import __version__ as __version__

if TYPE_CHECKING:
    from canter.capturing import capture
    from canter.core.errors import UsageError
    from canter.core.pool import WorkerError
    from canter.runs.agents.base import Agent
    from canter.runs.importing.conversion import import_sb3
    from canter.runs.launch import resume, train
    from canter.runs.loading import evaluate, load
    from canter.runs.reports.comparison import compare
    from canter.runs.reports.export import export
    from canter.runs.reports.plot import plot
    from canter.runs.tuning.search import tune

__all__ = [
    "Agent",
    "UsageError",
    "WorkerError",
    "capture",
    "compare",
    "evaluate",
    "export",
    "import_sb3",
    "load",
    "plot",
    "resume",
    "train",
    "tune",
]

_HOMES = {
    "UsageError": "core.errors",
    "WorkerError": "core.pool",
    "capture": "capturing",
    "export": "runs.reports.export",
    "compare": "runs.reports.comparison",
    "import_sb3": "runs.importing.conversion",
    "tune": "runs.tuning.search",
    "plot": "runs.reports.plot",
    "Agent": "runs.agents.base",
    **dict.fromkeys(("evaluate", "load"), "runs.loading"),
    **dict.fromkeys(("resume", "train"), "runs.launch"),
}


def __getattr__(name: str) -> Any:
    # On first use, so that importing canter loads neither torch nor numba.
    if name in _HOMES:
        with _sleeping_threads():
            return getattr(importlib.import_module(f"canter.{_HOMES[name]}"), name)
    if name in ("algorithms", "collectors", "data", "envs", "modules", "objectives", "search", "training"):
        return importlib.import_module(f"canter.{name}")
    raise AttributeError(f"module 'canter' has no attribute {name!r}")
