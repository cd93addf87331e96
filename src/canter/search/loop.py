"""The one search loop."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from canter.core.errors import UsageError
from canter.search.evaluators import Evaluation, as_evaluation
from canter.search.game import Game, View, checked_view
from canter.search.gumbel import Gumbel
from canter.search.puct import PUCT
from canter.search.tree import Tree, back_up, expand, find_new_moves


class SearchResult(NamedTuple):
    """Values are those of the player to move. The first two are [games], and the others [games, actions]."""

    action: np.ndarray
    value: np.ndarray
    policy: np.ndarray  # What a network should learn to say; 0 for an illegal move.
    prior: np.ndarray
    visits: np.ndarray
    q: np.ndarray  # The mean return of each move; 0 without a visit.


def search(
    game: Game,
    states: np.ndarray,
    evaluator: Any,
    simulations: int,
    rule: Gumbel | PUCT | None = None,
    *,
    explore: np.random.Generator | None = None,
    discount: float = 1.0,
    device: Any = None,
) -> SearchResult:
    """Search from a batch of states at once, with one call of `evaluator` for each simulation.

    Args:
        evaluator: from a batch of observations to `(logits, values)`, or to one array with the values as its
            last column. A module runs in evaluation mode, on tensors of its device. Any other callable
            gets NumPy arrays.
        rule: by default `Gumbel()`.
        explore: the source of the rule's noise, for self-play. Without it the search is deterministic.
        discount: for each move.
        device: hand the evaluator tensors on this device.
    """
    rule = Gumbel() if rule is None else rule
    _check_arguments(states, simulations, rule, explore, discount)
    view = checked_view(game, states)
    if not (running := view.legal.any(1)).all():
        raise UsageError(f"The game in row {running.argmin()} is over, so there is no move to search for.")
    with as_evaluation(evaluator, game, discount, device) as evaluate:
        return _search(game, states, view, evaluate, simulations, rule, explore, float(discount))


def _search(
    game: Game,
    states: np.ndarray,
    view: View,
    evaluate: Evaluation,
    simulations: int,
    rule: Gumbel | PUCT,
    explore: np.random.Generator | None,
    discount: float,
) -> SearchResult:
    games = len(states)
    tree = Tree.empty(games, simulations, game.num_actions)
    store, stored = np.empty((len(tree.values), *states.shape[1:]), states.dtype), games
    store[:games] = states
    _expand(tree, 0, np.zeros(games), states, view, evaluate)
    plan = rule._begin(tree, simulations, explore)
    chosen, new = np.empty((2, 2, games), np.int64)
    for _ in range(simulations):
        rule._choose_moves(tree, plan, chosen)
        if count := find_new_moves(tree.children, tree.parents, stored, chosen, new):
            following, rewards = game.step(store.take(new[0, :count], 0), new[1, :count])
            if following.dtype != store.dtype or following.shape != (count, *states.shape[1:]):
                raise UsageError(
                    f"The game's step turned states of {store.dtype} {list(states.shape[1:])} into "
                    f"{following.dtype} {list(following.shape[1:])}. Keep one dtype and shape, from initial on."
                )
            _expand(tree, stored, rewards, following, checked_view(game, following), evaluate)
            store[stored : stored + count], stored = following, stored + count
        back_up(tree, chosen, discount)
    action, policy, value = rule._result(tree, plan)
    return SearchResult(action, value, policy, *tree.root_moves())


def _expand(
    tree: Tree, first: int, rewards: Any, states: np.ndarray, view: View, evaluate: Evaluation
) -> None:
    rewards = np.asarray(rewards, np.float64)
    fits = rewards.shape == (len(states),)
    if fits and expand(tree, first, rewards, view.legal, view.player, *evaluate(states, view)):
        return
    if not fits or not np.isfinite(rewards).all():
        raise UsageError(
            f"The game's step must give one finite reward for each of {len(states)} games: got {rewards}."
        )
    raise FloatingPointError(
        "The evaluator gave a NaN or an infinity for a position that is still being played."
    )


def _check_arguments(states: Any, simulations: Any, rule: Any, explore: Any, discount: float) -> None:
    if not isinstance(states, np.ndarray) or not states.ndim or not len(states):
        raise UsageError(
            "The search takes a batch of states, such as game.initial(1) or replay(game, moves)."
        )
    if isinstance(simulations, bool) or not isinstance(simulations, numbers.Integral) or simulations < 1:
        raise UsageError(f"simulations must be a whole number of at least 1: got {simulations!r}.")
    if not isinstance(rule, Gumbel | PUCT):
        raise UsageError(f"rule must be Gumbel(...) or PUCT(...): got {rule!r}.")
    if not isinstance(explore, np.random.Generator | None):
        raise UsageError(f"explore takes a generator, such as numpy.random.default_rng(0): got {explore!r}.")
    if not 0 <= discount <= 1:
        raise UsageError(f"discount must lie in [0, 1]: got {discount}.")
