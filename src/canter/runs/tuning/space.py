"""The settings that a study searches, and the values that each may take."""

import json
import math
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from canter.core.errors import UsageError
from canter.core.options import Option, flag, options_of, read_values
from canter.runs.catalogue import algorithm_class, built_in_ancestor
from canter.runs.config import RunConfig, read_toml
from canter.sources.base import is_same_env

_FORMS = "a list of choices, or a range such as { low = 1e-4, high = 1e-2, log = true }"
_NOT_SEARCHED = (
    "seed",
    "minutes",
    "preset",
    "track",
    "eval_env",
    "eval_env_args",
    "eval_episodes",
    "threads",
)


class Space(NamedTuple):
    """Each dimension is {"choices": [...]}, or has a "low", a "high" and perhaps "log" or "step"."""

    dimensions: dict[str, dict[str, Any]]
    options: Mapping[str, Option]

    def draw(self, trial: Any) -> dict[str, Any]:
        """Optuna takes only plain choices, so it gets each as JSON."""
        drawn = {}
        for name, bounds in self.dimensions.items():
            if "choices" in bounds:
                value = json.loads(trial.suggest_categorical(name, [*map(json.dumps, bounds["choices"])]))
            else:
                suggest = trial.suggest_int if isinstance(bounds["low"], int) else trial.suggest_float
                value = suggest(name, **bounds)
                if isinstance(value, float) and "step" not in bounds:
                    value = _rounded(value, bounds["low"], bounds["high"])
            drawn[name] = self.options[name].read(value)
        return drawn


def search_space(config: RunConfig, fixed: Mapping[str, Any], given: Any) -> Space:
    """From a `given` file or dict, or else the algorithm's own, without what the user has `fixed`."""
    kind = algorithm_class(config.algorithm)
    options = options_of(kind.Settings)
    if given is None:
        tables = tomllib.loads((resources.files(__package__) / "spaces.toml").read_text("utf-8"))
        decided = {*fixed, *config.settings._implied()}
        table = tables[built_in_ancestor(kind) or "other"]
        table = {name: each for name, each in table.items() if name in options and name not in decided}
    else:
        table = given if isinstance(given, Mapping) else read_toml(Path(given).expanduser())
    try:
        dimensions = dict(
            _dimension(name, values, options, config.algorithm) for name, values in table.items()
        )
    except UsageError as error:
        raise UsageError(f"In {'space=' if isinstance(given, Mapping) else given}: {error}") from None
    for name in (name for name in dimensions if name in fixed):
        raise UsageError(f"{flag(name)} is both fixed and in the space. Keep one.")
    judged_in = getattr(config.settings, "eval_env", None) or config.env
    if "wrappers" in dimensions or ("env_args" in dimensions and is_same_env(judged_in, config.env)):
        raise UsageError(
            "The space would change the task by which trials are judged. It cannot hold wrappers, "
            "and env_args only if --eval-env names another env."
        )
    if len(dimensions) < len(table):
        raise UsageError("The space names a setting twice. Keep one.")
    if not dimensions:
        raise UsageError("Nothing is left to tune. Name some settings in a --space file, or fix fewer.")
    return Space(dimensions, options)


def _rounded(value: float, low: float, high: float) -> float:
    """To as few digits as the range needs, since a person reads the result."""
    digits = 3 + max(int(math.log10(max(abs(low), abs(high)) / (high - low))), 0) if low < high else 17
    return min(max(float(f"{value:.{digits}g}"), low), high)


def _dimension(
    given: str, values: Any, options: Mapping[str, Option], algorithm: str
) -> tuple[str, dict[str, Any]]:
    values = {"choices": list(values)} if isinstance(values, list | tuple) else values
    keys = set(values) if isinstance(values, Mapping) else set()
    is_range = keys - {"log", "step"} == {"low", "high"} and len(keys) < 4
    if not (
        is_range
        or (keys == {"choices"} and isinstance(values["choices"], list | tuple) and values["choices"])
    ):
        raise UsageError(f"{given} must be {_FORMS}: got {values}.")
    ends = [values["low"], values["high"]] if is_range else values["choices"]
    read = [read_values(options, {given: end}, algorithm) for end in ends]
    (name,) = read[0]
    if name in _NOT_SEARCHED:
        raise UsageError(f"{flag(name)} says how trials are run or judged, so it cannot be searched.")
    if not is_range:
        return name, {"choices": json.loads(json.dumps([each[name] for each in read]))}
    low, high = (each[name] for each in read)
    if type(low) not in (int, float) or type(high) is not type(low) or low > high:
        raise UsageError(f"{name} needs two numbers, the low one first. For other values, give a list.")
    further = {
        "log": Option("log", bool, False, "", {}),
        "step": Option("step", type(low), 1, "", {"above": 0}),
    }
    bounds = {"low": low, "high": high} | {
        key: further[key].read(values[key]) for key in further if key in keys
    }
    if bounds.get("log") and low <= 0:
        raise UsageError(f"The range of {name} must lie above 0 to be searched on a log scale.")
    return name, bounds
