"""The twins' spaces, starts and time limits. Discrete actions are indices."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from canter.core.errors import UsageError
from canter.core.specs import Bounded, Categorical, TensorSpec
from canter.envs.array_env import ArrayEnv
from canter.envs.native import physics


class _Twin(ArrayEnv):
    """Keeps a float64 state for each row, which a kernel of `physics` advances."""

    observed: ClassVar[TensorSpec]
    actions: ClassVar[TensorSpec]
    time_limit: ClassVar[int]
    start_low: ClassVar[list[float]]
    start_high: ClassVar[list[float]]
    advance: Callable[..., bool]

    def __init__(self, num_envs: int = 1) -> None:
        super().__init__(
            num_envs, observation_spec=self.observed, action_spec=self.actions, max_steps=self.time_limit
        )
        self.state = np.zeros((num_envs, len(self.start_low)))
        self._start_low, self._start_span = (
            np.array(self.start_low),
            np.subtract(self.start_high, self.start_low),
        )
        self._observation = np.zeros((num_envs, *self.observed.shape), np.float32)
        self._reward, self._terminated = np.zeros((num_envs, 1), np.float32), np.zeros((num_envs, 1), bool)
        self._base_attributes |= {"_start_low", "_start_span", "_observation", "_reward", "_terminated"}

    def draw_starts(self, count: int) -> np.ndarray:
        return self._start_low + self._start_span * self.rng.random((count, len(self._start_low)))

    def observe(self) -> Any:
        return self.state

    def reset_arrays(self, mask: np.ndarray) -> np.ndarray:
        self.state[mask] = self.draw_starts(int(np.count_nonzero(mask)))
        return self.observe()

    def step_arrays(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if not type(self).advance(self.state, action, self._observation, self._reward, self._terminated):
            raise UsageError(f"{type(self).__name__} takes {self.actions}, but got {action.tolist()}.")
        return self._observation, self._reward, self._terminated


def _symmetric(*high: float) -> Bounded:
    return Bounded([-bound for bound in high], high)


class CartPole(_Twin):
    """`CartPole-v1`."""

    observed = _symmetric(2 * physics.CART_LIMIT, np.inf, 2 * physics.POLE_LIMIT, np.inf)
    actions = Categorical(2)
    time_limit = 500
    start_low, start_high = [-0.05] * 4, [0.05] * 4
    advance = physics.advance_cart_pole


class Pendulum(_Twin):
    """`Pendulum-v1`."""

    observed = _symmetric(1, 1, 8)
    actions = _symmetric(2)
    time_limit = 200
    start_low, start_high = [-np.pi, -1.0], [np.pi, 1.0]
    advance = physics.advance_pendulum

    def observe(self) -> np.ndarray:
        angle, speed = self.state.T
        return np.array([np.cos(angle), np.sin(angle), speed]).T


class Acrobot(_Twin):
    """`Acrobot-v1`."""

    observed = _symmetric(1, 1, 1, 1, 4 * np.pi, 9 * np.pi)
    actions = Categorical(3)
    time_limit = 500
    start_low, start_high = [-0.1] * 4, [0.1] * 4
    advance = physics.advance_acrobot

    def draw_starts(self, count: int) -> np.ndarray:
        return super().draw_starts(count).astype(np.float32)

    def observe(self) -> np.ndarray:
        upper, lower, *speeds = self.state.T
        return np.array([np.cos(upper), np.sin(upper), np.cos(lower), np.sin(lower), *speeds]).T


class MountainCar(_Twin):
    """`MountainCar-v0`."""

    observed = Bounded([-1.2, -0.07], [0.6, 0.07])
    actions: ClassVar[TensorSpec] = Categorical(3)
    time_limit = 200
    start_low, start_high = [-0.6, 0.0], [-0.4, 0.0]
    advance = physics.advance_mountain_car


class MountainCarContinuous(MountainCar):
    """`MountainCarContinuous-v0`."""

    actions = _symmetric(1)
    time_limit = 999
    advance = physics.advance_mountain_car_continuous


TWINS: dict[str, type[_Twin]] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
