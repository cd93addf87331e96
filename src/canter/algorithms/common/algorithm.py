"""What the training loop asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import nn

from canter.algorithms.common.options import flag, options_of
from canter.algorithms.common.settings import RunSettings
from canter.core.errors import UsageError
from canter.core.seeding import derive_seed


class Algorithm(ABC):
    """Gives the next batch, and learns from it.

    Its `settings` name one backend and one device. A subclass puts every module that it trains or keeps a
    target of into `networks`, and every other thing that has state, such as an optimiser, into `parts`.

    Its `task` is where batches come from: envs, a dataset, self-play or prompts. A task has `frames`,
    `drain_figures()` for what happened since the last row of metrics, `state_dict()`, `load_state_dict()`
    and `close()`. `network` is the user's torso, a maker of it, or None.
    """

    Settings: ClassVar[type[RunSettings]]
    evaluations: ClassVar[int] = 0  # How many to spread over a run that has no --eval-every.

    def __init__(self, settings: Any, task: Any, network: Any) -> None:
        self.settings, self.task = settings, task
        self.rng = np.random.default_rng(derive_seed(settings.seed, "algorithm"))
        self.updates = 0  # Optimiser steps on the main loss.
        self.networks = nn.ModuleDict()
        self.parts: dict[str, Any] = {}

    @classmethod
    @abstractmethod
    def make_policy(cls, settings: Any, interface: dict[str, Any], network: Any) -> nn.Module:
        """An untrained `policy()`, to load stored weights into. `interface` is what its `to_json` gave."""

    @classmethod
    def lengthened(cls, settings: Any, **lengths: Any) -> dict[str, Any]:
        """The settings to change so that the run lasts for that many `frames`, or `minutes`."""
        options = options_of(cls.Settings)
        for name in lengths.keys() - options.keys():
            raise UsageError(f"This run's length is not set by {flag(name)}. Use --frames.")
        return {name: options[name].read(length) for name, length in lengths.items()}

    @abstractmethod
    def policy(self) -> nn.Module:
        """The policy as it is now, sharing its weights. Its `interface.to_json()` is stored beside them."""

    @abstractmethod
    def next_batch(self) -> Any: ...

    @abstractmethod
    def update(self, batch: Any) -> Mapping[str, float]:
        """Learn from `batch`, and return the figures to log; none if there was no update."""

    @property
    def frames(self) -> int:
        return self.task.frames

    @property
    def total_frames(self) -> int:
        return self.settings.frames

    def schedule(self, start: float, kind: str, frames: int) -> float:
        """The value of a "constant" or "linear" schedule at that many frames."""
        return start * max(1 - frames / self.total_frames, 0.0) if kind == "linear" else start

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "rng": self.rng.bit_generator.state,
            "networks": self.networks.state_dict(),
            "task": self.task.state_dict(),
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """False when the running episodes were lost, and new ones begin."""
        self.updates, self.rng.bit_generator.state = state["updates"], state["rng"]
        self.start_from(state)
        for name, part in self.parts.items():
            part.load_state_dict(state["parts"][name])
        return self.task.load_state_dict(state["task"])

    def start_from(self, state: dict[str, Any]) -> None:
        """Take only what was learned from a `state_dict`."""
        ours, theirs = self.networks.state_dict(), state["networks"]
        for name in sorted(ours.keys() | theirs.keys()):
            shapes = [list(side[name].shape) if name in side else "missing" for side in (theirs, ours)]
            if shapes[0] != shapes[1]:
                raise UsageError(
                    f"The saved networks do not fit: {name} is {shapes[0]} there and {shapes[1]} here. "
                    "Use the same kind of algorithm, env and --hidden as the saved run."
                )
        self.networks.load_state_dict(theirs)


class NormalizingAlgorithm(Algorithm):
    """Its task also has `normalizers()`, running moments by name, which belong to what was learned."""

    def state_dict(self) -> dict[str, Any]:
        normalizers = {name: moments.state_dict() for name, moments in self.task.normalizers().items()}
        return super().state_dict() | {"normalizers": normalizers}

    def start_from(self, state: dict[str, Any]) -> None:
        super().start_from(state)
        ours, theirs = self.task.normalizers(), state["normalizers"]
        if any(name.startswith("observation") for name in ours.keys() ^ theirs.keys()):
            raise UsageError(
                "The saved networks do not fit: set --normalize-observations as in the saved run, "
                "and use the same kind of env."
            )
        for name in ours.keys() & theirs.keys():
            ours[name].load_state_dict(theirs[name])
