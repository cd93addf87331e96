"""Tic-tac-toe and Connect Four on bitboards.

A state is three integers: the stones of the player to move, those of the other, and who is to move (-1 when
the game is over). A cell is bit `column × (rows + 1) + row`; the spare bit ends the lines of each column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.jit import kernel
from canter.search.game import Game, View


class _InARow(Game):
    num_players = 2

    def __init__(self, rows: int, columns: int, line: int, falls: bool) -> None:
        self._rules = (rows, columns, line, falls)
        self.num_actions = columns if falls else rows * columns
        self.observation_shape = (2, rows, columns)  # The mover's stones, and the other's.

    def initial(self, count: int) -> np.ndarray:
        return np.zeros((count, 3), np.int64)

    def step(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        following, rewards = np.empty((len(states), 3), np.int64), np.empty(len(states))
        _step(states, actions, *self._rules, following, rewards)
        return following, rewards

    def view(self, states: np.ndarray) -> View:
        observation = np.empty((len(states), *self.observation_shape), np.float32)
        legal = np.empty((len(states), self.num_actions), np.bool_)
        _view(states, self._rules[3], observation, legal)
        return View(observation, legal, np.maximum(states[:, 2], 0))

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


@kernel
def _step(
    states: Any, actions: Any, rows: int, columns: int, line: int, falls: bool, following: Any, rewards: Any
) -> None:
    height, full = rows + 1, 0
    for column in range(columns):
        full |= ((1 << rows) - 1) << (column * height)
    for game in range(len(states)):
        mine, theirs, action = states[game, 0], states[game, 1], actions[game]
        if falls:  # The carry runs up the column to its first free cell.
            mine |= ((mine | theirs) + (1 << (action * height))) & (((1 << rows) - 1) << (action * height))
        else:
            mine |= 1 << (action % columns * height + action // columns)
        won = False
        for direction in (1, height - 1, height, height + 1):
            starts = mine
            for length in range(1, line):
                starts &= mine >> (direction * length)
            won |= starts != 0
        following[game, 0], following[game, 1] = theirs, mine
        following[game, 2] = -1 if won or mine | theirs == full else 1 - states[game, 2]
        rewards[game] = won


@kernel
def _view(states: Any, falls: bool, observation: Any, legal: Any) -> None:
    _, _, rows, columns = observation.shape
    for game in range(len(states)):
        for side in range(2):
            for row in range(rows):
                stones = states[game, side] >> row
                for column in range(columns):
                    observation[game, side, row, column] = np.int32(stones & 1)
                    stones >>= rows + 1
        free = 0 if states[game, 2] < 0 else ~(states[game, 0] | states[game, 1])
        for action in range(legal.shape[1]):
            row, column = (rows - 1, action) if falls else (action // columns, action % columns)
            legal[game, action] = (free >> (column * (rows + 1) + row)) & 1
