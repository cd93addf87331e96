import json

import numpy as np
import pytest
import torch

import canter
from canter.core.errors import UsageError
from canter.runs.folder import RunFolder
from canter.search import TicTacToe, replay
from canter.training.experience.table import value_targets
from tests.algorithms.building import built
from tests.search.toy_games import Coins, Corridor, Nim, minimax

SMALL = {
    "num_envs": 16,
    "rollout_steps": 8,
    "simulations": 8,
    "hidden": (16,),
    "batch_size": 64,
    "eval_episodes": 1,
}
SMALL |= {"eval_every": 10**9, "threads": 1}


def same_weights(one, other):
    ours, theirs = one.policy.state_dict(), other.policy.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def games_lost(agent, side):
    """How many of all sequences of replies beat the agent, and how many there are."""
    game, lost, total = agent.game, 0, 0
    states = game.initial(1)
    while len(states):
        view = game.view(states)
        if ours := view.player[0] == side:
            actions = agent.policy.search(game, states, 200).action
        else:
            rows, actions = view.legal.nonzero()
            states = states[rows]
        states, rewards = game.step(states, actions)
        running = game.view(states).legal.any(1)
        lost, total, states = lost + (not ours) * rewards.sum(), total + (~running).sum(), states[running]
    return lost, total


def test_the_captured_update_is_autograds():
    results = []
    for backend in ("fused", "torch"):
        with built(
            "alphazero", "tic_tac_toe", **SMALL | {"frames": 128, "backend": backend, "adam_eps": 1e-4}
        ) as made:
            results.append((made.advance(), made._weights()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("lmbda", "expected"),
    [(1, [-1, 1, 1, -0.5, 0.5]), (0, [0.1, 0.2, 0.3, 0.4, 0.5]), (0.5, [-0.1625, 0.425, 0.65, -0.05, 0.5])],
)
def test_value_targets_change_sign_with_the_turn_and_stop_at_the_end(lmbda, expected):
    # One player moves, the other twice and wins; the next game is cut off after two moves.
    steps = np.array([[0.1, 0.2, 0.3, 0.4, 0.5], [0, 0, 1, 0, 0], [-1, 1, 0, -1, -1]])[..., None]
    assert value_targets(*steps, lmbda)[:, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ({"rule": "puct", "simulations": 16}, {"backend": "torch"})
        ),
    ],
    ids=str,
)
def test_the_network_alone_learns_a_game_where_a_player_may_move_twice(settings, train):
    game = Nim(11, again=True)
    agent = train(
        "alphazero", game, frames=5000, **SMALL | {"hidden": (32,), "lr": 0.01, "reuse": 8} | settings
    )
    for stones in range(1, 12):
        exact = minimax(game, (stones, 0))
        logits, value = agent.policy(torch.tensor(game.observe((stones, 0))).float()[None])
        assert exact[logits[0, : len(exact)].argmax().item()] == max(exact.values())
        assert value.item() * max(exact.values()) > 0.3


def test_one_player_learns_to_wait_for_the_large_reward(train):
    agent = train("alphazero", Corridor, frames=2000, **SMALL | {"simulations": 4, "lr": 0.01})
    assert agent.summary["return"] == pytest.approx(0.75)


def test_an_overestimate_beside_early_rewards_is_no_error(train):
    assert (
        train("alphazero", Coins, frames=1500, **SMALL | {"simulations": 4, "lr": 0.03}).summary["return"]
        == 1
    )


def test_a_run_of_one_round_learns_from_it(train):
    assert train("alphazero", Corridor, frames=1, **SMALL).summary["updates"] == 12


