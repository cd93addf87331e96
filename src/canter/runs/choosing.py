"""`canter train auto`: chooses an algorithm and its settings from what ENV is. It never goes by a name."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from canter.algorithms import _AUTO
from canter.core.arguments import merged
from canter.core.errors import UsageError
from canter.core.options import flag, options_of
from canter.core.process_streams import private_streams
from canter.runs.catalogue import algorithm_class
from canter.runs.config import peek_at_config_file
from canter.runs.folder import RunFolder
from canter.runs.given import Given
from canter.sources.base import Env
from canter.sources.envs.opening import open_source
from canter.sources.envs.source import EnvSource
from canter.sources.reader import READER, Reader
from canter.sources.tables.cells import is_table
from canter.sources.user_code import WrongFamilyError, is_game
from canter.training import Dataset, EnvSettings

_FAMILIES = {
    "alphazero": "a board game",
    "mappo": "a team of agents",
    "grpo": "a file of prompts",
    "iql": "a dataset",
}
_MOST_VALUED_OPTIONS = 32  # stride's last layer has a row of bins for each.
_UPDATES, _UPDATES_IN_A_FREE_ENV = 100_000, 25_000  # Past these, a longer run spends frames alone.
_UPDATES_IN_A_SHORT_RUN = 10_000
_FRAMES_IN_A_FREE_ENV = 400_000
_EPISODES_OF_EACH_ENV = 25  # At least, or the first policies would fill too much of the run.
_USUAL_TIME_LIMIT = 1000


class Choice(NamedTuple):
    algorithm: str
    reason: str


def choose_algorithm(objects: Given, settings: Mapping[str, Any], config: Path | None) -> Choice:
    """The user's `settings` are not read yet. If another algorithm has all of them and the best has not, it wins."""
    named, in_file = peek_at_config_file(config) if config else (None, {})
    if named not in (None, _AUTO):
        return Choice(named, f"{config} is for it")
    layers = [
        {name.strip().replace("-", "_"): value for name, value in each.items()}
        for each in (in_file, settings)
    ]
    given, common = layers[0] | layers[1], options_of(EnvSettings)
    if origin := common["init_from"].read(given.get("init_from")):
        trained_by = RunFolder(origin).read_config().algorithm
        if (algorithm_class(trained_by).Experience is Dataset) == _is_logged(objects.env):
            return Choice(trained_by, "the run of --init-from was trained by it")
    env_args = merged(*(common["env_args"].read(layer.get("env_args", {})) for layer in layers))
    wrappers = objects.wrappers or common["wrappers"].read(given.get("wrappers", ()))
    best, other = _candidates(objects.env, {"env_args": env_args, "wrappers": wrappers})
    if other and (lacking := _lacking(best.algorithm, given)) and not _lacking(other, given):
        return Choice(other, f"{best.algorithm} has no {flag(lacking[0])}")
    return best


