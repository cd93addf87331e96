"""Batched numba twins of Gymnasium's classic control envs."""

from canter.envs.native.classic import (
    TWINS,
    Acrobot,
    CartPole,
    MountainCar,
    MountainCarContinuous,
    Pendulum,
)

__all__ = ["TWINS", "Acrobot", "CartPole", "MountainCar", "MountainCarContinuous", "Pendulum"]
