"""What the search asks of a game."""

import numbers
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from canter.core.errors import UsageError

LONGEST_GAME = 100_000  # Moves, after which a game is taken to go round in circles.
_VIEW_DTYPES = (np.dtype(np.float32), np.dtype(np.bool_), np.dtype(np.int64))


class View(NamedTuple):
    """What can be seen of a batch of states."""

    observation: np.ndarray  # float32 [games, *observation_shape]: all that the network is told.
    legal: np.ndarray  # bool [games, num_actions]. A game is over when no move is legal.
    player: np.ndarray  # int64 [games]: who is to move, 0 or 1.


class Game(Protocol):
    """A deterministic game of perfect information, for one player or two, stepped in batches.

    States are an array whose first dimension is the game, of any dtype. With two players, what one gains the
    other loses, and either may move several times running. The rewards from any state on sum to within ±1.
    Subclass this to get the defaults of the last three members.
    """

    num_players: int
    num_actions: int
    observation_shape: tuple[int, ...]

    @abstractmethod
    def initial(self, count: int) -> np.ndarray:
        """That many copies of the first state."""

    @abstractmethod
    def step(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """New states after one legal move in each, and the float64 reward of the player who made it."""

    @abstractmethod
    def view(self, states: np.ndarray) -> View: ...

    def symmetries(self) -> Sequence[tuple[np.ndarray, np.ndarray]]:
        """Pairs of orders, of the flat observation and of the actions, that give an equally good position."""
        return ()

    def draw(self, state: Any) -> str:
        """One state, for a person to read."""
        return str(state)

    def move_name(self, state: Any, action: int) -> str:
        return str(action)


def replay(game: Game, moves: Iterable[int]) -> np.ndarray:
    """A batch of one state: the one that `moves` lead to from the start."""
    if isinstance(moves, str) or not isinstance(moves, Iterable):
        raise UsageError(f"Give the moves so far as a list of numbers, such as [3, 3, 4], not {moves!r}.")
    states = game.initial(1)
    for index, move in enumerate(moves):
        legal = game.view(states).legal[0].nonzero()[0].tolist()
        if isinstance(move, bool) or not isinstance(move, numbers.Integral) or move not in legal:
            choice = f"the legal ones are {legal}" if legal else "the game is over"
            raise UsageError(f"moves[{index}] is {move!r}, but {choice}.")
        states = game.step(states, np.array([move], np.int64))[0]
    return states


def random_moves(legal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random(legal.shape) + legal).argmax(1)


def random_openings(
    game: Game, lengths: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, list[list[int]]]:
    """States after up to `lengths` random moves each, and those moves. None of them ends its game."""
    states = game.initial(len(lengths))
    legal = game.view(states).legal
    moves: list[list[int]] = [[] for _ in lengths]
    for made in range(lengths.max(initial=0)):
        rows = (lengths > made).nonzero()[0]
        actions = random_moves(legal[rows], rng)
        following = game.step(states[rows], actions)[0]
        open_moves = game.view(following).legal
        goes_on = open_moves.any(1)
        states[rows[goes_on]], legal[rows[goes_on]] = following[goes_on], open_moves[goes_on]
        for row, action in zip(rows[goes_on].tolist(), actions[goes_on].tolist(), strict=True):
            moves[row].append(action)
    return states, moves


def check_game(game: Any) -> None:
    """Refuse a game whose first move does not give what the search's kernels will read."""
    members = ("num_players", "num_actions", "observation_shape", "initial", "step", "view", "symmetries")
    if missing := [name for name in members if not hasattr(game, name)]:
        raise UsageError(
            f"{type(game).__name__} is no game: it has no {missing[0]}. Subclass canter.search.PlainGame or Game."
        )
    if game.num_players not in (1, 2):
        raise UsageError(f"The search is for one or two players, and this game has {game.num_players}.")
    states = game.initial(2)
    view = checked_view(game, states)
    if not view.legal.any():
        raise UsageError("The game is over before it begins: its first state has no legal move.")
    checked_view(game, game.step(states, view.legal.argmax(1))[0])
    sizes = (view.observation[0].size, game.num_actions)
    for orders in game.symmetries():
        if [sorted(order) for order in orders] != [list(range(size)) for size in sizes]:
            raise UsageError(
                f"A symmetry is an order of {sizes[0]} observed numbers and one of {sizes[1]} actions."
            )


def checked_view(game: Game, states: np.ndarray) -> View:
    view, count = game.view(states), len(states)
    shapes = ((count, *game.observation_shape), (count, game.num_actions), (count,))
    for name, array, dtype, shape in zip(View._fields, view, _VIEW_DTYPES, shapes, strict=True):
        if not isinstance(array, np.ndarray) or array.dtype != dtype or array.shape != shape:
            raise UsageError(
                f"The game's view must give {name} as a {dtype} array of shape {list(shape)}: "
                f"got {getattr(array, 'dtype', type(array).__name__)} of shape {list(np.shape(array))}."
            )
    return view if type(view) is View else View(*view)
