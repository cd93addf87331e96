"""Whole games between two players."""

from collections.abc import Callable

import numpy as np

from canter.core.errors import UsageError
from canter.search.game import LONGEST_GAME, Game

Player = Callable[[np.ndarray], np.ndarray]  # From a batch of states to a move in each.


def play_out(
    game: Game, states: np.ndarray, sides: np.ndarray, player: Player, opponent: Player
) -> np.ndarray:
    """The return of `player` in each game from `states`, where it moves for `sides` and `opponent` for the other."""
    returns, rows = np.zeros(len(states)), np.arange(len(states))
    for _ in range(LONGEST_GAME):
        view = game.view(states)
        running = view.legal.any(1)
        if not len(rows := rows[running]):
            return returns
        states, ours = states[running], view.player[running] == sides[rows]
        actions = np.empty(len(rows), np.int64)
        for mover, turns in ((player, ours), (opponent, ~ours)):
            if turns.any():
                actions[turns] = mover(states[turns])
        states, rewards = game.step(states, actions)
        returns[rows] += np.where(ours, rewards, -rewards)
    raise UsageError(f"A game has not ended after {LONGEST_GAME:,} moves. Give the game a move limit.")
