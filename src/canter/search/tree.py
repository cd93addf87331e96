"""The trees of a batch of games as flat arrays, and the kernels that make them grow."""

import math
from typing import Any, NamedTuple

import numpy as np

from canter.core.jit import kernel

UNVISITED = -1
_LOWEST = np.float32(-math.inf)
_LEAST_PRIOR = np.float32(1e-30)  # So that a prior of 0 means an illegal move, and nothing else.
# The widest first, so that each is aligned.
_DTYPES = dict.fromkeys(("values", "rewards", "return_sums"), "f8") | {"priors": "f4"}
_DTYPES |= dict.fromkeys(("children", "parents", "visits"), "i4") | {"players": "i1", "finished": "?"}


class Tree(NamedTuple):
    """The nodes of all games, in the order in which they were reached. Node `g` is the root of game `g`.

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
    visits: np.ndarray
    return_sums: np.ndarray

    @classmethod
    def empty(cls, games: int, simulations: int, actions: int) -> "Tree":
        """Nodes are written when they are added, so nothing is cleared here."""
        nodes = games * (simulations + 1)
        # One block, which the allocator keeps for the next search. It would give several back to the system.
        block, start, arrays = np.empty(nodes * cls.bytes_per_node(actions), np.uint8), 0, {}
        for name, dtype in _DTYPES.items():
            shape = (nodes, actions) if name in ("children", "priors") else (nodes,)
            arrays[name] = np.ndarray(shape, dtype, block, start)
            start += arrays[name].nbytes
        return cls(np.arange(games), **arrays)

    @staticmethod
    def bytes_per_node(actions: int) -> int:
        return 8 * actions + 34

    def root_moves(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prior, the visits and the mean return (0 without a visit) of each move at the roots."""
        children = self.children[self.roots]
        visits = np.where(children == UNVISITED, 0, self.visits[children])
        sums = np.where(children == UNVISITED, 0.0, self.return_sums[children])
        return self.priors[self.roots].astype(float), visits, sums / np.maximum(visits, 1)


@kernel
def find_new_moves(children: Any, parents: Any, stored: int, chosen: Any, new: Any) -> int:
    """Add a node for each `chosen` (parent, action) that has none. The others are known to end their game.

    The new nodes follow the `stored` ones, and the first columns of `new` get their parents and actions.
    """
    count = 0
    for game in range(chosen.shape[1]):
        parent, action = chosen[0, game], chosen[1, game]
        if children[parent, action] == UNVISITED:
            children[parent, action], parents[stored + count] = stored + count, parent
            new[0, count], new[1, count] = parent, action
            count += 1
    return count


@kernel
def expand(tree: Any, first: int, rewards: Any, legal: Any, players: Any, logits: Any, values: Any) -> bool:
    """Fill in the nodes from `first` on with what the game and the evaluator say. False if that is not finite."""
    children, priors = tree.children, tree.priors
    sound = True
    for row in range(len(rewards)):
        node, highest, over = np.uint64(first + row), _LOWEST, True
        for action in range(legal.shape[1]):
            highest = max(highest, logits[row, action] if legal[row, action] else _LOWEST)
            over &= not legal[row, action]
        total = np.float32(0)
        for action in range(legal.shape[1]):
            weight = math.exp(logits[row, action] - highest) if legal[row, action] else np.float32(0)
            children[node, action], priors[node, action] = UNVISITED, weight
            total += weight
        for action in range(legal.shape[1]):
            if legal[row, action]:
                priors[node, action] = max(priors[node, action] / total, _LEAST_PRIOR)
        value = 0.0 if over else values[row]
        tree.players[node], tree.finished[node], tree.values[node] = players[row], over, value
        tree.rewards[node], tree.visits[node], tree.return_sums[node] = rewards[row], 0, 0.0
        sound &= math.isfinite(total + value + rewards[row])
    return sound


@kernel
def back_up(tree: Any, chosen: Any, discount: float) -> None:
    """In each game, carry the value at the end of the chosen move back to the root."""
    parents, players, rewards, visits, sums = (
        tree.parents,
        tree.players,
        tree.rewards,
        tree.visits,
        tree.return_sums,
    )
    for game in range(len(tree.roots)):
        node, root = np.uint64(tree.children[chosen[0, game], chosen[1, game]]), np.uint64(tree.roots[game])
        value = tree.values[node]
        while node != root:
            parent = np.uint64(parents[node])  # Unsigned, so that numba checks for no negative index.
            value = rewards[node] + (discount if players[node] == players[parent] else -discount) * value
            visits[node] += 1
            sums[node] += value
            node = parent
