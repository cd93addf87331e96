"""Runs on board games: which game ENV names, and how its agent is rated."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from canter.core.errors import UsageError, suggest
from canter.core.seeding import derive_seed
from canter.core.threads import usable_cores
from canter.search import PUCT, ConnectFour, Game, OpenSpielGame, PlainGame, RandomPlayouts, TicTacToe, search
from canter.search.game import check_game, random_moves
from canter.search.matches import Player, play_out
from canter.search.tree import Tree
from canter.sources.base import PYTHON_CALLABLE, Needs, Source, summary
from canter.sources.user_code import import_callable, is_import_path, users_code
from canter.training.experience.self_play import SelfPlay
from canter.training.networks.board import Board, BoardPolicy

GAMES = {"tic_tac_toe": TicTacToe, "connect_four": ConnectFour}
# The simulations of each fixed opponent: plain Monte Carlo tree search, or random moves for 0.
_OPPONENTS = {"random": 0, "mcts_16": 16, "mcts_128": 128}
_OPPONENTS_RULE = PUCT(c=4.0)
_MOST_DEFAULT_WORKERS, _LEAST_GAMES_PER_WORKER = 8, 64
_COPIES_OF_WEIGHTS = 8


class GameSource(Source):
    def __init__(self, name: str, game: Game) -> None:
        self.name, self.game = name, game

    @property
    def preset_name(self) -> str:
        return self.name.removeprefix("openspiel:")

    def defaults(self, kind: Any) -> dict[str, Any]:
        # A game in Python gains little from large batches, and fewer games make more rounds of learning.
        return {"num_envs": 128} if isinstance(self.game, PlainGame) else {}

    def wants_gpu(self, settings: Any) -> bool:
        return settings.architecture == "conv"

    def fitted(self, settings: Any) -> Any:
        if not settings.hidden:
            raise UsageError("--hidden needs the width of at least one residual block.")
        if settings.architecture == "conv" and len(self.game.observation_shape) != 3:
            raise UsageError(
                f"--architecture conv needs planes of a board, and {self.name} is observed with the shape "
                f"{self.game.observation_shape}. Use --architecture mlp."
            )
        if (workers := settings.workers) is None:
            most = min(usable_cores(), _MOST_DEFAULT_WORKERS, settings.num_envs // _LEAST_GAMES_PER_WORKER)
            workers = most if most > 1 and settings.device == "cpu" and not settings.ray else 0
        return dataclasses.replace(settings, workers=min(workers, settings.num_envs))

    def needs(self, settings: Any) -> Needs:
        actions, size, convolves = (
            self.game.num_actions,
            math.prod(self.game.observation_shape),
            self.wants_gpu(settings),
        )
        position = 4 * size + 5 * actions + 4
        weights = settings.hidden[0] * (size + actions + 2 * sum(settings.hidden) * (9 if convolves else 1))
        game = (settings.simulations + 1) * Tree.bytes_per_node(
            actions
        ) + 3 * settings.rollout_steps * position
        memory = [
            (4 * _COPIES_OF_WEIGHTS * weights, "--hidden"),
            ((settings.buffer_size + settings.batch_size) * position, "--buffer-size or --batch-size"),
            (settings.num_envs * game, "--num-envs, --simulations or --rollout-steps"),
        ]
        return Needs(usable_cores() if convolves and not settings.workers else 1, memory)

    def make_experience(self, settings: Any) -> SelfPlay:
        return SelfPlay(self.game, settings)

    def evaluate(self, policy: Any, episodes: int, seed: int) -> dict[str, Any]:
        """Games against the fixed opponents in turn, on either side. The rating is in Elo above their mean."""
        game, rng = self.game, np.random.default_rng(derive_seed(seed, "evaluation"))
        self.require_fit(policy)

        def agent(states: np.ndarray) -> np.ndarray:
            return policy.search(game, states).action

        if game.num_players == 1:  # Every game would be the same one.
            return summary(play_out(game, game.initial(1), np.zeros(1), agent, agent).tolist() * episodes)
        returns, scores = [], {}
        for place, (name, simulations) in enumerate(_OPPONENTS.items()):
            if count := (episodes + place) // len(_OPPONENTS):
                opponent = fixed_opponent(game, simulations, rng)
                returns += play_out(game, game.initial(count), np.arange(count) % 2, agent, opponent).tolist()
                scores[f"score_{name}"] = float(np.sign(returns[-count:]).mean() + 1) / 2
        # One more drawn game keeps the rating of a perfect score finite.
        points = float(np.sign(returns).sum() + episodes + 1) / 2
        return summary(returns) | scores | {"rating": 400 * math.log10(points / (episodes + 1 - points))}

    def require_fit(self, policy: BoardPolicy) -> None:
        if (board := Board.of(self.game)) != policy.interface:
            raise UsageError(f"The agent plays on {policy.interface}, but {self.name} has {board}.")


def open_source(env: Any, settings: Mapping[str, Any]) -> GameSource:
    if env == PYTHON_CALLABLE:
        raise UsageError("This run was given its game as a Python object. Pass that again, as env=.")
    name, maker = env if isinstance(env, str) else PYTHON_CALLABLE, _maker(env)
    with users_code(f"Making {name}"):
        game = maker(**settings.get("env_args", {}))
        check_game(game)
    return GameSource(name, game)


def fixed_opponent(game: Game, simulations: int, rng: np.random.Generator) -> Player:
    if not simulations:
        return lambda states: random_moves(game.view(states).legal, rng)
    return lambda states: search(game, states, RandomPlayouts(rng), simulations, _OPPONENTS_RULE).action


def _maker(env: Any) -> Callable[..., Any]:
    if not isinstance(env, str):
        return env if callable(env) else lambda: copy.copy(env)
    if env.startswith("openspiel:"):
        return functools.partial(OpenSpielGame, env.removeprefix("openspiel:"))
    if env in GAMES:
        return GAMES[env]
    if is_import_path(env):
        return import_callable(env)
    raise UsageError(
        f"alphazero plays board games, and there is none named {env!r}.{suggest(env, GAMES)} "
        f"Name {', '.join(GAMES)}, openspiel:NAME, or your own as module:callable."
    )
