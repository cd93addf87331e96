"""Envs of the learning rows that an id alone does not give."""

import gymnasium


def door_key() -> gymnasium.Env:
    """Without its `mission`, which is text and never changes."""
    env = gymnasium.make("minigrid:MiniGrid-DoorKey-5x5-v0")
    return gymnasium.wrappers.FilterObservation(env, ["image", "direction"])
