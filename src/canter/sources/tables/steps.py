"""A table's rows as the steps of episodes."""

import itertools
import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core.errors import UsageError
from canter.core.masks import MASK
from canter.core.record import Record
from canter.core.spaces import SpaceCodec, assemble, walk_space
from canter.sources.reader import Reader
from canter.sources.tables.cells import Table
from canter.sources.tables.roles import Roles, bare, listed
from canter.training.experience.dataset import Episode
from canter.training.spaces.interface import Interface

_MOST_CHOICES = 256  # Whole numbers with more combinations are taken for amounts.
_BEYOND_BOUNDS = 1.05  # As a multiple of the range's radius. Less may be rounding.


class LoggedSteps:
    """The columns that have a role, read and checked."""

    def __init__(self, path: str, columns: Mapping[str, Any]) -> None:
        roles = Roles(columns)
        self._table = table = Table(Path(path).expanduser(), roles.is_header)
        self._places = roles.places(table.names, table.path)
        self._columns = {
            place: table.labels(place) if role == "episode" else table.numbers(place)
            for role, own in self._places.items()
            for place in own
        }
        lengths = {table.names[place]: len(column) for place, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise UsageError(
                f"Each array of {path} needs a row for each step, but their lengths are {lengths}."
            )
        self.count, self.has_rewards = max(lengths.values()), "reward" in self._places
        self.has_mask = "action_mask" in self._places
        labels = self._single("episode")
        self._order = np.argsort(
            labels, kind="stable"
        )  # A log of several envs may interleave their episodes.
        done, truncated = self._flags("done"), self._flags("truncated")
        self._terminated = self._flags("terminated") if "terminated" in self._places else done & ~truncated
        self._ends = done | truncated | self._terminated | (np.diff(labels[self._order], append=-1) != 0)

    def describe(self) -> str:
        names = self._table.names
        read = "; ".join(
            f"{role} from {listed([names[each] for each in own])}" for role, own in self._places.items()
        )
        return f"{self.count:,} steps in {self._ends.sum():,} episodes ({read})"

    def interface(self, use_mask: bool, reader: Reader) -> Interface:
        """The narrowest spaces that hold the data."""
        observed, acted = self._joined("observation"), self._joined("action")
        is_picture = observed.dtype == np.uint8 and observed.ndim > 2
        shape = observed.shape[1:]
        observation_space = (
            spaces.Box(0, 255, shape, np.uint8) if is_picture else spaces.Box(-np.inf, np.inf, shape)
        )
        action_space = _space_of_actions(acted.reshape(self.count, -1).astype(np.float64))
        if (masked := use_mask and self.has_mask) and acted[0].size == 1:
            action_space = spaces.Discrete(
                self._joined("action_mask")[0].size, start=min(int(acted.min()), 0)
            )
        masked = masked and not isinstance(action_space, spaces.Box)
        interface = reader.read(
            Interface(observation_space, action_space, MASK if masked else None, from_data=True)
        )
        if reader.earlier is not None or not interface.has_images:
            return interface
        return interface.scaled_by({interface.observation_codec.keys[0]: float(abs(observed).max())})

    def episodes(self, interface: Interface, needs_next: bool) -> list[Episode]:
        """All steps as one `Episode`. With `needs_next`, but for those of which nobody knows what followed."""
        if interface.sequences:
            raise UsageError("A table cannot hold a Sequence space. Observe a fixed number of entities.")
        seen, ends, terminated = self._features("observation", interface), self._ends.copy(), self._terminated
        action, kept = self._actions(interface, seen.get(MASK)), np.ones(self.count, bool)
        after = np.arange(self.count) + ~ends
        following = {key: array[after] for key, array in seen.items()}
        if "next_observation" in self._places:
            logged, jumps = self._features("next_observation", interface), np.zeros(self.count, bool)
            for key in interface.features.keys:  # No n-step return or frame stack may span a gap in the log.
                jumps |= (logged[key] != following[key]).reshape(self.count, -1).any(1)
            ends |= jumps
            if interface.mask_beside:
                logged[MASK] = following[MASK] | ends[:, None]
            following = logged
        elif needs_next:
            if not self._places.keys() & {"episode", "terminated", "truncated", "done"}:
                message = (
                    f"No column of {self._table.path} ends an episode, so all its rows are taken for one."
                )
                warnings.warn(
                    f"{message} Name any with --columns terminated=NAME or episode=NAME.", stacklevel=2
                )
            kept = ~ends | terminated
            ends[:-1] |= ~kept[1:]
        if not kept.any():
            raise UsageError(
                f"Each episode of {self._table.path} has one row, so nothing says what followed a step. "
                "Add next_obs columns, or a terminated column."
            )
        reward, truncated = self._single("reward")[self._order], ends & ~terminated
        seen, following = ({key: array[kept] for key, array in each.items()} for each in (seen, following))
        return [Episode(seen, action[kept], reward[kept], terminated[kept], truncated[kept], following)]

    def _features(self, role: str, interface: Interface) -> Record:
        seen = self._encoded(role, interface.observation_space, interface.observation_codec)
        if interface.mask_beside:
            options = spaces.MultiBinary(interface.read_mask.size)
            seen[interface.mask_beside] = (
                self._encoded("action_mask", options, SpaceCodec(options, MASK, True))[MASK]
                if self.has_mask
                else np.ones((self.count, *options.shape), bool)
            )
        return interface.features(seen)

    def _actions(self, interface: Interface, legal: Any) -> np.ndarray:
        actions = interface.actions
        action = actions.inverse(self._encoded("action", interface.action_space, interface.action_codec))
        for row in np.flatnonzero(~legal[np.arange(self.count), action])[:1] if legal is not None else ():
            fault = "holds an action that the mask forbids, which --no-action-mask overlooks"
            raise self._table.refusal(self._order[row], self._places["action"][0], fault)
        if actions.kind != "continuous":
            return action
        if beyond := int((abs(action) > _BEYOND_BOUNDS).any(1).sum()):
            message = f"{beyond:,} actions in {self._table.path} are clipped to {interface.action_space}."
            warnings.warn(message, stacklevel=2)
        return action.clip(-1, 1)

    def _encoded(self, role: str, space: spaces.Space, codec: SpaceCodec) -> Record:
        """The role's numbers fill the leaves of `space`, by their names or else one after another."""
        flat, leaves = self._joined(role).reshape(self.count, -1), dict[Any, Any](walk_space(space))
        ends = [0, *itertools.accumulate(math.prod(leaf.shape) for leaf in leaves.values())]
        places = [place for place in self._places[role] for _ in range(self._columns[place][0].size)]
        if len(places) != ends[-1]:
            names = listed([self._table.names[place] for place in self._places[role]])
            raise UsageError(
                f"The {role} in {self._table.path} has {len(places)} numbers ({names}), but {space} has "
                f"{ends[-1]}. Name the right ones with --columns {role}=NAME,NAME."
            )
        order = _by_entry([self._table.names[place] for place in places], leaves, ends, self._table.path)
        flat, places, values = flat[:, order], [places[each] for each in order], {}
        for (path, leaf), (start, end) in zip(leaves.items(), itertools.pairwise(ends), strict=True):
            part = flat[:, start:end]
            for row, column in np.argwhere(_is_outside(part, leaf))[:1]:
                fault = f"holds {part[row, column]:g}, which is outside {leaf}"
                raise self._table.refusal(row, places[start + column], fault)
            values[path] = part[self._order].astype(leaf.dtype).reshape(self.count, *leaf.shape)
        return codec.encode_batch(assemble(space, (), values.__getitem__))

    def _joined(self, role: str) -> np.ndarray:
        columns = [self._columns[place] for place in self._places[role]]
        if len(columns) == 1 and columns[0].ndim > 1:
            return columns[0]
        return np.concatenate([column.reshape(self.count, -1) for column in columns], 1)

    def _single(self, role: str) -> np.ndarray:
        """One number for each row, or zeros if the table lacks the role."""
        if role not in self._places:
            return np.zeros(self.count)
        if (column := self._joined(role)).size != self.count:
            raise self._table.refusal(0, self._places[role][0], "holds several numbers, and must hold one")
        return column.reshape(-1)

    def _flags(self, role: str) -> np.ndarray:
        column = self._single(role)
        for row in np.flatnonzero((column != 0) & (column != 1))[:1]:
            raise self._table.refusal(row, self._places[role][0], f"holds {column[row]:g}, not true or false")
        return column[self._order] != 0


def _by_entry(names: list[str], leaves: dict[Any, Any], ends: list[int], file: Any) -> list[int]:
    """The order in which columns of these names fill the leaves. Gymnasium sorts a Dict's keys, which few expect."""
    keys = [bare("_".join(map(str, path))) if path and isinstance(path[0], str) else "" for path in leaves]
    by_place = np.repeat(np.arange(len(keys)), np.diff(ends))

    def owner(name: str) -> int:
        fitting = [key for key in keys if key and re.fullmatch(rf"{re.escape(key)}([\W_\d].*)?", bare(name))]
        return keys.index(max(fitting, key=len)) if fitting else -1

    owners = np.array([owner(name) for name in names])
    order = np.argsort(owners, kind="stable") if (owners >= 0).all() else np.arange(len(names))
    if ((owners[order] >= 0) & (owners[order] != by_place)).any():
        wanted = ", ".join(
            f"{'.'.join(map(str, path))} ({size})" for path, size in zip(leaves, np.diff(ends), strict=True)
        )
        raise UsageError(
            f"The columns {listed(names)} of {file} do not line up with the env's entries, which are {wanted}. "
            "Name each column after its entry, or give them in that order with --columns."
        )
    return order.tolist()


def _space_of_actions(acted: np.ndarray) -> spaces.Space:
    low, high = acted.min(0), acted.max(0)
    start = np.minimum(low, 0)
    if (acted % 1).any() or np.prod(high - start + 1) > _MOST_CHOICES:
        return spaces.Box(low.astype(np.float32), high.astype(np.float32))
    counts, first = (high - start + 1).astype(np.int64), start.astype(np.int64)
    return (
        spaces.Discrete(counts[0], start=first[0])
        if len(counts) == 1
        else spaces.MultiDiscrete(counts, start=first)
    )


def _is_outside(numbers: np.ndarray, leaf: Any) -> np.ndarray:
    if leaf.dtype.kind == "f":
        return np.zeros((0, 0), bool)
    if isinstance(leaf, spaces.Box):
        low, high = leaf.low.ravel(), leaf.high.ravel()
    elif isinstance(leaf, spaces.MultiBinary):
        low, high = np.array([0, 1])
    else:
        low = np.ravel(leaf.start)
        high = low + np.ravel(leaf.nvec if isinstance(leaf, spaces.MultiDiscrete) else leaf.n) - 1
    return (numbers < low) | (numbers > high) | (numbers % 1 != 0)
