"""What a run trains on: the meaning of ENV for each family of algorithms."""

import importlib
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from canter.algorithms.registry import algorithm_entry

PYTHON_CALLABLE = "<callable>"  # The name of an env that a run cannot make again by itself.


class Source(ABC):
    """Envs, a dataset, a game or a file of prompts."""

    name: str  # As ENV, from which `resume` opens it again.

    @property
    def preset_name(self) -> str:
        return self.name

    @property
    def can_evaluate(self) -> bool:
        return True

    @abstractmethod
    def plan(
        self, algorithm: str, chosen: Mapping[str, Any], given: Mapping[str, Any]
    ) -> tuple[Any, list[str]]:
        """Every setting, with device, backend and threads decided, and notes on what was chosen.

        `chosen` is the preset under what the user has `given`. A run that cannot work is refused here.
        """

    def thread_limits(self, algorithm: str, settings: Any) -> tuple[int, int]:
        """The sizes of NumPy's BLAS pool and of torch's, for as long as the run lasts."""
        return (settings.threads, 1) if settings.backend == "fused" else (1, settings.threads)

    @abstractmethod
    def make_task(self, settings: Any) -> Any:
        """What the algorithm takes its batches from."""

    @abstractmethod
    def evaluate(self, policy: Any, episodes: int, seed: int) -> dict[str, Any]:
        """The `summary` of the policy's returns, and perhaps further figures, which are logged beside them."""


def family(algorithm: str) -> ModuleType:
    """The module that has this algorithm's `open_source(env, settings)` and `make_agent(policy, folder, config)`."""
    return importlib.import_module(f"{__package__}.{algorithm_entry(algorithm).family}")


def summary(returns: Sequence[float]) -> dict[str, Any]:
    return {"return": statistics.fmean(returns), "std": statistics.pstdev(returns), "episodes": len(returns)}
