"""Finds which of a table's columns hold the observation, the action and the rest of a step."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

from canter.core.errors import UsageError, suggest

# A column has the first role that its name fits.
_NAMES = {
    "next_observation": r"next_?obs.*",
    "observation": r"obs.*",
    "action_mask": r"action_?mask.*",
    "action": r"action(?!.*prob).*",
    "reward": r"rewards?",
    "terminated": r"(is_)?(terminated|terminals?|terminations?)",
    "truncated": r"(is_)?(truncated|truncations?|timeouts?)",
    "done": r"(is_)?dones?",
    "episode": r"episodes?|episode_ids?",
}
_SINGLE = ("reward", "terminated", "truncated", "done", "episode")
_MOST_NAMES_SHOWN = 12


class Roles:
    """`named` is `--columns`. A role that it leaves out goes by the usual names."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named: dict[str, list[str]] = {}
        for key, value in named.items():
            role = _usual_role(key)
            if role is None or role in self._named:
                raise UsageError(f"--columns takes each of {', '.join(_NAMES)} at most once: got {key}.")
            names = value if isinstance(value, list | tuple) else str(value).split(",")
            self._named[role] = [str(name) for name in names]

    def is_header(self, names: Sequence[str]) -> bool:
        return all(any(self._fits(name, role) for name in names) for role in ("observation", "action"))

    def places(self, names: Sequence[str], file: Any) -> dict[str, list[int]]:
        """For each role that the table has, the places of its columns among `names`."""
        found = {
            role: [place for name in wanted for place in _named_places(name, names, file)]
            for role, wanted in self._named.items()
        }
        taken = {place for own in found.values() for place in own}
        free = {place: name for place, name in enumerate(names) if place not in taken}
        for role in (role for role in _NAMES if role not in found):
            if own := [place for place, name in free.items() if _usual_role(name) == role]:
                found[role] = _in_order(own, names)
        for role in (role for role in ("observation", "action") if role not in found):
            raise UsageError(
                f"{file} has no {role} column: its columns are {listed(names)}. "
                f"Start the name with {role}, or say --columns {role}=NAME,NAME."
            )
        if "next_observation" not in self._named:
            found |= _paired(found["observation"], free, names)
        for role, own in found.items():
            if len({_plain(names[place]) for place in own}) < len(own) or (role in _SINGLE and len(own) > 1):
                raise UsageError(
                    f"{file} has the {role} twice, in {listed([names[place] for place in own])}. Keep one of them."
                )
        return found

    def _fits(self, name: str, role: str) -> bool:
        if role not in self._named:
            return _usual_role(name) == role
        return any(_matches(name, wanted) for wanted in self._named[role])


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES_SHOWN} more" * (len(names) > _MOST_NAMES_SHOWN)
    return ", ".join(f"{name:.40}" for name in names[:_MOST_NAMES_SHOWN]) + more


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _usual_role(name: str) -> str | None:
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(pattern, _plain(name))), None)


def bare(name: str) -> str:
    """Without the word for its role: obs_stock, next_observation_stock and stock all name one thing."""
    return _without_role(_without_next(name))


def _without_role(name: str) -> str:
    return re.sub(r"^(observations?|obs|actions?)[_./]?", "", name)


def _without_next(name: str) -> str:
    return re.sub(r"^next_?|(?<=^obs)_next(?=_|$)|_next$", "", _plain(name), count=1)


def _paired(observed: list[int], free: Mapping[int, str], names: Sequence[str]) -> dict[str, list[int]]:
    """The observed columns and their next ones in the same order, if each has one that is named after it."""
    following = {
        _without_role(_without_next(name)): place
        for place, name in free.items()
        if _without_next(name) != _plain(name)
    }
    # A name such as obs_time_to_next is a next one only if there is a column that it could follow.
    present = {_without_role(_plain(names[place])) for place in observed}
    following = {name: place for name, place in following.items() if name in present}
    own = _in_order([place for place in observed if place not in following.values()], names)
    paired = [following.get(_without_role(_plain(names[place])), -1) for place in own]
    is_whole = own and -1 not in paired and {*observed} <= {*own, *paired}
    return {"observation": own, "next_observation": paired} if is_whole else {}


def _matches(name: str, wanted: str) -> bool:
    return _plain(name) == _plain(wanted) or ("*" in wanted and fnmatch.fnmatch(_plain(name), _plain(wanted)))


def _named_places(wanted: str, names: Sequence[str], file: Any) -> list[int]:
    if not (places := [place for place, name in enumerate(names) if _matches(name, wanted)]):
        raise UsageError(f"{file} has no column {wanted!r}.{suggest(wanted, names)} It has {listed(names)}.")
    return _in_order(places, names)


def _in_order(places: list[int], names: Sequence[str]) -> list[int]:
    """By their numbers, if the names differ in nothing else. So obs_10 follows obs_9, wherever it stands."""
    parts = [re.fullmatch(r"(\D*)(\d+)\W?", _plain(names[place])) for place in places]
    numbers = {place: int(part[2]) for place, part in zip(places, parts, strict=True) if part}
    is_numbered = len(numbers) == len(places) and len({part[1] for part in parts if part}) == 1
    return sorted(places, key=numbers.__getitem__) if is_numbered else places