def choose_settings(algorithm: str, source: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """What differs from the algorithm's defaults for these spaces. `given` has been read, and goes over it."""
    if algorithm != "stride":
        return {"preset": False}
    assert isinstance(source, EnvSource)
    interface, kind = source.interface, algorithm_class(algorithm).Settings
    plain = kind(**source.defaults(kind))
    is_free = _is_free(source, given.get("workers", 0) or given.get("ray"))
    frames = given.get("frames") or (_FRAMES_IN_A_FREE_ENV if is_free else plain.frames)
    updates = _UPDATES_IN_A_FREE_ENV if is_free else _UPDATES
    rate = min(plain.updates_per_frame, max(updates / frames, 1 / 32 if is_free else 1 / 4))
    rate *= min(max(_UPDATES_IN_A_SHORT_RUN / frames, 1), 2)
    rate = given.get("updates_per_frame", rate)
    limit = min(_time_limit(source) or _USUAL_TIME_LIMIT, _USUAL_TIME_LIMIT)
    # Side by side, envs share one call of the network. That pays where the env is cheap beside it.
    wanted = math.ceil(1 / rate) if is_free else 4 if interface.has_images else 1
    envs = max(min(wanted, frames // (_EPISODES_OF_EACH_ENV * limit)), given.get("workers", 0), 1)
    is_fixed = source.device is not None and not source._sizes_itself  # It may be open only once.
    envs = source.rows_per_env if is_fixed else max(envs, source.rows_per_env)
    chosen = {"preset": False, "num_envs": envs, "updates_per_frame": rate}
    chosen["warmup_frames"] = min(max(3 * limit, plain.warmup_frames), frames // 5)
    if interface.discrete and _time_limit(source) >= _USUAL_TIME_LIMIT:  # Its end may be far away.
        chosen |= {"gamma": 0.995, "n_step": 5}
    if 0 < _time_limit(source) < 1 / (1 - plain.gamma):  # Values would mostly be of steps that never come.
        chosen["gamma"] = max(1 - 1 / limit, 0.9)
    return chosen if given.get("minutes") else chosen | {"frames": frames}


def explanation(choice: Choice, settings: Any, source: Any) -> str:
    text = f"auto chose {choice.algorithm}, since {choice.reason}."
    if choice.algorithm != "stride":
        return text
    cheap = f"{'compiled' if source.is_compiled else 'batched'}, so frames are cheap"
    cost = cheap if _is_free(source, settings.workers) else "stepped in Python"
    if source.interface.has_images:
        cost = "seen through images"
    limit = f"at most {source.time_limit:,} steps" if _time_limit(source) else "no known limit"
    return (
        f"{text} The env is {cost}, and an episode has {limit}: --num-envs {settings.num_envs} "
        f"--updates-per-frame {settings.updates_per_frame:.3g}."
    )


@contextlib.contextmanager
def blaming(choice: Choice | None) -> Iterator[None]:
    """A refusal in the block names an algorithm that the user has not named, so it says why."""
    try:
        yield
    except UsageError as error:
        if choice is None:
            raise
        raise UsageError(f"auto chose {choice.algorithm}, since {choice.reason}. {error}") from None


def _candidates(env: Env, settings: Mapping[str, Any]) -> tuple[Choice, str | None]:
    """The best algorithm for it, and perhaps another that can learn it."""
    if is_game(env):
        return _of_family("alphazero"), None
    if str(env).lower().endswith(".jsonl"):
        return _of_family("grpo"), None
    if _is_logged(env):
        return _of_family("iql"), "cql"
    try:
        with private_streams(), warnings.catch_warnings(action="ignore"):  # The run's own source will warn.
            source = open_source(env, {**settings, "action_mask": False, READER: Reader("evaluate")})
    except WrongFamilyError as error:
        return _of_family(error.algorithm), None
    actions = source.interface.actions
    options = math.prod(actions.counts)
    if actions.counts and actions.numbers:
        return Choice("ppo", "an action has both choices and numbers"), None
    if options > _MOST_VALUED_OPTIONS:
        return Choice("ppo", f"there are more than {_MOST_VALUED_OPTIONS} actions to choose from"), None
    if actions.kind == "unbounded continuous":
        return Choice("ppo", "the actions have no bounds"), None
    kind = f"one of {options} choices" if actions.counts else f"a bounded vector of length {actions.numbers}"
    return Choice("stride", f"an action is {kind}"), "ppo"


def _is_logged(env: Env) -> bool:
    return is_table(env) or str(env).startswith("minari:")


def _is_free(source: EnvSource, workers: Any) -> bool:
    is_cheap = source.is_compiled or source.device is not None
    return is_cheap and not workers and not source.interface.has_images


def _time_limit(source: EnvSource) -> int:
    return 0 if source.interface.atari else source.time_limit


def _of_family(algorithm: str) -> Choice:
    return Choice(algorithm, f"ENV is {_FAMILIES[algorithm]}")


def _lacking(algorithm: str, given: Mapping[str, Any]) -> list[str]:
    options = options_of(algorithm_class(algorithm).Settings)
    return [name for name in given if name not in options]
