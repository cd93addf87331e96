"""A game that is written for one state at a time."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.search.game import Game, View


class PlainGame(Game):
    """Set `num_players`, `num_actions` and `observation_shape`, and write five methods. A state is any object."""

    @abstractmethod
    def start(self) -> Any:
        """The first state."""

    @abstractmethod
    def legal_moves(self, state: Any) -> Sequence[int]:
        """None of them when the game is over."""

    @abstractmethod
    def play(self, state: Any, move: int) -> tuple[Any, float]:
        """A new state, and the reward of the player who moved. `state` itself must stay as it is."""

    @abstractmethod
    def player(self, state: Any) -> int:
        """Who is to move: 0 or 1."""

    @abstractmethod
    def observe(self, state: Any) -> Any:
        """Numbers of `observation_shape`. They must tell the network which side it plays."""

    def initial(self, count: int) -> np.ndarray:
        return _objects(self.start() for _ in range(count))

    def step(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        played = list(map(self.play, states.tolist(), actions.tolist()))
        try:
            rewards = np.array([reward for _, reward in played], np.float64).reshape(len(played))
        except (TypeError, ValueError):
            raise UsageError(f"play must return (new state, reward): got {played[0]!r}.") from None
        if any(
            new is old for (new, _), old in zip(played, states.tolist(), strict=True) if not _is_frozen(new)
        ):
            raise UsageError(
                "play returned the state that it was given. Copy the state, and change the copy."
            )
        return _objects(state for state, _ in played), rewards

    def view(self, states: np.ndarray) -> View:
        shape = tuple(self.observation_shape)
        observation = np.zeros((len(states), *shape), np.float32)
        legal, player = np.zeros((len(states), self.num_actions), np.bool_), np.zeros(len(states), np.int64)
        rows: list[int] = []
        moves: list[int] = []
        for row, state in enumerate(states.tolist()):
            if count := len(allowed := self.legal_moves(state)):
                rows += [row] * count
                moves.extend(allowed)
                if (seen := np.asarray(self.observe(state))).shape != shape:
                    raise UsageError(f"observe gave shape {seen.shape}, but observation_shape is {shape}.")
                observation[row], player[row] = seen, self.player(state)
        if moves:
            columns = np.array(moves)
            if columns.dtype.kind not in "iu" or columns.min() < 0 or columns.max() >= self.num_actions:
                raise UsageError(f"legal_moves must give whole numbers from 0 to {self.num_actions - 1}.")
            if player.min() < 0 or player.max() >= self.num_players:
                raise UsageError(f"player must count the game's {self.num_players} player(s) from 0.")
            legal[rows, columns] = True
        return View(observation, legal, player)


def _objects(states: Iterable[Any]) -> np.ndarray:
    return np.fromiter(states, object)  # np.array would take tuples and lists apart.


def _is_frozen(state: Any) -> bool:
    """Whether a move that changes nothing may give the same object back."""
    return isinstance(state, int | float | str | bytes | tuple | frozenset)
