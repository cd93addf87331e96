"""Tic-tac-toe and Connect Four on bitboards.

A state is three integers: the stones of the player to move, those of the other, and who is to move (-1 when
the game is over). A cell is bit `column × (rows + 1) + row`; the spare bit ends the lines of each column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.search.game import Game, View


class _InARow(Game):
    num_players = 2

    def __init__(self, rows: int, columns: int, line: int, falls: bool) -> None:
        bits = 1 << (np.arange(columns, dtype=np.int64) * (rows + 1) + np.arange(rows)[:, None])
        self._bits = bits.ravel()
        self._reach = bits.sum(0) if falls else self._bits  # The cells that each move may fill.
        self._rules = (self._reach, int(bits.sum()), rows + 1, line)
        self.num_actions = len(self._reach)
        self.observation_shape = (2, rows, columns)  # The mover's stones, and the other's.

    def initial(self, count: int) -> np.ndarray:
        return np.zeros((count, 3), np.int64)

    def step(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions = np.asarray(actions)
        if actions.shape != (_count(states),) or actions.dtype.kind not in "iu":
            raise UsageError(f"step takes one whole number for each of {len(states)} games: got {actions}.")
        following, rewards = np.empty((len(states), 3), np.int64), np.empty(len(states))
        if (row := _step(states, actions, *self._rules, following, rewards)) < len(states):
            raise UsageError(
                f"{actions[row]} is no legal move of the game in row {row}. See view(states).legal."
            )
        return following, rewards

    def view(self, states: np.ndarray) -> View:
        count = _count(states)
        planes, players = np.empty((count, 2, len(self._bits)), np.float32), np.empty(count, np.int64)
        legal = np.empty((count, self.num_actions), np.bool_)
        _view(states, self._bits, self._reach, planes, legal, players)
        return View(planes.reshape(count, *self.observation_shape), legal, players)

    def _cells(self) -> np.ndarray:
        return np.arange(np.prod(self.observation_shape)).reshape(self.observation_shape)

    def _marks(self, state: np.ndarray) -> np.ndarray:
        mover, other = self.view(state[None]).observation[0] > 0
        first, second = (mover, other) if mover.sum() == other.sum() else (other, mover)
        return np.where(first, "X", np.where(second, "O", "·"))


class TicTacToe(_InARow):
    """Moves number the cells row by row, from 0 at the top left."""

    def __init__(self) -> None:
        super().__init__(3, 3, 3, falls=False)

    def symmetries(self) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        sides = (self._cells(), self._cells()[..., ::-1])
        turned = [np.rot90(side, turns, (1, 2)) for side in sides for turns in range(4)]
        return [(cells.ravel(), cells[0].ravel()) for cells in turned[1:]]

    def draw(self, state: Any) -> str:
        rows = zip(self._marks(state), self._cells()[0], strict=True)
        return "\n".join(f"{' '.join(marks)}    {' '.join(map(str, moves))}" for marks, moves in rows)


class ConnectFour(_InARow):
    """Moves number the columns from 0. Row 0 of an observation is the lowest."""

    def __init__(self) -> None:
        super().__init__(6, 7, 4, falls=True)

    def symmetries(self) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        return [(self._cells()[..., ::-1].ravel(), np.arange(self.num_actions)[::-1])]

    def draw(self, state: Any) -> str:
        return "\n".join(
            " ".join(map(str, row)) for row in (*self._marks(state)[::-1], range(self.num_actions))
        )


def _count(states: np.ndarray) -> int:
    if type(states) is not np.ndarray or states.shape[1:] != (3,) or states.dtype != np.int64:
        raise UsageError(
            "Give a batch of this game's states, such as game.initial(1) or replay(game, moves)."
        )
    return len(states)


@kernel
def _step(
    states: Any, actions: Any, reach: Any, full: int, height: int, line: int, following: Any, rewards: Any
) -> int:
    """Returns how many games were stepped: it stops at an illegal move."""
    for game in range(len(states)):
        mine, theirs = states[game, 0], states[game, 1]
        cells = reach[actions[game]] if 0 <= actions[game] < len(reach) else 0
        if states[game, 2] < 0 or not cells & ~(mine | theirs):
            return game
        mine |= ((mine | theirs) + (cells & -cells)) & cells  # The carry runs up to the first free cell.
        won = False
        for direction in (1, height - 1, height, height + 1):
            pairs = mine & (mine >> direction)
            won |= pairs & (pairs >> (direction * (line - 2))) != 0  # Two pairs make a line of three or four.
        following[game, 0], following[game, 1] = theirs, mine
        following[game, 2] = -1 if won or mine | theirs == full else 1 - states[game, 2]
        rewards[game] = won
    return len(states)


@kernel
def _view(states: Any, bits: Any, reach: Any, planes: Any, legal: Any, players: Any) -> None:
    for game in range(len(states)):
        mine, theirs, player = states[game, 0], states[game, 1], states[game, 2]
        for cell in range(len(bits)):
            planes[game, 0, cell] = mine & bits[cell] != 0
        for cell in range(len(bits)):
            planes[game, 1, cell] = theirs & bits[cell] != 0
        free = 0 if player < 0 else ~(mine | theirs)
        for action in range(len(reach)):
            legal[game, action] = free & reach[action] != 0
        players[game] = max(player, 0)
