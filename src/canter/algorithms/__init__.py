"""canter's algorithms and their settings, to subclass. Each is one file, and is loaded when it is first used."""

import importlib
from typing import Any

# By the name of its file, each one's class and what it is for.
_BUILT_IN = {
    "ppo": ("PPO", "proximal policy optimisation: takes every space, and needs many frames"),
    "a2c": ("A2C", "advantage actor-critic: one update for each short rollout"),
    "reinforce": ("Reinforce", "the plain policy gradient, with a baseline"),
    "dqn": ("DQN", "deep Q-learning: values of discrete actions, from replayed steps"),
    "ddpg": ("DDPG", "deep deterministic policy gradient: an actor that climbs one critic"),
    "td3": ("TD3", "twin delayed DDPG: steadier, with two critics"),
    "sac": ("SAC", "soft actor-critic: the usual baseline when frames are dear"),
    "redq": ("REDQ", "SAC with many critics and many updates: the fewest frames"),
    "stride": ("Stride", "canter's own off-policy algorithm: learns most envs with no tuning"),
    "bc": ("BC", "behaviour cloning: copies the actions of a dataset"),
    "iql": ("IQL", "implicit Q-learning: the first to try on a dataset"),
    "cql": ("CQL", "conservative Q-learning, from a dataset"),
    "alphazero": ("AlphaZero", "tree search and self-play, for board games"),
    "mappo": ("MAPPO", "PPO for several agents, with a central or independent critic"),
    "grpo": ("GRPO", "post-trains a language model on prompts and your reward"),
}
_AUTO, _ABOUT_AUTO = "auto", "chooses one of the others, and its settings, from what ENV is"
_FILES = {kind + suffix: file for file, (kind, _) in _BUILT_IN.items() for suffix in ("", "Settings")}
__all__ = list(_FILES)


def __getattr__(name: str) -> Any:
    if name not in _FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_FILES[name]}"), name)
