import copy
import pickle

import numpy as np
import pyspiel
import pytest

from canter.core.errors import UsageError
from canter.search import ConnectFour, OpenSpielGame, TicTacToe, replay
from canter.search.game import check_game, random_moves, random_openings
from tests.search.toy_games import Nim

# OpenSpiel's planes of the stones of players 0 and 1.
OURS = [(TicTacToe(), "tic_tac_toe", [2, 1]), (ConnectFour(), "connect_four", [0, 1])]


@pytest.mark.parametrize(("game", "name", "planes"), OURS, ids=["tic-tac-toe", "connect four"])
@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_our_games_equal_open_spiels(game, name, planes, count):
    theirs, rng = pyspiel.load_game(name), np.random.default_rng(0)
    states, twins, results = game.initial(count), [theirs.new_initial_state() for _ in range(count)], set()
    while twins:
        view = game.view(states)
        assert view.player.tolist() == [twin.current_player() for twin in twins]
        assert (view.legal == [twin.legal_actions_mask() for twin in twins]).all()
        stones = np.reshape(
            [twin.observation_tensor() for twin in twins], (-1, *theirs.observation_tensor_shape())
        )[:, planes]
        assert (view.observation == np.where(view.player[:, None, None, None], stones[:, ::-1], stones)).all()
        actions = random_moves(view.legal, rng)
        states, rewards = game.step(states, actions)
        for twin, action in zip(twins, actions, strict=True):
            twin.apply_action(action)
        assert rewards.tolist() == [twin.player_return(p) for twin, p in zip(twins, view.player, strict=True)]
        running = game.view(states).legal.any(1)
        assert running.tolist() == [not twin.is_terminal() for twin in twins]
        results |= {twin.player_return(0) for twin in twins if twin.is_terminal()}
        states, twins = states[running], [twin for twin in twins if not twin.is_terminal()]
    assert results >= ({-1, 0, 1} if count == 10_000 else {-1, 1})


@pytest.mark.parametrize(("game", "count"), [(TicTacToe(), 7), (ConnectFour(), 1)])
def test_a_symmetry_gives_the_position_of_the_mapped_moves(game, count):
    states, histories = random_openings(game, np.arange(30), np.random.default_rng(0))
    view = game.view(states)
    assert len({tuple(moves) for _, moves in game.symmetries()} - {tuple(range(game.num_actions))}) == count
    for cells, moves in game.symmetries():
        mapped = game.view(
            np.concatenate([replay(game, np.argsort(moves)[history]) for history in histories])
        )
        assert (mapped.observation.reshape(30, -1) == view.observation.reshape(30, -1)[:, cells]).all()
        assert (mapped.legal == view.legal[:, moves]).all()


def test_boards_are_drawn_with_the_first_player_as_x():
    assert (
        TicTacToe().draw(replay(TicTacToe(), [4, 0, 5])[0])
        == "O · ·    0 1 2\n· X X    3 4 5\n· · ·    6 7 8"
    )
    drawn = ConnectFour().draw(replay(ConnectFour(), [3, 3, 4, 0])[0]).splitlines()
    assert drawn[-3:] == ["· · · O · · ·", "O · · X X · ·", "0 1 2 3 4 5 6"]


@pytest.mark.parametrize(
    "name", ["othello", "hex(board_size=4)", "mancala", "dots_and_boxes", "cliff_walking", "chess"]
)
def test_the_adapter_follows_open_spiel(name):
    game, rng = pickle.loads(pickle.dumps(OpenSpielGame(name))), np.random.default_rng(0)
    check_game(game)
    states, twin, total = game.initial(1), pyspiel.load_game(name).new_initial_state(), 0.0
    while not twin.is_terminal():
        view, tensor = game.view(states), twin.observation_tensor()
        seen = view.observation.ravel()
        assert view.legal[0].nonzero()[0].tolist() == twin.legal_actions()
        assert seen[: len(tensor)].tolist() == tensor
        assert set(seen[len(tensor) :]) == {twin.current_player()} == set(view.player)
        action = random_moves(view.legal, rng)
        states, rewards = game.step(states, action)
        total += rewards[0] * (1 - 2 * twin.current_player())
        twin.apply_action(action[0])
    assert not game.view(states).legal.any()
    assert total == pytest.approx(twin.player_return(0) / (199 if name == "cliff_walking" else 1))


def test_parameters_may_be_keywords():
    assert OpenSpielGame("hex", board_size=3).num_actions == 9


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("backgammon", "chance moves"),
        ("kuhn_poker", "hidden information"),
        ("oshi_zumo", "do not take turns"),
        ("chinese_checkers(players=3)", "3 players"),
        ("morpion_solitaire", "no observation tensor"),
        ("otello", "Did you mean othello"),
        ("hex(size=3)", "cannot make hex.*size"),
        ("hex(", "cannot make hex"),
    ],
)
def test_other_games_are_refused_with_the_reason(name, reason):
    with pytest.raises(UsageError, match=reason):
        OpenSpielGame(name)


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        ([4, 4], r"moves\[1\] is 4, but the legal ones are \[0, 1, 2, 3, 5"),
        ([-1], r"moves\[0\] is -1"),
        ([1.0], r"moves\[0\] is 1.0"),
        ([0, 3, 1, 4, 2, 5], "the game is over"),
        ("334", "list of numbers"),
    ],
)
def test_replay_names_a_wrong_move(moves, message):
    with pytest.raises(UsageError, match=message):
        replay(TicTacToe(), moves)


def changed_in_place(state, move):
    state[0] -= 1
    return state, 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_players": 3}, "one or two players"),
        ({"legal_moves": lambda state: [3]}, "from 0 to 2"),
        ({"legal_moves": lambda state: [True, False, True]}, "whole numbers"),
        ({"legal_moves": lambda state: []}, "over before it begins"),
        ({"observe": lambda state: 1.0}, "observation_shape is"),
        ({"player": lambda state: -1}, "from 0"),
        ({"play": lambda state, move: 5}, r"\(new state, reward\)"),
        ({"start": lambda: [10, 0], "play": changed_in_place}, "Copy the state"),
        ({"symmetries": lambda: [([0], [0, 1, 2])]}, "order of 11 observed numbers"),
    ],
)
def test_faults_of_a_plain_game_are_named(changes, message):
    game = copy.copy(Nim())
    vars(game).update(changes)
    with pytest.raises(UsageError, match=message):
        check_game(game)


@pytest.mark.parametrize(
    ("moves", "actions"),
    [
        ([], [7]),
        ([], [-1]),
        ([], [10**11]),
        ([], [1, 2]),
        ([], [1.5]),
        ([3] * 6, [3]),
        ([0, 1] * 3 + [0], [5]),
    ],
)
def test_a_bitboard_refuses_an_illegal_step(moves, actions):
    with pytest.raises(UsageError, match=r"no legal move|one whole number"):
        ConnectFour().step(replay(ConnectFour(), moves), np.array(actions))


def test_a_bitboard_refuses_a_lone_state():
    with pytest.raises(UsageError, match="batch of this game's states"):
        TicTacToe().view(TicTacToe().initial(1)[0])
