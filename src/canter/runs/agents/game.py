"""The agent of a board game."""

import functools
from collections.abc import Sequence
from typing import Any

from canter.core.errors import UsageError
from canter.runs.agents.base import Agent
from canter.search import Game, SearchResult, replay
from canter.search.tree import Tree
from canter.sources import games
from canter.sources.base import PYTHON_CALLABLE
from canter.sources.machine import require_memory
from canter.training.networks.board import Board, BoardPolicy


class GameAgent(Agent):
    policy: BoardPolicy
    _remedy = " Call agent.move(moves), or run `canter play`."
    _opener = staticmethod(games.open_source)

    @staticmethod
    def _make_policy(kind: Any, settings: Any, interface: dict[str, Any]) -> BoardPolicy:
        return kind.make_actor(
            settings, Board(tuple(interface["observation_shape"]), interface["num_actions"])
        )

    @functools.cached_property
    def game(self) -> Game:
        """Assign it after loading a run that was given its game as a Python object."""
        if self._source is None and self.config.env == PYTHON_CALLABLE:
            raise UsageError(
                "This run was given its game as a Python object. Assign that to agent.game first. "
                "For the commands, train on a game that is named as module:callable."
            )
        source = self._open_source()
        source.require_fit(self.policy)
        return source.game

    def move(self, moves: Sequence[int], *, simulations: int = 200) -> int:
        return int(self.analyze(moves, simulations=simulations).action[0])

    def analyze(self, moves: Sequence[int], *, simulations: int = 200) -> SearchResult:
        states = replay(self.game, moves)
        if not self.game.view(states).legal.any():
            raise UsageError("The game is over after these moves, so there is no next one.")
        if isinstance(simulations, int):
            require_memory(simulations * Tree.bytes_per_node(self.game.num_actions), "--simulations")
        return self.policy.search(self.game, states, simulations)
