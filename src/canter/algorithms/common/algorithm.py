"""What the training loop asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import nn

from canter.algorithms.common.actors import ActorNetwork
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.options import options_of
from canter.algorithms.common.policy import Policy
from canter.algorithms.common.settings import Settings
from canter.algorithms.common.task import Task
from canter.core.errors import UsageError
from canter.core.record import Record
from canter.core.seeding import derive_seed


class Algorithm(ABC):
    """Gives the next batch, and learns from it.

    Its `settings` name one backend and one device. A subclass puts every module that it trains or keeps a
    target of into `networks`, and every other thing that has state, such as an optimiser, into `parts`.
    `network` is the user's torso, a maker of it, or None.
    """

    Settings: ClassVar[type[Settings]]

    def __init__(self, settings: Any, task: Task, network: Any) -> None:
        self.settings, self.task = settings, task
        self.rng = np.random.default_rng(derive_seed(settings.seed, "algorithm"))
        self.updates = 0  # Optimiser steps on the main loss.
        self.actor: Any = self.make_actor(settings, task.interface, network).to(settings.device)
        self.networks = nn.ModuleDict({"actor": self.actor})
        self.parts: dict[str, Any] = {}

    @classmethod
    @abstractmethod
    def make_actor(cls, settings: Any, interface: Interface, network: Any) -> ActorNetwork:
        """The network that acts, untrained. A stored run is loaded into one of these."""

    @classmethod
    @abstractmethod
    def rows_per_update(cls, settings: Any) -> int:
        """How many rows go through the networks at once, which sets the number of threads."""

    @classmethod
    @abstractmethod
    def memory_needed(cls, settings: Any, interface: Interface) -> tuple[int, str]:
        """Roughly the bytes of data that a run holds, and the flags that set them."""

    @classmethod
    def defaults_for(cls, interface: Interface, given: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that suit this env better than the plain defaults. `given` are those already chosen."""
        defaults: dict[str, Any] = {}
        if interface.features.all_discrete:  # A rare one-hot would be scaled far out of range.
            defaults["normalize_observations"] = False
        if interface.atari:
            defaults |= {
                "clip_rewards": True,
                "normalize_rewards": False,
                "frames": 10_000_000,
                "eval_episodes": 8,
            }
        return defaults

    @classmethod
    def reconciled(cls, settings: Any, given: Mapping[str, Any]) -> Any:
        """`settings` where no two contradict each other. What the user has `given` is refused, not changed."""
        return settings

    @classmethod
    def lengthened(cls, settings: Any, frames: Any) -> dict[str, Any]:
        """The settings to change so that the run lasts for that many frames."""
        return {"frames": options_of(cls.Settings)["frames"].read(frames)}

    @classmethod
    def blas_threads(cls, settings: Any, interface: Interface) -> int:
        """How many of the threads share each product on the fused backend."""
        return settings.threads

    @classmethod
    def why_not_fused(cls, settings: Any, interface: Interface) -> str | None:
        """What keeps the fused backend from these networks, if anything."""
        if settings.network:
            return "your own torso needs autograd"
        return "images need convolutions" if interface.features.image_scales else None

    @abstractmethod
    def next_batch(self) -> Record: ...

    @abstractmethod
    def update(self, batch: Record) -> Mapping[str, float]:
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

    def policy(self) -> Policy:
        """The policy as it is now. It shares the actor."""
        moments = self.task.observation_moments
        policy = Policy(self.task.interface, self.actor, moments is not None)
        if moments:
            policy.take_statistics(moments)
        return policy

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "rng": self.rng.bit_generator.state,
            "networks": self.networks.state_dict(),
            "normalizers": {name: moments.state_dict() for name, moments in self.task.normalizers().items()},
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
        """Take only the networks and the normalisers of a `state_dict`."""
        ours, theirs = self.networks.state_dict(), state["networks"]
        for name in sorted(ours.keys() | theirs.keys()):
            shapes = [list(side[name].shape) if name in side else "missing" for side in (theirs, ours)]
            if shapes[0] != shapes[1]:
                raise UsageError(
                    f"The saved networks do not fit: {name} is {shapes[0]} there and {shapes[1]} here. "
                    "Use the same kind of algorithm, env and --hidden as the saved run."
                )
        normalizers = self.task.normalizers()
        if ("observation" in normalizers) != ("observation" in state["normalizers"]):
            raise UsageError(
                "The saved networks do not fit: set --normalize-observations as in the saved run."
            )
        self.networks.load_state_dict(theirs)
        for name in normalizers.keys() & state["normalizers"].keys():
            normalizers[name].load_state_dict(state["normalizers"][name])


def bytes_per_step(interface: Interface) -> int:
    """The size of one observation's features."""
    features = interface.features
    return sum(int(np.prod(features.shapes[key])) * features.dtypes[key].itemsize for key in features.keys)
