"""Gumbel AlphaZero's rule (Danihelka et al., 2022)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from canter.core.errors import UsageError
from canter.core.jit import inline_kernel, kernel
from canter.search.tree import Tree

_VISIT_OFFSET = 50  # The paper's c_visit.


class _Halving(NamedTuple):
    """The moves that are left at each root, and how far their present round has come."""

    preferences: np.ndarray  # [games, actions]: the logit, with its Gumbel noise.
    ranking: np.ndarray  # [games, considered]: the first `alive` are left.
    alive: np.ndarray
    spent: np.ndarray
    share: np.ndarray  # The simulations of one round.


@dataclass(frozen=True)
class Gumbel:
    """Sequential halving at the root, and below it the move whose visits lag most behind the improved policy.

    That policy is softmax(logits + (50 + max N) · scale · Q), where a move that has no visit is completed with
    a mix of its node's value and of the other moves' Q. It improves on the prior even with few simulations.

    Args:
        considered: how many moves the halving starts from.
        scale: the default is the paper's, whose values span 1 where ours span 2.
        noise: when exploring, the scale of the Gumbel noise on the root's logits.
    """

    considered: int = 16
    scale: float = 0.5
    noise: float = 1.0

    def __post_init__(self) -> None:
        if not (self.considered >= 1 and self.scale > 0 and self.noise >= 0):
            raise UsageError(f"Gumbel needs considered ≥ 1, scale > 0 and noise ≥ 0: got {self}.")

    def _begin(self, tree: Tree, simulations: int, rng: np.random.Generator | None) -> Any:
        priors = tree.priors[tree.roots].astype(float)
        with np.errstate(divide="ignore"):
            preferences = np.log(priors)
        if rng is not None:
            preferences += self.noise * rng.gumbel(size=priors.shape)
        considered = min(int(self.considered), simulations)
        ranking = np.argsort(-preferences, 1, kind="stable")[:, :considered].copy()
        alive = np.minimum((priors > 0).sum(1), considered)
        rounds = np.maximum(np.ceil(np.log2(alive)).astype(np.int64), 1)
        return _Halving(preferences, ranking, alive, np.zeros_like(alive), simulations // rounds)

    def _choose_moves(self, tree: Tree, halving: Any, chosen: np.ndarray) -> None:
        _select(tree, halving, float(self.scale), chosen)

    def _result(self, tree: Tree, halving: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        policy, values = np.empty(halving.preferences.shape), np.empty(len(tree.roots))
        _conclude(tree, halving, float(self.scale), policy, values)
        return halving.ranking[:, 0].copy(), policy, values


@kernel
def _select(tree: Any, halving: Any, scale: float, chosen: Any) -> None:
    children, priors, visits, return_sums = tree.children, tree.priors, tree.visits, tree.return_sums
    policy, scores = np.empty(children.shape[1]), np.empty(children.shape[1])
    for game in range(len(tree.roots)):
        alive = halving.alive[game]
        if alive > 2 and halving.spent[game] == alive * max(halving.share[game] // alive, 1):
            _rank(tree, halving, game, scale, scores)
            alive = halving.alive[game] = (alive + 1) // 2
            halving.spent[game] = 0
        best = halving.ranking[game, halving.spent[game] % alive]
        halving.spent[game] += 1
        node = np.uint64(tree.roots[game])  # Unsigned, so that numba checks for no negative index.
        while children[node, best] >= 0 and not tree.finished[children[node, best]]:
            node = np.uint64(children[node, best])
            if visits[node] == 1:  # None of its moves has been tried, so the improved policy is the prior.
                best = 0
                for action in range(1, len(policy)):
                    best = action if priors[node, action] > priors[node, best] else best
                break
            total, _ = _improve(children, priors, visits, return_sums, node, tree.values[node], scale, policy)
            highest, share = -math.inf, 1 / (1 + total)
            for action in range(len(policy)):
                child = children[node, action]
                lag = policy[action] - (0 if child < 0 else visits[child]) * share
                if priors[node, action] > 0 and lag > highest:
                    best, highest = action, lag
        chosen[0, game], chosen[1, game] = node, best


@kernel
def _conclude(tree: Any, halving: Any, scale: float, policies: Any, values: Any) -> None:
    scores = np.empty(policies.shape[1])
    for game, root in enumerate(tree.roots):
        _rank(tree, halving, game, scale, scores)
        _, values[game] = _improve(
            tree.children,
            tree.priors,
            tree.visits,
            tree.return_sums,
            np.uint64(root),
            tree.values[root],
            scale,
            policies[game],
        )


@inline_kernel
def _rank(tree: Any, halving: Any, game: int, scale: float, scores: Any) -> None:
    """Sort the moves that are left, all of which have been visited, with the best first."""
    root, ranking, most = tree.roots[game], halving.ranking, 0
    for place in range(halving.alive[game]):
        most = max(most, tree.visits[tree.children[root, ranking[game, place]]])
    for place in range(halving.alive[game]):
        action = ranking[game, place]
        child = tree.children[root, action]
        q = tree.return_sums[child] / tree.visits[child]
        scores[action] = halving.preferences[game, action] + (_VISIT_OFFSET + most) * scale * q
        while place and scores[ranking[game, place - 1]] < scores[action]:
            ranking[game, place] = ranking[game, place - 1]
            place -= 1
        ranking[game, place] = action


@inline_kernel
def _improve(
    children: Any,
    priors: Any,
    visits: Any,
    return_sums: Any,
    node: int,
    value: float,
    scale: float,
    policy: Any,
) -> tuple[int, float]:
    """Write a node's improved `policy`. Returns the visits of its moves, and their mean Q under that policy."""
    total, most, weight, weighted, highest = 0, 0, 0.0, 0.0, -math.inf
    for action in range(len(policy)):
        child = children[node, action]
        if child >= 0:
            q = return_sums[child] / visits[child]
            policy[action] = q
            most, highest = max(most, visits[child]), max(highest, q)
            total += visits[child]
            weight += priors[node, action]
            weighted += priors[node, action] * q
    mixed = (value + total * weighted / weight) / (1 + total) if total else value
    sharpness, highest = (_VISIT_OFFSET + most) * scale, max(highest, mixed)
    # The floor keeps the sum above 0 when all moves have been visited, and `mixed` is far above them.
    unvisited, norm, mean = math.exp(max(sharpness * (mixed - highest), -600.0)), 0.0, 0.0
    for action in range(len(policy)):
        visited = children[node, action] >= 0
        completed = policy[action] if visited else mixed
        gain = math.exp(max(sharpness * (completed - highest), -600.0)) if visited else unvisited
        policy[action] = priors[node, action] * gain
        norm += policy[action]
        mean += policy[action] * completed
    share = 1 / norm
    for action in range(len(policy)):
        policy[action] *= share
    return total, mean * share