@pytest.mark.slow
def test_tic_tac_toe_is_never_lost_after_a_short_run(train):
    agent = train("alphazero", "tic_tac_toe", frames=100_000)
    (lost_first, games_first), (lost_second, games_second) = games_lost(agent, 0), games_lost(agent, 1)
    assert lost_first == lost_second == 0
    assert games_first > 50
    assert games_second > 300


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("connect_four", {}),
        ("tic_tac_toe", {"architecture": "conv", "rule": "puct"}),
        ("openspiel:hex", {"env_args": {"board_size": 3}}),
        pytest.param("connect_four", {"workers": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_resumed_run_ends_as_an_unbroken_one(env, settings, train):
    settings = SMALL | {"frames": 640, "buffer_size": 300} | settings
    whole = train("alphazero", env, **settings)
    stopped = train("alphazero", env, callback=lambda row: row["frames"] < 256, **settings)
    assert not same_weights(stopped, whole)
    assert same_weights(canter.resume(stopped.run, progress=False), whole)
    assert same_weights(canter.load(stopped.run), whole)


def test_a_run_by_the_clock_ends_and_can_be_lengthened(train):
    agent = train("alphazero", "tic_tac_toe", minutes=0.002, **SMALL)
    assert canter.resume(agent.run, progress=False).summary["frames"] == agent.summary["frames"] > 0
    minutes = RunFolder(agent.run).load_checkpoint()["position"]["elapsed"] / 60
    longer = canter.resume(agent.run, minutes=minutes + 0.002, progress=False)
    assert longer.summary["frames"] > agent.summary["frames"]
    frames = longer.summary["frames"] + 256
    assert canter.resume(agent.run, frames=frames, progress=False).summary["frames"] == frames


def test_ratings_are_spread_over_the_run(train):
    agent = train("alphazero", "tic_tac_toe", frames=256, **SMALL | {"eval_every": None, "eval_episodes": 3})
    rows = [json.loads(line) for line in (agent.run / "metrics.jsonl").read_text().splitlines()]
    assert [row["frames"] for row in rows if "rating" in row] == [128, 256]
    points = 0.5 + sum(rows[-1][f"score_{name}"] for name in ("random", "mcts_16", "mcts_128"))
    assert 1 / (1 + 10 ** (-rows[-1]["rating"] / 400)) == pytest.approx(points / 4)
    assert canter.evaluate(agent.run, episodes=4, best=True)["episodes"] == 4


def test_move_takes_the_moves_so_far(train):
    agent = canter.load(train("alphazero", "connect_four", frames=1, **SMALL).run)
    assert agent.move([0, 6, 0, 6, 0, 5]) == 0
    assert agent.move(np.array([2, 6, 2, 6, 2]), simulations=300) == 2
    assert type(agent.move([])) is int
    for call, message in [
        (lambda: agent.move([0, 1] * 3 + [0]), "game is over"),
        (lambda: agent.move([7]), "legal ones are"),
        (lambda: agent.move([], simulations=0), "at least 1"),
        (lambda: agent.act(np.zeros(3)), "agent.move"),
        (lambda: canter.evaluate(agent, env="tic_tac_toe"), "The agent plays on"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_a_game_that_was_an_object_is_given_again(train):
    agent = canter.load(train("alphazero", TicTacToe(), frames=1, **SMALL).run)
    with pytest.raises(UsageError, match=r"agent\.game"):
        agent.move([])
    agent.game = TicTacToe()
    assert replay(agent.game, [agent.move([])]).any()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "plays board games"),
        ("connect4", {}, "Did you mean connect_four"),
        ("openspiel:backgammon", {}, "chance moves"),
        ("builtins:dict", {}, "is no game"),
        ("connect_four", {"minutes": 1}, "not both"),
        ("connect_four", {"c_puct": 3}, "is for --rule puct"),
        ("connect_four", {"hidden": ()}, "at least one residual block"),
        ("connect_four", {"buffer_size": 10**13}, "Lower --buffer-size"),
        ("connect_four", {"env_args": {"rows": 5}}, "rows"),
        (Nim, {"architecture": "conv"}, "needs planes"),
        (Nim(prize=5), {}, "within ±1"),
    ],
)
def test_mistakes_are_named(env, settings, message, train):
    with pytest.raises(UsageError, match=message):
        train("alphazero", env, **SMALL | {"frames": 1} | settings)
