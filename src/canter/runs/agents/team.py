"""The agent of a team."""

from collections.abc import Mapping
from typing import Any

from canter.core.errors import UsageError
from canter.core.masks import MASK
from canter.runs.agents.base import Agent
from canter.runs.agents.env import EnvAgent, untrained_policy
from canter.runs.config import RunConfig
from canter.runs.folder import RunFolder
from canter.sources import teams
from canter.training.networks.policy import TeamPolicy
from canter.training.spaces.description import describe
from canter.training.spaces.roster import AGENT, Roster


class TeamAgent(Agent):
    _remedy = " Call agent.act({agent: observation})."
    _opener, _explores = staticmethod(teams.open_source), True

    @staticmethod
    def _make_policy(kind: Any, settings: Any, interface: dict[str, Any]) -> TeamPolicy:
        roster = Roster.from_json(interface)
        return TeamPolicy(
            roster, [untrained_policy(kind, settings, group.interface) for group in roster.groups]
        )

    def __init__(self, policy: TeamPolicy, folder: RunFolder, config: RunConfig) -> None:
        super().__init__(policy, folder, config)
        self._players = {
            name: (EnvAgent(own, folder, config), slot)
            for group, own in zip(policy.interface.groups, policy.groups, strict=True)
            for slot, name in enumerate(group.agents)
        }

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """`{agent: action}` for `{agent: observation}`. `mask` is `{agent: legal}`, unless the observations hold it."""
        acted = self._each(EnvAgent.act, observation, mask, deterministic=deterministic)
        return {name: own["action"] for name, own in acted.items()}

    def probabilities(self, observation: Any, *, mask: Any = None) -> Any:
        return self._each(EnvAgent.probabilities, observation, mask)

    def _described(self) -> list[str]:
        return [
            f"{', '.join(group.agents)}: {describe(group.interface)}"
            for group in self.policy.interface.groups
        ]

    def _each(self, method: Any, observation: Any, mask: Any, **options: Any) -> dict[Any, Any]:
        if not isinstance(observation, Mapping) or not isinstance(mask, Mapping | None):
            raise UsageError("A team takes dicts by agent. Of env.reset(), pass the observations alone.")
        results = {}
        for name, own in observation.items():
            if str(name) not in self._players:
                raise UsageError(f"There is no agent {name!r}. The agents are {', '.join(self._players)}.")
            (player, slot), legal = self._players[str(name)], (mask or {}).get(name)
            interface = player.policy.interface
            try:
                if legal is None and interface.mask_key and isinstance(own, Mapping) and MASK in own:
                    legal = interface.read_mask({"action": own[MASK]})
                    legal |= ~legal.any()  # A last observation may allow nothing.
                elif legal is not None:
                    legal = {"action": legal}
                results[name] = method(player, {"observation": own, AGENT: slot}, mask=legal, **options)
            except UsageError as error:
                raise UsageError(f"For {name!r}: {error}") from None
        return results
