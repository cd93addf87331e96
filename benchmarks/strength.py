"""Scores an AlphaZero run against OpenSpiel's MCTSBot, or against its own search with an untrained network."""

import argparse

import numpy as np
import pyspiel
import torch

import canter
from canter.search import replay
from canter.search.game import random_openings
from canter.search.matches import play_out
from canter.training.networks.board import BoardPolicy


def against_mcts_bot(agent: canter.Agent, games: int, simulations: int, rollouts: int) -> np.ndarray:
    """OpenSpiel keeps the score. The agent begins every other game."""
    game = getattr(agent.game, "game", None) or pyspiel.load_game(agent.config.env)
    states = [game.new_initial_state() for _ in range(games)]
    bots = [
        pyspiel.MCTSBot(game, pyspiel.RandomRolloutEvaluator(1, seed), 2.0, rollouts, 1000, True, seed, False)
        for seed in range(games)
    ]
    while not all(state.is_terminal() for state in states):
        for index, (state, bot) in enumerate(zip(states, bots, strict=True)):
            while not state.is_terminal() and state.current_player() != index % 2:
                state.apply_action(bot.step(state))
        if waiting := [state for state in states if not state.is_terminal()]:
            positions = np.concatenate([replay(agent.game, state.history()) for state in waiting])
            for state, move in zip(
                waiting, agent.policy.search(agent.game, positions, simulations).action, strict=True
            ):
                state.apply_action(move)
    return np.array([state.player_return(index % 2) for index, state in enumerate(states)])


def against_untrained(agent: canter.Agent, games: int, simulations: int) -> np.ndarray:
    """Each opening of two random moves is played from both sides, since both players are deterministic."""
    torch.manual_seed(0)
    game, untrained = agent.game, BoardPolicy(agent.policy.settings, agent.policy.interface)
    openings = random_openings(game, np.full(games // 2, 2), np.random.default_rng(0))[0].repeat(2, 0)
    players = [
        lambda states, policy=policy: policy.search(game, states, simulations).action
        for policy in (agent.policy, untrained)
    ]
    return play_out(game, openings, np.arange(len(openings)) % 2, *players)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.strength", description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--games", type=int, default=200)
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--rollouts", type=int, default=1000, help="of MCTSBot")
    parser.add_argument("--untrained", action="store_true", help="play the untrained network instead")
    options = parser.parse_args()
    match = (canter.load(options.run), options.games, options.simulations)
    returns = against_untrained(*match) if options.untrained else against_mcts_bot(*match, options.rollouts)
    won, drawn, lost = (int((np.sign(returns) == sign).sum()) for sign in (1, 0, -1))
    print(f"Score {(won + drawn / 2) / len(returns):.3f}: {won} won, {drawn} drawn, {lost} lost.")


if __name__ == "__main__":
    main()
