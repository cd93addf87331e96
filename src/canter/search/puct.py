"""AlphaZero's rule (Silver et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.search.tree import Tree


@dataclass(frozen=True)
class PUCT:
    """Follows the legal move with the highest Q + c · P · √ΣN / (1 + N). The policy is the share of visits.

    The Q of a move that has no visit is the mean of its node's value and of the returns that came through it.

    Args:
        noise: when exploring, the share of the root's prior that Dirichlet noise over the legal moves takes.
        alpha: of that noise; by default 10 over the number of legal moves.
        temperature: when exploring, the move is drawn in proportion to N^(1 / temperature); 0 takes the most visited.
    """

    c: float = 1.25
    noise: float = 0.25
    alpha: float | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not (
            self.c >= 0
            and 0 <= self.noise <= 1
            and self.temperature >= 0
            and (self.alpha is None or self.alpha > 0)
        ):
            raise UsageError(f"PUCT needs c ≥ 0, noise in [0, 1], alpha > 0 and temperature ≥ 0: got {self}.")

    def _begin(self, tree: Tree, simulations: int, rng: np.random.Generator | None) -> Any:
        if rng is not None and self.noise:
            priors = tree.priors[tree.roots]
            legal = priors > 0
            alpha = self.alpha or 10 / legal.sum(1, keepdims=True)
            noise = np.maximum(rng.standard_gamma(alpha, legal.shape), 1e-30) * legal
            tree.priors[tree.roots] = (1 - self.noise) * priors + self.noise * noise / noise.sum(
                1, keepdims=True
            )
        return rng

    def _choose_moves(self, tree: Tree, rng: Any, chosen: np.ndarray) -> None:
        _select(tree, float(self.c), chosen)

    def _result(self, tree: Tree, rng: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        _, visits, q = tree.root_moves()
        policy = visits / visits.sum(1, keepdims=True)
        if rng is None or not self.temperature:
            scores = np.where(visits == visits.max(1, keepdims=True), q, -np.inf)
        else:
            with np.errstate(divide="ignore"):
                scores = np.log(visits) / self.temperature + rng.gumbel(size=visits.shape)
        return scores.argmax(1), policy, (policy * q).sum(1)


@kernel
def bonus(c: float, prior: float, visits: int, total_visits: int) -> float:
    return c * prior * math.sqrt(max(total_visits, 1)) / (1 + visits)  # Before any visit, the prior decides.


@kernel
def _select(tree: Any, c: float, chosen: Any) -> None:
    children, priors, visits, return_sums = tree.children, tree.priors, tree.visits, tree.return_sums
    for game in range(len(tree.roots)):
        node, best = np.uint64(tree.roots[game]), 0  # Unsigned, so that numba checks for no negative index.
        while True:
            total, returns = 0, tree.values[node]
            for action in range(children.shape[1]):
                child = children[node, action]
                if child >= 0:
                    total += visits[child]
                    returns += return_sums[child]
            highest, unvisited = -math.inf, returns / (1 + total)
            for action in range(children.shape[1]):
                below = children[node, action]
                count = 0 if below < 0 else visits[below]
                q = unvisited if below < 0 else return_sums[below] / count
                score = q + bonus(c, np.float64(priors[node, action]), count, total)
                if priors[node, action] > 0 and score > highest:
                    best, highest = action, score
            if children[node, best] < 0 or tree.finished[children[node, best]]:
                break
            node = np.uint64(children[node, best])
        chosen[0, game], chosen[1, game] = node, best
