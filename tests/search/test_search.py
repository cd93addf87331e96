import numpy as np
import pytest
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.search import PUCT, ConnectFour, Gumbel, OpenSpielGame, RandomPlayouts, TicTacToe, replay, search
from canter.search.game import random_openings
from canter.search.puct import bonus
from tests.search.reference import GumbelReference, PUCTReference
from tests.search.toy_games import Corridor, Nim, minimax

GAMES = {
    "tic-tac-toe": (TicTacToe, 7),
    "connect four": (ConnectFour, 38),
    "two moves running": (lambda: Nim(14, again=True), 4),
    "one player": (Corridor, 2),
    "dots and boxes": (lambda: OpenSpielGame("dots_and_boxes"), 9),
}
RULES = [PUCT(), Gumbel()]


def blank(game):
    return lambda seen: (np.zeros((len(seen), game.num_actions)), np.zeros(len(seen)))


def arbitrary(game):
    """Gives a position the same float32 numbers in any batch."""
    weights = np.random.default_rng(1).integers(
        -999, 999, (np.prod(game.observation_shape), game.num_actions + 1)
    )

    def evaluate(seen):
        output = np.sin(seen.reshape(len(seen), -1).astype(int) @ weights).astype(np.float32)
        return 2 * output[:, :-1], output[:, -1] / 2

    return evaluate


def test_the_puct_bonus():
    assert [bonus(1.0, prior, visits, 4) for prior, visits in ((0.75, 3), (0.25, 1))] == [0.375, 0.25]


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.parametrize("rule", [PUCT(2.0, alpha=0.5, temperature=0), Gumbel(), Gumbel(3, 0.05)], ids=repr)
@pytest.mark.parametrize(
    ("simulations", "discount", "explores"), [(1, 1, False), (5, 1, True), (19, 0.9, True), (60, 1, False)]
)
def test_the_search_equals_a_slow_one_visit_for_visit(name, rule, simulations, discount, explores):
    make, deepest = GAMES[name]
    game, rng = make(), np.random.default_rng(simulations)
    states, evaluator = random_openings(game, rng.integers(deepest + 1, size=6), rng)[0], arbitrary(game)
    explore, twin = (np.random.default_rng(5) if explores else None for _ in range(2))
    found = search(game, states, evaluator, simulations, rule, explore=explore, discount=discount)

    is_puct, size = isinstance(rule, PUCT), found.visits.shape
    noise = twin and (twin.standard_gamma(0.5, size) if is_puct else twin.gumbel(size=size))
    slow = (PUCTReference if is_puct else GumbelReference)(game, evaluator, discount)
    for row in range(len(states)):
        root, action, policy = slow.run(
            states[row : row + 1], simulations, rule, noise[row] if explores else None
        )
        moves = range(game.num_actions)
        assert found.visits[row].tolist() == [len(root.returns.get(move, ())) for move in moves]
        assert found.action[row] == action
        assert found.q[row] == pytest.approx([root.q(move) if move in root.children else 0 for move in moves])
        assert found.policy[row] == pytest.approx([policy.get(move, 0) for move in moves], abs=1e-5)


@pytest.mark.parametrize("rule", [PUCT(), Gumbel(scale=0.02)], ids=repr)
@pytest.mark.parametrize("game", [Nim(6), Nim(7, again=True), Corridor()], ids=["nim", "again", "corridor"])
def test_a_long_search_finds_the_best_move_and_its_value(game, rule):
    exact = minimax(game, game.start())
    found = search(game, game.initial(1), blank(game), 1000, rule)
    assert exact[found.action[0]] == max(exact.values())
    assert found.value[0] == pytest.approx(max(exact.values()), abs=0.15)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_a_finished_game_has_its_exact_value_whatever_the_evaluator_says(rule):
    def nonsense_at_the_end(seen):
        return np.zeros((len(seen), 3)), np.where(seen.any(1), 0.3, np.nan)

    found = search(Nim(1), Nim(1).initial(2), nonsense_at_the_end, 9, rule)
    assert found.q.tolist() == [[1, 0, 0]] * 2
    assert found.visits.tolist() == [[9, 0, 0]] * 2


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_no_illegal_move_is_tried_at_any_depth_however_much_the_evaluator_likes_it(rule):
    class Strict(TicTacToe):
        def step(self, states, actions):
            assert self.view(states).legal[np.arange(len(states)), actions].all()
            return super().step(states, actions)

    def likes_taken_cells(seen):
        return 500 * seen.sum(1).reshape(-1, 9) - 300 * np.arange(9), np.zeros(len(seen))

    game, rng = Strict(), np.random.default_rng(0)
    states = random_openings(game, rng.integers(8, size=40), rng)[0]
    found, legal = search(game, states, likes_taken_cells, 40, rule, explore=rng), game.view(states).legal
    assert legal[np.arange(40), found.action].all()
    assert not (found.policy + found.prior + found.visits)[~legal].any()
    assert found.policy.sum(1) == pytest.approx(1)
    assert found.prior.sum(1) == pytest.approx(1)


