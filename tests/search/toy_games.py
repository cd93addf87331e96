"""Small games whose best play can be worked out."""

import numpy as np

from canter.search import PlainGame


class Nim(PlainGame):
    """Take one to three stones, and win with the last. Taking three gives another turn, if `again`."""

    num_players, num_actions = 2, 3

    def __init__(self, stones=10, again=False, prize=1.0):
        self.stones, self.again, self.prize, self.observation_shape = stones, again, prize, (stones + 1,)

    def start(self):
        return self.stones, 0

    def legal_moves(self, state):
        return range(min(state[0], 3))

    def play(self, state, move):
        left, stays = state[0] - move - 1, self.again and move == 2
        return (left, state[1] if stays else 1 - state[1]), self.prize * (left == 0)

    def player(self, state):
        return state[1]

    def observe(self, state):
        return np.arange(self.stones + 1) == state[0]


class Corridor(PlainGame):
    """One player. Action 0 pays 0.1 and leaves; action 1 costs 0.05 and goes on, to 0.9 behind the last door."""

    num_players, num_actions, observation_shape = 1, 2, (4,)

    def start(self):
        return 0

    def legal_moves(self, state):
        return [0, 1] if state < 4 else []

    def play(self, state, move):
        return (state + 1, 0.9 if state == 3 else -0.05) if move else (4, 0.1)

    def player(self, state):
        return 0

    def observe(self, state):
        return np.arange(4) == state


class Coins(Corridor):
    """Every move pays 0.25."""

    def play(self, state, move):
        return state + 1, 0.25


def minimax(game, state, discount=1.0):
    """The exact value of each legal move of a `PlainGame`."""
    values = {}
    for move in game.legal_moves(state):
        following, reward = game.play(state, move)
        sign = 1 if game.player(following) == game.player(state) else -1
        values[move] = reward + discount * sign * max(minimax(game, following, discount).values(), default=0)
    return values
