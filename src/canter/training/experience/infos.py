"""The means of the figures that an env gives at the ends of its episodes."""

from collections.abc import Iterable, Mapping
from typing import Any

_SUCCESS = "is_success"


class InfoLog:
    """Each figure is averaged over the episodes that gave it. One that says nothing of success has failed."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}  # With their counts.
        self._episodes, self._tells_success = 0, False

    def add(self, infos: Iterable[Mapping[str, float]]) -> None:
        for info in infos:
            self.absorb({"sums": {key: [value, 1] for key, value in info.items()}, "episodes": 1})

    def absorb(self, state: Mapping[str, Any]) -> None:
        """Add the episodes in a `state_dict`."""
        self._episodes += state["episodes"]
        self._tells_success |= state.get("tells_success", False) or _SUCCESS in state["sums"]
        for key, (total, count) in state["sums"].items():
            earlier = self._sums.get(key, [0.0, 0])
            self._sums[key] = [earlier[0] + total, earlier[1] + count]

    def drain(self) -> dict[str, float]:
        (sums, episodes), self._sums, self._episodes = (self._sums, self._episodes), {}, 0
        successes, _ = sums.pop(_SUCCESS, [0.0, 0])
        figures = {"success_rate": successes / episodes} if episodes and self._tells_success else {}
        return figures | {f"info/{key}": total / count for key, (total, count) in sorted(sums.items())}

    def state_dict(self) -> dict[str, Any]:
        return {"sums": dict(self._sums), "episodes": self._episodes, "tells_success": self._tells_success}
