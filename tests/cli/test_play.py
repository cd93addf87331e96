import io

import pytest

import canter
from canter.cli import main
from tests.algorithms.test_alphazero import SMALL


@pytest.fixture
def play(train, monkeypatch, capsys):
    def call(env, typed, *flags):
        run = train("alphazero", env, frames=1, **SMALL).run
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in typed)))
        assert main(["play", str(run), *flags]) == 0
        return capsys.readouterr().out

    return call


def test_wrong_moves_are_asked_again_and_undo_takes_back_a_turn(play):
    shown = play("tic_tac_toe", ["undo", "9", "x", "", " 4 ", "4", "hint", "UNDO", "quit", "4"])
    assert shown.count("is no legal move") == 4
    assert shown.count("The agent plays") == shown.count("no move to undo") == 1
    assert shown.count("prior  visits  value") == 2
    assert shown.rstrip().endswith("· · ·    0 1 2\n· · ·    3 4 5\n· · ·    6 7 8\n\nYour move:")


def test_a_lost_game_can_be_taken_back(play):
    shown = play(
        "tests.search.toy_games:Nim", ["2", "2", "2", "1", "0", "undo"], "--second", "--simulations", "3000"
    )
    assert shown.index("The agent plays 1.") < shown.index("Your move")
    assert "Your move" in shown.split("The agent wins.")[1]


def test_moves_may_be_named_as_open_spiel_does(play):
    shown = play("openspiel:hex(board_size=3)", ["B2", "b2"])
    assert shown.count("The agent plays") == shown.count("'b2' is no legal move") == 1


def test_other_runs_are_refused(train, capsys):
    agent = train("ppo", "CartPole-v1", frames=1, eval_episodes=1)
    assert main(["play", str(agent.run)]) == 2
    assert "is for board games" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot play a board game"):
        canter.load(agent.run).move([])
