"""PettingZoo's dicts by agent as arrays, with one fixed slot for each agent of a group."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.core.errors import EnvOutputError, UsageError
from canter.core.masks import MASK, MaskReader
from canter.core.record import FLAGS, Key, Record, key_parts
from canter.core.spaces import SpaceCodec
from canter.core.specs import Categorical, Composite, Unbounded
from canter.envs.adapters.gym_list import column

_TAKEN_NAMES = (*FLAGS, "next", "state", "collector")


def grouped(env: Any, group_map: Mapping[str, Sequence[Any]] | None) -> dict[str, list[Any]]:
    """`group_map`, checked. By default `red_0` and `red_1` make the group `red`, if their spaces agree."""
    agents = list(env.possible_agents)

    def are_alike(members: Sequence[Any]) -> bool:
        pairs = [(env.observation_space(agent), env.action_space(agent)) for agent in members]
        return bool(pairs) and pairs.count(pairs[0]) == len(pairs)

    if group_map is None:
        by_name: dict[str, list[Any]] = {}
        for agent in agents:
            by_name.setdefault(re.sub(r"(?<=.)_\d+$", "", str(agent)), []).append(agent)
        group_map = {}
        for name, named in by_name.items():
            group_map |= {name: named} if are_alike(named) else {str(each): [each] for each in named}
    elif not isinstance(group_map, Mapping):
        raise UsageError(f'group_map takes a dict such as {{"agents": {agents}}}, not {group_map!r}.')
    listed = [agent for members in group_map.values() for agent in members]
    if len(listed) != len(agents) or set(listed) != set(agents):
        raise UsageError(f"group_map must list each of {agents} once, but lists {listed}.")
    for name, members in group_map.items():
        if name in _TAKEN_NAMES:
            raise UsageError(f"A step already has the key {name!r}: give that group another name.")
        if not are_alike(members):
            raise UsageError(f"The group {name!r} needs agents with equal spaces: split {list(members)}.")
    return {name: list(members) for name, members in group_map.items()}


class AgentGroup:
    """Agents with the same spaces. Their arrays are `[1, agents, ...]`, under the group's name.

    `infos` are those of a reset. `observation_space` leaves out the mask of legal actions, which is read for a
    Discrete action or, with `masks_parts`, for any action that holds choices.
    """

    def __init__(
        self,
        name: str,
        agents: list[Any],
        env: Any,
        infos: Any,
        index_observations: bool,
        index_actions: bool,
        masks_parts: bool,
    ) -> None:
        self.name, self.agents, count = name, agents, len(agents)
        observed, acted = env.observation_space(agents[0]), env.action_space(agents[0])
        self._read_mask = MaskReader(acted)
        self._choices = self._read_mask.size if masks_parts or isinstance(acted, spaces.Discrete) else 0
        inside = isinstance(observed, spaces.Dict) and MASK in observed.spaces
        # A group that joins later is taken to have a mask in its info if the others have.
        known = [infos[agent] for agent in agents if agent in infos] or infos.values()
        self.offers_mask = bool(self._read_mask.size and (inside or any(MASK in info for info in known)))
        self.masked = bool(self.offers_mask and self._choices)
        self._mask_inside = self.masked and inside
        self._expects_no_mask = masks_parts and self._choices and not self.masked
        if self._mask_inside:
            observed = spaces.Dict([(key, part) for key, part in observed.items() if key != MASK])
        self.observation_space, self.action_space = observed, acted
        self._observations = SpaceCodec(observed, "observation", index_observations)
        self._actions = SpaceCodec(acted, "action", index_actions)
        self._observation_keys = nested_keys(self._observations, observed, (name, "observation"))
        self._action_keys = nested_keys(self._actions, acted, (name, "action"))

        seen, taken = self._observations.spec.expand(count), self._actions.spec.expand(count)
        self._blank = {key: spec.project(spec.zero()).numpy() for key, spec in seen.leaves().items()}
        specs: dict[str, Any] = {
            "observation": {path[1:]: seen[key] for key, path in self._observation_keys.items()},
            "action": {path[1:]: taken[key] for key, path in self._action_keys.items()},
            "reward": {("reward",): Unbounded((count, 1))},
            "done": {(flag,): flag_spec(count, 1) for flag in FLAGS},
        }
        if self.masked:
            specs["observation"][MASK,] = flag_spec(count, self._choices)
        self.specs = {kind: Composite(leaves, shape=(count,)) for kind, leaves in specs.items()}

    def observe(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Record:
        """An agent that has no observation gets zeros, or what is nearest to them in its space."""
        slots = [slot for slot, agent in enumerate(self.agents) if agent in observations]
        encoded = (
            self._observations.encode([observations[self.agents[slot]] for slot in slots]) if slots else {}
        )
        if len(slots) < len(self.agents):
            given, encoded = encoded, {key: blank.copy() for key, blank in self._blank.items()}
            for key, array in given.items():
                encoded[key][slots] = array
        record: Record = {path: encoded[key][None] for key, path in self._observation_keys.items()}
        if self.masked:
            legal = record[self.name, MASK] = np.ones((1, len(self.agents), self._choices), bool)
            for slot, agent in enumerate(self.agents):
                mask = (observations if self._mask_inside else infos).get(agent, {}).get(MASK)
                try:
                    legal[0, slot] = self._read_mask(mask)
                except EnvOutputError as error:
                    raise EnvOutputError(f"For {agent!r}: {error}") from None
        elif self._expects_no_mask and any(MASK in infos.get(agent, ()) for agent in self.agents):
            self._expects_no_mask = False
            warnings.warn(
                f"The {MASK} of {self.name!r} is not used: give it in reset's infos too.", stacklevel=2
            )
        return record

    def marks(self, agents: Collection[Any]) -> np.ndarray:
        return np.array([[agent in agents for agent in self.agents]])

    def rewards(self, rewards: Mapping[Any, Any]) -> np.ndarray:
        return column([rewards.get(agent, 0) for agent in self.agents], np.float32, "reward")[None]

    def actions(self, record: Record) -> dict[Any, Any]:
        for path in self._action_keys.values():
            if record[path].shape[1:2] != (len(self.agents),):
                raise UsageError(
                    f"{path!r} needs an action for each of {self.agents}, "
                    f"but has shape {list(record[path].shape[1:])}."
                )
        values = self._actions.decode({key: record[path][0] for key, path in self._action_keys.items()})
        return dict(zip(self.agents, values, strict=True))


def nested_keys(
    codec: SpaceCodec, space: spaces.Space, prefix: tuple[str, ...]
) -> dict[Key, tuple[str, ...]]:
    """Where each key of `codec` goes, when all that is in its space lies under `prefix`."""
    start = 0 if isinstance(space, spaces.Dict) else 1
    return {key: (*prefix, *key_parts(key)[start:]) for key in codec.keys}


def flag_spec(*shape: int) -> Categorical:
    return Categorical(2, shape, dtype=torch.bool)
