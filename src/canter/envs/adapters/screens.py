"""Has ALE draw its screen straight into a rollout's array."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, TimeLimit


def can_draw_in_place(env: gymnasium.Env) -> bool:
    """Whether `env` observes ALE's own colour screen, which no wrapper changes or keeps."""
    while type(env) in (OrderEnforcing, TimeLimit):
        env = env.env  # type: ignore[attr-defined]
    is_stock = type(env).__module__ == "ale_py.env" and "_get_obs" not in vars(env)
    return is_stock and hasattr(env, "_get_obs") and (env.observation_space.shape or ())[2:] == (3,)


class Screen:
    """Stands in for an Atari env's way to observe, between `aim` and `release`."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._game: Any = env.unwrapped

    def aim(self, place: np.ndarray) -> None:
        def observe() -> np.ndarray:
            self._game.ale.getScreenRGB(place)
            return place

        self._game._get_obs = observe

    def release(self) -> None:
        vars(self._game).pop("_get_obs", None)
