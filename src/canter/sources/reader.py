"""How a source reads an env's spaces: by today's rules, or as the run whose networks go on has read them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from canter.core.errors import UsageError
from canter.core.masks import option_counts
from canter.core.spaces import walk_space
from canter.training.spaces.interface import VERSION, Interface, same_space, stored_largest

READER = "_reader"  # Where a source's opener finds it among the settings.
OF_UNKNOWN_RUN = {"version": 1}  # Only a run from before version 2 can fail to say how it read its spaces.


@dataclass(frozen=True)
class Reader:
    """Makes the choices that the spaces alone leave open.

    Attributes:
        purpose: a run that starts tries its env out first, and one that resumes needs the very same spaces.
        takes_parts: whether the algorithm can give each part of an action a head.
        earlier: the stored interface of the run whose networks go on, if there is one.
        max_entities: the user's setting. Likewise `frame_stack`.
    """

    purpose: Literal["start", "resume", "evaluate"] = "start"
    takes_parts: bool = True
    earlier: Mapping[str, Any] | None = None
    max_entities: int | None = None
    frame_stack: int | None = None

    @property
    def version(self) -> int:
        if self.earlier is None:
            return VERSION
        groups = self.earlier.get("groups")
        return (groups[0][2] if groups else self.earlier).get("version", 1)

    def of_group(self, index: int) -> "Reader":
        """For that group of a team."""
        groups = (self.earlier or {}).get("groups", ())
        return replace(self, earlier=groups[index][2]) if index < len(groups) else self

    def require_same_team(self, agents: dict[str, list[str]]) -> None:
        before = {name: members for name, members, _ in (self.earlier or {}).get("groups", ())}
        if self.purpose == "resume" and before and before != agents:
            raise _changed([f"its agents were {before} and are now {agents}"])

    def read(self, interface: Interface) -> Interface:
        """`interface`, which holds the spaces alone, with the choices of how to read them."""
        space, earlier = interface.action_space, self.earlier
        choices = len(option_counts(space))
        has_numbers = any(getattr(leaf.dtype, "kind", "") == "f" for _, leaf in walk_space(space))
        in_parts = self.takes_parts and choices > 0 and choices + has_numbers > 1
        interface = replace(interface, frame_stack=self.frame_stack or (earlier or {}).get("frame_stack", 1))
        if earlier is None:
            return replace(interface, in_parts=in_parts, capacity=self.max_entities or 1)
        if self.purpose == "resume" and "action_space" in earlier:
            _require_same_spaces(Interface.from_json(earlier), interface)
            if self.max_entities not in (None, capacity := earlier.get("capacity")):
                raise UsageError(
                    f"This run's steps are stored with room for {capacity} entities. To change max_entities, "
                    "start a new run with --init-from."
                )
        return replace(
            interface,
            version=self.version,
            in_parts=in_parts and earlier.get("in_parts", False),
            by_key=earlier.get("by_key", False),
            capacity=self.max_entities or earlier.get("capacity", 1),
            largest=stored_largest(earlier),
        )

    def overlooks_mask(self, known_to_version_1: bool) -> bool:
        """Whether the earlier run learned without a mask that the env has. That is said."""
        if overlooks := self.version == 1 and not known_to_version_1:
            warnings.warn(
                "This run began before canter read masks of this form, so it goes on without the env's mask. "
                "A new run uses it.",
                stacklevel=2,
            )
        return overlooks


JOINT = Reader(takes_parts=False)  # One choice among all combinations of an action's parts.


def reader_in(settings: Mapping[str, Any]) -> Reader:
    own = {name: settings.get(name) for name in ("max_entities", "frame_stack")}
    return replace(settings.get(READER) or JOINT, **own)


def _require_same_spaces(before: Interface, now: Interface) -> None:
    changes = [
        f"its {name.replace('_', ' ')} was {getattr(before, name)} and is now {getattr(now, name)}"
        for name in ("observation_space", "action_space")
        if not same_space(getattr(before, name), getattr(now, name))
    ]
    if before.mask_key != now.mask_key:
        changes.append(f"it {'now has a' if now.mask_key else 'no longer has its'} mask of legal actions")
    if changes:
        raise _changed(changes)


def _changed(changes: list[str]) -> UsageError:
    return UsageError(
        f"The env has changed since this run began: {', and '.join(changes)}. "
        "Put the env back as it was, or start a new run with --init-from."
    )