def test_the_evaluator_is_called_once_for_each_simulation_of_all_games():
    game, sizes = ConnectFour(), []
    search(game, game.initial(300), lambda seen: sizes.append(len(seen)) or blank(game)(seen), 12)
    assert sizes == [300] * 13


def test_gumbel_with_equal_values_samples_from_the_prior():
    game, prior = Nim(12), np.array([0.6, 0.3, 0.1])

    def evaluate(seen):
        return np.log(prior) + np.zeros((len(seen), 1)), np.zeros(len(seen))

    found = search(game, game.initial(4000), evaluate, 3, explore=np.random.default_rng(0))
    assert np.bincount(found.action) / 4000 == pytest.approx(prior, abs=0.03)


def test_puct_draws_its_move_by_visits():
    game = Nim(12)
    found = search(
        game, game.initial(2000), arbitrary(game), 10, PUCT(noise=0), explore=np.random.default_rng(0)
    )
    assert np.bincount(found.action, minlength=3) / 2000 == pytest.approx(found.policy[0], abs=0.04)


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
def test_modules_and_callables_on_tensors_or_arrays_agree(device):
    game, rng = TicTacToe(), np.random.default_rng(0)
    states = random_openings(game, rng.integers(7, size=30), rng)[0]
    network = nn.Sequential(nn.Flatten(), nn.Linear(18, 16), nn.ReLU(), nn.Linear(16, 10)).to(device)
    expected = search(game, states, network, 30)
    others = [
        search(game, states, nn.Sequential(network), 30),
        search(game, states, lambda seen: network(seen).split([9, 1], 1), 30, device=device),
        search(game, states, lambda seen: network(torch.tensor(seen, device=device)), 30),
    ]
    for found in others:
        assert (found.visits == expected.visits).all()
        assert found.q == pytest.approx(expected.q, abs=1e-5)


def test_random_playouts_win_and_block():
    game, playouts = ConnectFour(), RandomPlayouts(np.random.default_rng(0))
    states = np.concatenate([replay(game, moves) for moves in ([0, 6, 0, 6, 0, 5], [2, 6, 2, 6, 2])])
    assert search(game, states, playouts, 150, PUCT(4.0)).action.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"simulations": 0}, "at least 1"),
        ({"simulations": 2.5}, "whole number"),
        ({"rule": "puct"}, r"Gumbel\(...\) or PUCT"),
        ({"explore": True}, "takes a generator"),
        ({"discount": 2}, "discount must lie"),
        ({"states": [3, 3]}, "batch of states"),
        ({"states": replay(Nim(), [2, 2, 2, 0])}, "row 0 is over"),
        ({"evaluator": None}, "must be a callable"),
        ({"evaluator": lambda seen: (np.zeros((1, 4)), np.zeros(1))}, r"logits of shape \(1, 3\)"),
        ({"game": Nim(prize=np.nan), "simulations": 200}, "one finite reward"),
    ],
)
def test_mistakes_are_named(changes, message):
    game = Nim()
    with pytest.raises(UsageError, match=message):
        search(
            **{"game": game, "states": game.initial(1), "evaluator": blank(game), "simulations": 4} | changes
        )


@pytest.mark.parametrize("column", [0, 1, 3])
def test_a_nan_from_the_evaluator_is_an_error(column):
    with pytest.raises(FloatingPointError, match="NaN"):
        search(Nim(), Nim().initial(1), lambda seen: np.where(np.arange(4) == column, np.nan, 0)[None], 2)


def test_a_module_is_searched_in_evaluation_mode_and_left_as_it_was():
    network = nn.Sequential(nn.Linear(11, 4), nn.BatchNorm1d(4), nn.Dropout().eval())
    search(Nim(), Nim().initial(1), network, 3)
    assert [layer.training for layer in network] == [True, True, False]
    assert network[1].num_batches_tracked == 0


def test_states_are_never_cast():
    class Drifting(TicTacToe):
        def step(self, states, actions):
            return super().step(states, actions)[0] + 0.5, np.zeros(len(states))

    with pytest.raises(UsageError, match=r"int64 \[3\] into float64"):
        search(Drifting(), Drifting().initial(1), blank(Drifting()), 3)
