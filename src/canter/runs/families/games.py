"""Runs on board games: which game ENV names, how its agent is rated, and that agent."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from canter.algorithms.alphazero import AlphaZeroSettings
from canter.algorithms.common.options import flag
from canter.algorithms.self_play.networks import Board, BoardPolicy
from canter.algorithms.self_play.task import SelfPlay
from canter.core.errors import UsageError, suggest
from canter.core.seeding import derive_seed
from canter.fused.threads import usable_cores
from canter.runs.agent import Agent
from canter.runs.imports import import_callable, is_import_path, users_code
from canter.runs.machine import placed, require_memory
from canter.runs.source import PYTHON_CALLABLE, Source, summary
from canter.search import (
    PUCT,
    ConnectFour,
    Game,
    OpenSpielGame,
    PlainGame,
    RandomPlayouts,
    SearchResult,
    TicTacToe,
    replay,
    search,
)
from canter.search.game import check_game, random_moves
from canter.search.matches import Player, play_out
from canter.search.tree import Tree

GAMES = {"tic_tac_toe": TicTacToe, "connect_four": ConnectFour}
# The simulations of each fixed opponent: plain Monte Carlo tree search, or random moves for 0.
_OPPONENTS = {"random": 0, "mcts_16": 16, "mcts_128": 128}
_OPPONENTS_RULE = PUCT(c=4.0)
_RULE_SETTINGS = {"gumbel": ("considered_moves", "q_scale"), "puct": ("c_puct", "root_noise", "temperature")}
_MOST_DEFAULT_WORKERS, _LEAST_GAMES_PER_WORKER = 8, 64
_COPIES_OF_WEIGHTS = 8


class GameSource(Source):
    def __init__(self, name: str, game: Game) -> None:
        self.name, self.game = name, game

    @property
    def preset_name(self) -> str:
        return self.name.removeprefix("openspiel:")

    def plan(
        self, algorithm: str, chosen: Mapping[str, Any], given: Mapping[str, Any]
    ) -> tuple[Any, list[str]]:
        # A game in Python gains little from large batches, and fewer games make more rounds of learning.
        defaults: dict[str, Any] = {"num_envs": 128} if isinstance(self.game, PlainGame) else {}
        settings = _with_one_length(AlphaZeroSettings(**defaults | dict(chosen)), given)
        for rule, names in _RULE_SETTINGS.items():
            for name in names if rule != settings.rule else ():
                if getattr(settings, name) != getattr(AlphaZeroSettings, name):
                    raise UsageError(f"{flag(name)} is for --rule {rule}, and this run uses {settings.rule}.")
        if not settings.hidden:
            raise UsageError("--hidden needs the width of at least one residual block.")
        convolves = settings.architecture == "conv"
        if convolves and len(self.game.observation_shape) != 3:
            raise UsageError(
                f"--architecture conv needs planes of a board, and {self.name} is observed with the shape "
                f"{self.game.observation_shape}. Use --architecture mlp."
            )
        settings, notes = placed(settings, "convolutions need autograd" if convolves else None)
        workers = settings.workers
        if workers is None:
            most = min(usable_cores(), _MOST_DEFAULT_WORKERS, settings.num_envs // _LEAST_GAMES_PER_WORKER)
            workers = most if most > 1 and settings.device == "cpu" else 0
        workers = min(workers, settings.num_envs)
        threads = settings.threads or (usable_cores() if convolves and not workers else 1)
        settings = dataclasses.replace(settings, workers=workers, threads=threads)
        self._require_memory(settings)
        return settings, notes

    def make_task(self, settings: Any) -> SelfPlay:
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

    def _require_memory(self, settings: Any) -> None:
        actions, size = self.game.num_actions, math.prod(self.game.observation_shape)
        position, width = 4 * size + 5 * actions + 4, settings.hidden[0]
        weights = width * (
            size + actions + 2 * sum(settings.hidden) * (9 if settings.architecture == "conv" else 1)
        )
        require_memory(4 * _COPIES_OF_WEIGHTS * weights, "--hidden")
        require_memory(
            (settings.buffer_size + settings.batch_size) * position, "--buffer-size or --batch-size"
        )
        game = (settings.simulations + 1) * Tree.bytes_per_node(
            actions
        ) + 3 * settings.rollout_steps * position
        require_memory(settings.num_envs * game, "--num-envs, --simulations or --rollout-steps")


class GameAgent(Agent):
    policy: BoardPolicy
    _remedy = " Call agent.move(moves), or run `canter play`."

    @functools.cached_property
    def game(self) -> Game:
        """Assign it after loading a run that was given its game as a Python object."""
        if self._source is None and self.config.env == PYTHON_CALLABLE:
            raise UsageError(
                "This run was given its game as a Python object. Assign that to agent.game first. "
                "For the commands, train on a game that is named as module:callable."
            )
        source = self._open_source()
        source.require_fit(self.policy)
        return source.game

    def move(self, moves: Sequence[int], *, simulations: int = 200) -> int:
        return int(self.analyze(moves, simulations=simulations).action[0])

    def analyze(self, moves: Sequence[int], *, simulations: int = 200) -> SearchResult:
        states = replay(self.game, moves)
        if not self.game.view(states).legal.any():
            raise UsageError("The game is over after these moves, so there is no next one.")
        if isinstance(simulations, int):
            require_memory(simulations * Tree.bytes_per_node(self.game.num_actions), "--simulations")
        return self.policy.search(self.game, states, simulations)


make_agent = GameAgent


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


def _with_one_length(settings: AlphaZeroSettings, given: Mapping[str, Any]) -> AlphaZeroSettings:
    if settings.frames and given.get("minutes"):
        raise UsageError("Give --minutes or --frames, not both. One from a config file is unset by `none`.")
    if not (settings.frames or settings.minutes):
        raise UsageError("Say how long to train, with --minutes or --frames.")
    return dataclasses.replace(settings, minutes=None) if settings.frames else settings
