"""A run's configuration, and the TOML files that hold settings."""

import dataclasses
import importlib.metadata
import json
import platform
import re
import tomllib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from canter.algorithms import _AUTO
from canter.core.arguments import respelled, spelled_argument
from canter.core.errors import UsageError
from canter.core.options import flag, read_options
from canter.core.version import __version__
from canter.runs.catalogue import algorithm_class, built_in_ancestor
from canter.sources.trust import Recorded

FORMAT = 1
_ARGUMENTS_SYNTAX = 2  # In the first, only Python's literals were values, and "inf" or "null" was text.
_DESCRIPTION_KEYS = ("format", "algorithm", "env", "versions")
_NAMES_OF_CODE = {"network": "network", "reward": "reward", "eval_env": "env", "wrappers": "wrapper"}
_LIBRARIES = ("torch", "tensordict", "numpy", "numba", "gymnasium")


@dataclass(frozen=True)
class RunConfig:
    algorithm: str
    env: str
    settings: Any
    # The fingerprints of an "env", a "network" or a "reward" that was a Python object, the env's "title",
    # and under "auto" why that chose this algorithm.
    objects: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)

    def changed(self, **changes: Any) -> "RunConfig":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def to_toml(self) -> str:
        values = {
            field.name: getattr(self.settings, field.name) for field in dataclasses.fields(self.settings)
        }
        versions = {"canter": __version__, "python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in _LIBRARIES}
        versions |= {"env_args_syntax": str(_ARGUMENTS_SYNTAX)}
        whole = {"format": FORMAT, "algorithm": self.algorithm, "env": self.env, **storable(values)}
        for name, value in whole.items():
            if re.search("[\ud800-\udfff]", str(value)):
                raise UsageError(f"{flag(name)} holds {value!a}, which is not Unicode text. Rename it.")
        objects = {"objects": self.objects} if self.objects else {}
        return tomli_w.dumps(whole | objects | {"versions": versions})

    @classmethod
    def from_file(cls, path: Path) -> "RunConfig":
        values = read_toml(path)
        if missing := [key for key in _DESCRIPTION_KEYS if key not in values]:  # `versions` comes last.
            raise UsageError(f"{path} is not the whole config of a run: it has no {missing[0]!r}.")
        for key, kind in {"algorithm": str, "env": str, "versions": dict, "objects": dict}.items():
            if not isinstance(values.get(key, kind()), kind):
                raise UsageError(f"In {path}: {key} must be {'text' if kind is str else 'a table'}.")
        algorithm, env = (Recorded.of(values[key], key, path) for key in ("algorithm", "env"))
        settings = algorithm_class(algorithm).Settings(**_settings_in(values, algorithm, path))
        return cls(
            algorithm, env, settings, {key: str(each) for key, each in values.get("objects", {}).items()}
        )


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As a config file spells them. TOML has no None."""
    pairs = {
        name: [spelled_argument(*pair) for pair in value.items()]
        for name, value in settings.items()
        if isinstance(value, dict)
    }
    return {name: "none" if value is None else pairs.get(name, value) for name, value in settings.items()}


def peek_at_config_file(path: Path) -> tuple[Any, dict[str, Any]]:
    """The algorithm that the file is for, if it says, and its settings as they are written."""
    values = read_toml(path)
    return values.get("algorithm") and Recorded.of(str(values["algorithm"]), "algorithm", path), _given(
        values
    )


def read_config_file(path: Path, algorithm: str, env: Any = None) -> dict[str, Any]:
    """The settings in a user's file, or in a run's `config.toml`."""
    values = read_toml(path)
    if not values:
        warnings.warn(f"{path} holds no settings.", stacklevel=2)
    if values.get("algorithm", algorithm) not in (algorithm, _AUTO):
        raise UsageError(
            f"{path} is for {values['algorithm']}, not for {algorithm}. Remove its `algorithm` to use it anyway."
        )
    if "versions" not in values and isinstance(env, str) and values.get("env", env) != env:
        warnings.warn(f"{path} names the env {values['env']}, but this run trains on {env}.", stacklevel=2)
    return _settings_in(values, algorithm, path)


def presets(algorithm: str) -> dict[str, dict[str, Any]]:
    """The algorithm's tuned settings, by env. A subclass of one of canter's has that one's."""
    kind = algorithm_class(algorithm)
    file = resources.files(__package__) / "presets" / f"{built_in_ancestor(kind)}.toml"
    tables = tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}
    return {env: read_options(kind.Settings, table, algorithm) for env, table in tables.items()}


def _settings_in(values: dict[str, Any], algorithm: str, path: Path) -> dict[str, Any]:
    if values.get("format", FORMAT) not in range(1, FORMAT + 1):
        raise UsageError(
            f"{path} has format {values['format']!r}, and this canter reads up to {FORMAT}. Upgrade canter."
        )
    given = _given(values)
    is_a_runs = isinstance(values.get("versions"), dict)
    if is_a_runs and "env_args_syntax" not in values["versions"] and isinstance(given.get("env_args"), list):
        given["env_args"] = [*map(respelled, given["env_args"])]
    try:
        settings = read_options(algorithm_class(algorithm).Settings, given, algorithm)
    except UsageError as error:
        raise UsageError(f"In {path}: {error}") from None
    for name, role in _NAMES_OF_CODE.items() if is_a_runs else ():
        if isinstance(value := settings.get(name), str):
            settings[name] = Recorded.of(value, role, path)
        elif isinstance(value, tuple):
            settings[name] = tuple(Recorded.of(each, role, path) for each in value)
    return settings


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in (*_DESCRIPTION_KEYS, "objects")}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"The config file {path} cannot be read: {error.strerror}.") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    try:
        return tomllib.loads(re.sub(r"\r+\n?", "\n", text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path} is not TOML: {error}. Write lines such as lr = 0.001 or backend = "torch".'
        ) from None
