"""An algorithm whose actor acts in an env."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from canter.algorithms.common.actors import ActorNetwork
from canter.algorithms.common.algorithm import NormalizingAlgorithm
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.policy import Policy
from canter.algorithms.common.settings import Settings
from canter.algorithms.common.task import Task


class EnvAlgorithm(NormalizingAlgorithm):
    """Its class methods let a run be planned for an env's `Interface` before anything is built."""

    Settings: ClassVar[type[Settings]]

    def __init__(self, settings: Any, task: Task, network: Any) -> None:
        super().__init__(settings, task, network)
        self.actor: Any = self.make_actor(settings, task.interface, network).to(settings.device)
        self.networks["actor"] = self.actor

    @classmethod
    def make_policy(cls, settings: Any, interface: dict[str, Any], network: Any) -> Policy:
        spaces = Interface.from_json(interface)
        return Policy(spaces, cls.make_actor(settings, spaces, network), settings.normalize_observations)

    @classmethod
    @abstractmethod
    def make_actor(cls, settings: Any, interface: Interface, network: Any) -> ActorNetwork:
        """The network that acts, untrained."""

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
    def blas_threads(cls, settings: Any, interface: Interface) -> int:
        """How many of the threads share each product on the fused backend."""
        return settings.threads

    @classmethod
    def why_not_fused(cls, settings: Any, interface: Interface) -> str | None:
        """What keeps the fused backend from these networks, if anything."""
        if settings.network:
            return "your own torso needs autograd"
        return "images need convolutions" if interface.features.image_scales else None

    def policy(self) -> Policy:
        return Policy.trained(self.task.interface, self.actor, self.task.observation_moments)


def bytes_per_step(interface: Interface) -> int:
    """The size of one observation's features."""
    features = interface.features
    return sum(int(np.prod(features.shapes[key])) * features.dtypes[key].itemsize for key in features.keys)
