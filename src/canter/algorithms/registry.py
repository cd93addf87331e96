"""The algorithms by name. Listing them loads none of them."""

import importlib
from typing import Any, Literal, NamedTuple

from canter.core.errors import UsageError, suggest

ActionKind = Literal["discrete", "continuous", "unbounded continuous"]
_ANY: tuple[ActionKind, ...] = ("discrete", "continuous", "unbounded continuous")


class Entry(NamedTuple):
    class_name: str
    summary: str
    actions: tuple[ActionKind, ...] = ()  # That it takes in an env or a dataset.
    offline: bool = False  # It learns from a dataset, not in an env.
    family: str = "envs.agent"  # The module of `canter.runs` that reads its ENV and has its kind of agent.
    unit: str = "frame"  # What its `frames` count.


ALGORITHMS = {
    "ppo": Entry("PPO", "proximal policy optimisation: the first one to try", _ANY),
    "a2c": Entry("A2C", "advantage actor-critic: one update for each short rollout", _ANY),
    "reinforce": Entry("Reinforce", "the plain policy gradient, with a baseline", _ANY),
    "dqn": Entry("DQN", "deep Q-learning: values of discrete actions, from replayed steps", ("discrete",)),
    "ddpg": Entry(
        "DDPG", "deep deterministic policy gradient: an actor that climbs one critic", ("continuous",)
    ),
    "td3": Entry("TD3", "twin delayed DDPG: steadier, with two critics", ("continuous",)),
    "sac": Entry(
        "SAC", "soft actor-critic: the first to try when frames are dear", ("discrete", "continuous")
    ),
    "redq": Entry("REDQ", "SAC with many critics and many updates: the fewest frames", ("continuous",)),
    "iql": Entry(
        "IQL", "implicit Q-learning: the first to try on a dataset", _ANY, offline=True, unit="update"
    ),
    "cql": Entry(
        "CQL",
        "conservative Q-learning, from a dataset",
        ("discrete", "continuous"),
        offline=True,
        unit="update",
    ),
    "alphazero": Entry(
        "AlphaZero", "tree search and self-play, for board games", family="families.games", unit="position"
    ),
    "mappo": Entry(
        "MAPPO", "PPO for several agents, with a central or independent critic", family="families.teams"
    ),
    "grpo": Entry(
        "GRPO",
        "post-trains a language model on prompts and your reward",
        family="families.prompts",
        unit="completion",
    ),
}


def algorithm_entry(name: str) -> Entry:
    if name not in ALGORITHMS:
        hint = suggest(str(name), ALGORITHMS)
        raise UsageError(f"There is no algorithm {name!r}.{hint} The algorithms are {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[name]


def algorithm_class(name: str) -> Any:
    class_name = algorithm_entry(name).class_name
    return getattr(importlib.import_module(f"{__package__}.{name}"), class_name)


def fitting_algorithms(kind: ActionKind, offline: bool = False) -> list[str]:
    return [name for name, entry in ALGORITHMS.items() if kind in entry.actions and entry.offline == offline]


def require_fit(name: str, kind: ActionKind, offline: bool = False) -> None:
    entry, fitting = algorithm_entry(name), ", ".join(fitting_algorithms(kind, offline))
    if offline and not entry.offline:
        raise UsageError(
            f"{name} must act in an env, so it cannot learn from a dataset. These can: {fitting}."
        )
    if entry.offline and not offline:
        raise UsageError(
            f"{name} learns from a dataset: name one as minari:ID, which `canter eval RUN --record ID` writes. "
            f"These learn in this env: {fitting}."
        )
    if kind not in entry.actions:
        raise UsageError(f"{name} cannot take this env's {kind} actions. These can: {fitting}.")
