"""Tries out what ENV names, and says which algorithm fits it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.runs.catalogue import fitting_algorithms
from canter.search.matches import play_out
from canter.sources import games, teams
from canter.sources.envs.opening import open_source
from canter.sources.reader import READER, Reader
from canter.sources.tables.cells import is_table
from canter.sources.trial import Trial
from canter.sources.user_code import WrongFamilyError, users_code

_RANDOM_GAMES = 20
_WITHOUT_TRIAL = Reader("evaluate")  # The source's own would only warn.


def check(
    env: str, env_args: Mapping[str, Any], columns: Mapping[str, Any] | None = None
) -> tuple[str, list[str]]:
    """The algorithm to start with, and what was found. A fault raises."""
    settings = {"env_args": env_args, "columns": columns or {}, READER: _WITHOUT_TRIAL}
    try:
        source = open_source(env, settings)
    except WrongFamilyError as error:
        checker = _check_game if error.algorithm == "alphazero" else _check_team
        return error.algorithm, checker(env, settings)
    if is_table(env):
        source._logged.episodes(source.interface, False)  # type: ignore[attr-defined]
        return "bc", [f"{env} holds {source._logged.contents}.", *source.reading()]  # type: ignore[attr-defined]
    with source.make_batch(1) as batch:
        (trial := Trial(batch, {(): source.interface})).check()
    interface = source.interface = source.interface.scaled_by(trial.largest)
    compiled = source.real_env().compiled_batch(1)
    return fitting_algorithms(interface.actions.kind, source.offline)[0], [
        f"{env} keeps to its spaces{', and is compiled for training' * bool(compiled)}.",
        f"  observes {interface.observation_space}",
        f"  takes    {interface.action_space}",
        *source.reading(),
    ]


def _check_team(env: str, settings: Mapping[str, Any]) -> list[str]:
    source = teams.open_source(env, settings)
    with source.make_batch(1) as batch:
        Trial(batch, {(group.name,): group.interface for group in source.roster.groups}).check()
    return [
        f"{env} keeps to its spaces.",
        *(f"  {group.name}: {', '.join(group.agents)}" for group in source.roster.groups),
        *source.reading(),
    ]


def _check_game(env: str, settings: Mapping[str, Any]) -> list[str]:
    game = games.open_source(env, settings).game
    player = games.fixed_opponent(game, 0, np.random.default_rng(0))
    with users_code(f"Playing {env}"):
        returns = play_out(game, game.initial(_RANDOM_GAMES), np.zeros(_RANDOM_GAMES), player, player)
    return [
        f"{env} played {_RANDOM_GAMES} random games, with returns from {returns.min():g} to {returns.max():g}.",
        f"  {game.num_players} player(s), {game.num_actions} actions, observed as {list(game.observation_shape)}",
    ]
