"""Batched tree search, and the games that it plays."""

from canter.search.evaluators import RandomPlayouts
from canter.search.game import Game, View, replay
from canter.search.games.in_a_row import ConnectFour, TicTacToe
from canter.search.games.open_spiel import OpenSpielGame
from canter.search.games.plain import PlainGame
from canter.search.gumbel import Gumbel
from canter.search.loop import SearchResult, search
from canter.search.puct import PUCT

__all__ = [
    "PUCT",
    "ConnectFour",
    "Game",
    "Gumbel",
    "OpenSpielGame",
    "PlainGame",
    "RandomPlayouts",
    "SearchResult",
    "TicTacToe",
    "View",
    "replay",
    "search",
]
