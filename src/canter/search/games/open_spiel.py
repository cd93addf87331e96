"""OpenSpiel's games."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.errors import UsageError, import_extra, suggest
from canter.search.games.plain import PlainGame


class OpenSpielGame(PlainGame):
    """A deterministic OpenSpiel game of perfect information, such as `"othello"` or `"hex(board_size=5)"`.

    Its parameters may also be keywords. The observation is OpenSpiel's, with one more plane or number that
    says who is to move. Rewards are scaled so that their sum stays within ±1.
    """

    def __init__(self, name: str, **parameters: Any) -> None:
        pyspiel = import_extra("pyspiel", "games")
        short_name = name.partition("(")[0]
        if short_name not in (known := pyspiel.registered_names()):
            raise UsageError(f"OpenSpiel has no game {short_name!r}.{suggest(short_name, known)}")
        try:
            given = pyspiel.game_parameters_from_string(name) | parameters
            given.pop("name")
            self.game = game = pyspiel.load_game(short_name, given)
        except (RuntimeError, TypeError, LookupError) as error:
            raise UsageError(f"OpenSpiel cannot make {name}: {error}") from None
        if reason := _why_not_searchable(game):
            raise UsageError(
                f"{name} cannot be searched: {reason}. Choose a game like othello, hex or breakthrough."
            )
        self.num_players, self.num_actions = game.num_players(), game.num_distinct_actions()
        low, high, kind = game.min_utility(), game.max_utility(), game.get_type()
        self._pays_at_the_end = kind.reward_model == kind.RewardModel.TERMINAL
        self._middle = (game.utility_sum() or 0.0) / 2 if self.num_players == 2 else 0.0
        widest = (
            max(high - self._middle, self._middle - low)
            if self._pays_at_the_end
            else max(high, 0) - min(low, 0)
        )
        self._scale = 1 / widest
        self._observer = import_extra("open_spiel.python.observation", "games").make_observation(game)
        shape, size = game.observation_tensor_shape(), game.observation_tensor_size()
        self.observation_shape = (shape[0] + 1, *shape[1:]) if len(shape) == 3 else (size + 1,)
        self._observation = np.zeros(self.observation_shape, np.float32)
        self._tensor, self._turn = np.split(self._observation.reshape(-1), [size])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.game),)

    def start(self) -> Any:
        return self.game.new_initial_state()

    def legal_moves(self, state: Any) -> Sequence[int]:
        return state.legal_actions()

    def play(self, state: Any, move: int) -> tuple[Any, float]:
        mover, child = state.current_player(), state.child(move)
        ends = child.is_terminal()
        if self._pays_at_the_end and not ends:
            return child, 0.0
        return child, (
            child.player_return(mover) - state.player_return(mover) - ends * self._middle
        ) * self._scale

    def player(self, state: Any) -> int:
        return state.current_player()

    def observe(self, state: Any) -> np.ndarray:
        mover = state.current_player()
        self._observer.set_from(state, mover)
        self._tensor[:] = self._observer.tensor
        self._turn.fill(mover)
        return self._observation

    def move_name(self, state: Any, action: int) -> str:
        return state.action_to_string(action)


def _why_not_searchable(game: Any) -> str | None:
    kind, players = game.get_type(), game.num_players()
    if kind.dynamics != kind.Dynamics.SEQUENTIAL:
        return "its players do not take turns"
    if kind.information != kind.Information.PERFECT_INFORMATION:
        return "it has hidden information"
    if kind.chance_mode != kind.ChanceMode.DETERMINISTIC:
        return "it has chance moves"
    if players > 2:
        return f"it has {players} players, and the search is for one or two"
    if players == 2 and kind.utility not in (kind.Utility.ZERO_SUM, kind.Utility.CONSTANT_SUM):
        return "what one player wins, the other does not lose"
    return None if kind.provides_observation_tensor else "it gives no observation tensor"
