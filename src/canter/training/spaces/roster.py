"""What a team of agents observes and takes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from canter.core.errors import EnvOutputError
from canter.core.masks import MASK
from canter.core.record import Key, Record, key_parts
from canter.training.spaces.features import Features
from canter.training.spaces.interface import Interface

if TYPE_CHECKING:
    from canter.envs.adapters.agent_groups import AgentGroup

AGENT = "agent"  # Agents that share a network also observe which of them they are.


@dataclass(frozen=True)
class Group:
    """Agents with one network. To it each agent of each env is a row, and `interface` is that of a row."""

    name: str
    agents: list[str]
    interface: Interface

    @classmethod
    def of(cls, group: AgentGroup, use_mask: bool) -> Group:
        count = len(group.agents)
        observed = [("observation", group.observation_space)] + [(AGENT, spaces.Discrete(count))] * (
            count > 1
        )
        mask_key = MASK if group.masked and use_mask else None
        interface = Interface(spaces.Dict(observed), spaces.Dict(action=group.action_space), mask_key)
        return cls(group.name, [str(agent) for agent in group.agents], interface)

    @cached_property
    def keys(self) -> dict[Key, Key]:
        """Where a step holds each thing that the network reads."""
        own = [*self.interface.observation_codec.keys, self.interface.mask_key]
        return {key: (self.name, *key_parts(key)) for key in own if key not in (AGENT, None)}

    def features(self, step: Record, present: np.ndarray) -> Record:
        """`Features` of `[envs × agents]` rows. Those that are not `present` are made from zeros."""
        rows = {
            key: step[path].reshape(len(present), *step[path].shape[2:]) for key, path in self.keys.items()
        }
        for key, array in rows.items() if not present.all() else ():
            rows[key] = array.copy()
            rows[key][~present] = key == MASK
        rows[AGENT] = np.arange(len(present)) % len(self.agents)
        return checked_features(self.interface.features, rows, f"the group {self.name!r}")

    def env_actions(self, action: np.ndarray) -> Record:
        actions = self.interface.actions(action).items()
        return {(self.name, *key_parts(key)): self.by_env(array) for key, array in actions}

    def by_env(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(rows) // len(self.agents), len(self.agents), *rows.shape[1:])


@dataclass(frozen=True)
class Roster:
    groups: list[Group]

    def to_json(self) -> dict[str, Any]:
        return {"groups": [[group.name, group.agents, group.interface.to_json()] for group in self.groups]}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Roster:
        return cls(
            [Group(name, agents, Interface.from_json(each)) for name, agents, each in values["groups"]]
        )

    def named(self, figure: str, group: Group) -> str:
        return figure if len(self.groups) == 1 else f"{figure}/{group.name}"


def checked_features(features: Features, record: Record, whose: str) -> Record:
    if key := features.misfit(record):
        raise EnvOutputError(f"The env gave {whose} {key!r} that is not finite, or is outside its space.")
    return features(record)
