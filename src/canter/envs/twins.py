"""Gymnasium's classic control envs as `KernelEnv`s, which `canter train` takes in their place."""

from math import cos, pi, sin
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from canter.envs.kernel.env import KernelEnv

_CART_LIMIT = 2.4
_POLE_LIMIT = 12 * 2 * pi / 360


def _symmetric(*high: float) -> Box:
    return Box(-np.float32(high), np.float32(high))  # type: ignore[arg-type]


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _wrap(angle: float) -> float:
    return (angle + pi) % (2 * pi) - pi


class _Twin(KernelEnv):
    size: int

    def __init__(self) -> None:
        self.state: Any = np.zeros(self.size)

    def scatter(self, reach: float) -> None:
        for place in range(len(self.state)):
            self.state[place] = reach * (2 * self.np_random.random() - 1)


class CartPole(_Twin):
    """`CartPole-v1`: Barto, Sutton and Anderson (1983), by explicit Euler steps."""

    observation_space, action_space = (
        _symmetric(2 * _CART_LIMIT, np.inf, 2 * _POLE_LIMIT, np.inf),
        Discrete(2),
    )
    size, max_episode_steps = 4, 500

    def reset(self) -> Any:  # type: ignore[override]
        self.scatter(0.05)
        return self.state

    def step(self, action: int) -> Any:
        gravity, pole_mass, total_mass, half_length, seconds = 9.8, 0.1, 1.1, 0.5, 0.02
        _, speed, angle, spin = state = self.state
        sine, cosine = sin(angle), cos(angle)
        push = (20.0 * action - 10.0 + pole_mass * half_length * spin * spin * sine) / total_mass
        inertia = half_length * (4 / 3 - pole_mass * cosine * cosine / total_mass)
        spin_rate = (gravity * sine - cosine * push) / inertia
        speed_rate = push - pole_mass * half_length * spin_rate * cosine / total_mass
        for place, rate in enumerate((speed, speed_rate, spin, spin_rate)):
            state[place] += seconds * rate
        return state, 1.0, abs(state[0]) > _CART_LIMIT or abs(state[2]) > _POLE_LIMIT


class Pendulum(_Twin):
    """`Pendulum-v1`."""

    observation_space, action_space = _symmetric(1, 1, 8), _symmetric(2)
    size, max_episode_steps = 2, 200

    def reset(self) -> Any:  # type: ignore[override]
        self.scatter(1.0)
        self.state[0] *= pi
        return cos(self.state[0]), sin(self.state[0]), self.state[1]

    def step(self, action: np.ndarray) -> Any:
        (angle, spin), torque, seconds = self.state, _clip(action[0], -2.0, 2.0), 0.05
        cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = self.state[1] = _clip(spin + (15 * sin(angle) + 3 * torque) * seconds, -8.0, 8.0)
        angle = self.state[0] = angle + spin * seconds
        return (cos(angle), sin(angle), spin), -cost, False


class Acrobot(_Twin):
    """`Acrobot-v1`: one Runge-Kutta step of 0.2 s. Angles are wrapped and speeds clipped only after it."""

    observation_space, action_space = _symmetric(1, 1, 1, 1, 4 * pi, 9 * pi), Discrete(3)
    size, max_episode_steps = 4, 500

    def reset(self) -> Any:  # type: ignore[override]
        self.scatter(0.1)
        return self.observe()

    def step(self, action: int) -> Any:
        state, seconds, slope, change = self.state, 0.2, np.zeros(4), np.zeros(4)
        for reach, weight in (0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6):
            upper, lower, upper_spin, lower_spin = state + reach * seconds * slope
            slope[0], slope[1] = upper_spin, lower_spin
            slope[2], slope[3] = self.accelerations(upper, lower, upper_spin, lower_spin, action - 1.0)
            change += weight * seconds * slope
        for link, fastest in enumerate((4 * pi, 9 * pi)):
            state[link] = _wrap(state[link] + change[link])
            state[2 + link] = _clip(state[2 + link] + change[2 + link], -fastest, fastest)
        is_up = -cos(state[0]) - cos(state[0] + state[1]) > 1
        return self.observe(), is_up - 1.0, is_up

    def observe(self) -> Any:
        upper, lower, upper_spin, lower_spin = self.state
        return cos(upper), sin(upper), cos(lower), sin(lower), upper_spin, lower_spin

    @staticmethod
    def accelerations(upper: float, lower: float, upper_spin: float, lower_spin: float, torque: float) -> Any:
        """Sutton and Barto's equations, with unit masses, lengths and inertias and centres at 0.5."""
        upper_inertia, coupling = 3.5 + cos(lower), 1.25 + 0.5 * cos(lower)
        lower_weight = 4.9 * sin(upper + lower)
        upper_load = (
            14.7 * sin(upper) + lower_weight - 0.5 * sin(lower) * lower_spin * (lower_spin + 2 * upper_spin)
        )
        lower_load = (
            torque + coupling / upper_inertia * upper_load - 0.5 * upper_spin**2 * sin(lower) - lower_weight
        )
        lower_rate = lower_load / (1.25 - coupling**2 / upper_inertia)
        return -(coupling * lower_rate + upper_load) / upper_inertia, lower_rate


class MountainCar(_Twin):
    """`MountainCar-v0`: Moore (1990)."""

    observation_space: Any = Box(np.float32([-1.2, -0.07]), np.float32([0.6, 0.07]))  # type: ignore[arg-type]
    action_space: Any = Discrete(3)
    size, max_episode_steps = 2, 200

    def reset(self) -> Any:  # type: ignore[override]
        self.state[0], self.state[1] = self.np_random.uniform(-0.6, -0.4), 0
        return self.state

    def step(self, action: Any) -> Any:
        return self.state, -1.0, self.drive(0.001 * (action - 1), goal=0.5)

    def drive(self, push: float, goal: float) -> bool:
        speed = _clip(self.state[1] + push - 0.0025 * cos(3 * self.state[0]), -0.07, 0.07)
        position = self.state[0] = _clip(self.state[0] + speed, -1.2, 0.6)
        speed = self.state[1] = max(speed, 0.0) if position == -1.2 else speed
        return position >= goal and speed >= 0


class MountainCarContinuous(MountainCar):
    """`MountainCarContinuous-v0`. The push is clipped but its cost is not, and the state is rounded to float32."""

    action_space, max_episode_steps = _symmetric(1), 999

    def step(self, action: np.ndarray) -> Any:
        has_arrived = self.drive(0.0015 * _clip(action[0], -1.0, 1.0), goal=0.45)
        self.state[0], self.state[1] = np.float32(self.state[0]), np.float32(self.state[1])
        return self.state, 100.0 * has_arrived - 0.1 * action[0] ** 2, has_arrived


TWINS: dict[str, type[KernelEnv]] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
