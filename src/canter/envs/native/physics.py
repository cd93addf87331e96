"""One step of each classic control task, for a batch.

Each kernel advances `state` in place and fills `observation`, `reward` and `terminated`. It returns False,
and changes nothing, when an action is no option of the env or is NaN.
"""

from math import cos, pi, sin

import numpy as np
from numpy import ndarray

from canter.core.jit import kernel

CART_LIMIT = 2.4
POLE_LIMIT = 12 * 2 * pi / 360


@kernel
def _all_between(values: ndarray, low: float, high: float) -> bool:
    for value in values.flat:  # noqa: SIM110 (numba has no generator expressions)
        if not low <= value <= high:
            return False
    return True


@kernel
def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@kernel
def _wrap(angle: float) -> float:
    return (angle + pi) % (2 * pi) - pi


@kernel
def advance_cart_pole(
    state: ndarray, action: ndarray, observation: ndarray, reward: ndarray, terminated: ndarray
) -> bool:
    """Barto, Sutton and Anderson (1983), by explicit Euler steps."""
    if not _all_between(action, 0, 1):
        return False
    gravity, pole_mass, total_mass, half_length, seconds = 9.8, 0.1, 1.1, 0.5, 0.02
    for row in range(len(state)):
        position, speed, angle, spin = state[row, 0], state[row, 1], state[row, 2], state[row, 3]
        sine, cosine = sin(angle), cos(angle)
        push = (20.0 * action[row] - 10.0 + pole_mass * half_length * spin * spin * sine) / total_mass
        inertia = half_length * (4 / 3 - pole_mass * cosine * cosine / total_mass)
        spin_rate = (gravity * sine - cosine * push) / inertia
        speed_rate = push - pole_mass * half_length * spin_rate * cosine / total_mass
        for column, rate in enumerate((speed, speed_rate, spin, spin_rate)):
            state[row, column] += seconds * rate
            observation[row, column] = state[row, column]
        reward[row, 0] = 1
        terminated[row, 0] = abs(position + seconds * speed) > CART_LIMIT or abs(state[row, 2]) > POLE_LIMIT
    return True


@kernel
def advance_pendulum(
    state: ndarray, action: ndarray, observation: ndarray, reward: ndarray, terminated: ndarray
) -> bool:
    if not _all_between(action, -np.inf, np.inf):
        return False
    seconds = 0.05
    for row in range(len(state)):
        angle, spin, torque = state[row, 0], state[row, 1], _clip(action[row, 0], -2.0, 2.0)
        reward[row, 0] = -(_wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2)
        spin = _clip(spin + (15 * sin(angle) + 3 * torque) * seconds, -8.0, 8.0)
        angle += spin * seconds
        state[row, 0], state[row, 1] = angle, spin
        observation[row, 0], observation[row, 1], observation[row, 2] = cos(angle), sin(angle), spin
    return True


@kernel
def _acrobot_accelerations(
    upper: float, lower: float, upper_spin: float, lower_spin: float, torque: float
) -> tuple[float, float]:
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


@kernel
def advance_acrobot(
    state: ndarray, action: ndarray, observation: ndarray, reward: ndarray, terminated: ndarray
) -> bool:
    """One Runge-Kutta step of 0.2 s; angles are wrapped and speeds clipped only after it."""
    if not _all_between(action, 0, 2):
        return False
    seconds = 0.2
    probe, slope, change = np.empty(4), np.zeros(4), np.empty(4)
    for row in range(len(state)):
        change[:] = 0
        for reach, weight in ((0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6)):
            for column in range(4):
                probe[column] = state[row, column] + reach * seconds * slope[column]
            slope[0], slope[1] = probe[2], probe[3]
            slope[2], slope[3] = _acrobot_accelerations(
                probe[0], probe[1], probe[2], probe[3], action[row] - 1.0
            )
            for column in range(4):
                change[column] += weight * seconds * slope[column]
        for link, fastest in enumerate((4 * pi, 9 * pi)):
            angle = state[row, link] = _wrap(state[row, link] + change[link])
            state[row, 2 + link] = _clip(state[row, 2 + link] + change[2 + link], -fastest, fastest)
            observation[row, 2 * link], observation[row, 2 * link + 1] = cos(angle), sin(angle)
            observation[row, 4 + link] = state[row, 2 + link]
        terminated[row, 0] = -cos(state[row, 0]) - cos(state[row, 0] + state[row, 1]) > 1
        reward[row, 0] = 0 if terminated[row, 0] else -1
    return True


@kernel
def _drive(state: ndarray, observation: ndarray, row: int, push: float, goal: float) -> bool:
    speed = _clip(state[row, 1] + push - 0.0025 * cos(3 * state[row, 0]), -0.07, 0.07)
    position = _clip(state[row, 0] + speed, -1.2, 0.6)
    if position == -1.2 and speed < 0:
        speed = 0.0
    state[row, 0], state[row, 1] = position, speed
    observation[row, 0], observation[row, 1] = position, speed
    return position >= goal and speed >= 0


@kernel
def advance_mountain_car(
    state: ndarray, action: ndarray, observation: ndarray, reward: ndarray, terminated: ndarray
) -> bool:
    """Moore (1990)."""
    if not _all_between(action, 0, 2):
        return False
    for row in range(len(state)):
        terminated[row, 0] = _drive(state, observation, row, 0.001 * (action[row] - 1), 0.5)
        reward[row, 0] = -1
    return True


@kernel
def advance_mountain_car_continuous(
    state: ndarray, action: ndarray, observation: ndarray, reward: ndarray, terminated: ndarray
) -> bool:
    """The push is clipped but its cost is not, and the state is rounded to float32, as in Gymnasium."""
    if not _all_between(action, -np.inf, np.inf):
        return False
    for row in range(len(state)):
        terminated[row, 0] = _drive(state, observation, row, 0.0015 * _clip(action[row, 0], -1.0, 1.0), 0.45)
        state[row, 0], state[row, 1] = observation[row, 0], observation[row, 1]
        reward[row, 0] = 100.0 * terminated[row, 0] - 0.1 * action[row, 0] ** 2
    return True
