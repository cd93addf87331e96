"""The trees of a batch of games as flat arrays, and the two kernels that make them grow."""

import math
from typing import Any, NamedTuple

import numpy as np

from canter.core.jit import kernel

UNVISITED = -1
_LEAST_PRIOR = 1e-30  # So that a prior of 0 means an illegal move, and nothing else.


class Tree(NamedTuple):
    """Game `g` owns the nodes from `roots[g]` on, and its simulation `s` may add node `roots[g] + s + 1`.

    The visits and returns of a move are kept in the node that it leads to, as the player who made it sees them.
    """

    roots: np.ndarray
    children: np.ndarray  # [nodes, actions]
    priors: np.ndarray  # [nodes, actions]
    parents: np.ndarray
    players: np.ndarray
    finished: np.ndarray
    values: np.ndarray  # The evaluator's, for the player to move; exactly 0 where the game is over.
    rewards: np.ndarray
    discounts: np.ndarray  # Negative where the move hands the turn over.
    visits: np.ndarray
    return_sums: np.ndarray

    @classmethod
    def empty(cls, games: int, simulations: int, actions: int) -> "Tree":
        """Nodes are written when they are added, so nothing is cleared here."""
        nodes = games * (simulations + 1)
        return cls(
            np.arange(0, nodes, simulations + 1),
            np.empty((nodes, actions), np.int32),
            np.empty((nodes, actions), np.float32),
            *(
                np.empty(nodes, dtype)
                for dtype in (np.int32, np.int8, np.bool_, float, float, float, np.int32, float)
            ),
        )

    @staticmethod
    def bytes_per_node(actions: int) -> int:
        return 8 * actions + 42

    def root_moves(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prior, the visits and the mean return (0 without a visit) of each move at the roots."""
        children = self.children[self.roots]
        visits = np.where(children == UNVISITED, 0, self.visits[children])
        sums = np.where(children == UNVISITED, 0.0, self.return_sums[children])
        return self.priors[self.roots].astype(float), visits, sums / np.maximum(visits, 1)


@kernel
def expand(tree: Any, nodes: Any, legal: Any, players: Any, logits: Any, values: Any) -> bool:
    """Fill in new nodes from what the game and the evaluator say of them. False if that holds no numbers."""
    children, priors = tree.children, tree.priors
    sound = True
    for row, node in enumerate(nodes):
        highest, over = -math.inf, True
        for action in range(legal.shape[1]):
            children[node, action], priors[node, action] = UNVISITED, 0
            if legal[row, action]:
                highest, over = max(highest, logits[row, action]), False
        total = 0.0
        for action in range(legal.shape[1]):
            if legal[row, action]:
                priors[node, action] = math.exp(np.float32(logits[row, action] - highest))
                total += priors[node, action]
        for action in range(legal.shape[1]):
            if legal[row, action]:
                priors[node, action] = max(priors[node, action] / total, _LEAST_PRIOR)
        tree.players[node], tree.finished[node] = players[row], over
        tree.values[node] = 0.0 if over else values[row]
        tree.visits[node], tree.return_sums[node] = 0, 0.0
        sound &= math.isfinite(total + tree.values[node])
    return sound


@kernel
def attach(tree: Any, nodes: Any, parents: Any, actions: Any, rewards: Any, discount: float) -> None:
    for row, node in enumerate(nodes):
        parent = parents[row]
        tree.children[parent, actions[row]], tree.parents[node], tree.rewards[node] = (
            node,
            parent,
            rewards[row],
        )
        tree.discounts[node] = discount if tree.players[node] == tree.players[parent] else -discount


@kernel
def back_up(tree: Any, parents: Any, actions: Any) -> None:
    """In each game, carry the value at the end of the chosen move back to the root."""
    for game, root in enumerate(tree.roots):
        node = tree.children[parents[game], actions[game]]
        value = tree.values[node]
        while node != root:
            value = tree.rewards[node] + tree.discounts[node] * value
            tree.visits[node] += 1
            tree.return_sums[node] += value
            node = tree.parents[node]
