"""Finds runs, groups those that differ only in seed, and labels each group by what sets it apart."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from canter.core.errors import UsageError
from canter.runs.agents.base import Agent
from canter.runs.config import RunConfig
from canter.runs.folder import STUDY, RunFolder
from canter.runs.objects import fingerprint
from canter.sources.base import PYTHON_CALLABLE

_Run = Agent | str | os.PathLike[str]
Runs = _Run | Sequence[_Run]

# These leave the learning as it is.
_IGNORED = (
    "seed",
    "threads",
    "log_every",
    "checkpoint_every",
    "eval_every",
    "tensorboard",
    "track",
    "preset",
)
_OF_THE_TASK = "wrappers", "eval_env_args"
_MOST_SETTINGS_IN_LABEL = 4


class Group(NamedTuple):
    config: RunConfig
    label: str
    folders: list[RunFolder]


def grouped(runs: Runs) -> list[Group]:
    listed = [runs] if isinstance(runs, Agent | str | os.PathLike) else list(runs)
    if not listed:
        raise UsageError("Name at least one run.")
    groups: dict[str, tuple[RunConfig, list[RunFolder]]] = {}
    for folder in _folders([each._folder.path if isinstance(each, Agent) else each for each in listed]):
        config = _told_apart(folder)
        groups.setdefault(repr((config.algorithm, config.env, _settings(config))), (config, []))[1].append(
            folder
        )
    configs = [config for config, _ in groups.values()]
    return [Group(config, _label(config, configs), folders) for config, folders in groups.values()]


def judged_in(config: RunConfig) -> str:
    named = getattr(config.settings, "eval_env", None)
    return config.env if named in (None, PYTHON_CALLABLE) else str(named)


def _folders(paths: Sequence[str | os.PathLike[str]]) -> list[RunFolder]:
    """Each path is a run, a folder of seeds, or a folder of either. A study stands for the check of its winner."""
    found: dict[Path, RunFolder] = {}
    for top in map(RunFolder, paths):
        above = top.path / "check" if (top.path / STUDY).exists() else top.path
        inside = sorted(above.iterdir()) if above.is_dir() else []
        runs = top.runs() or [run for path in inside for run in RunFolder(path).runs()]
        if not runs and len(paths) > 1 and top.path.suffix in (".png", ".svg") and top.path.is_file():
            continue  # An earlier plot, which `runs/*` matches too.
        found |= {run.path.resolve(): run for run in runs or [top]}
    return list(found.values())


def _told_apart(folder: RunFolder) -> RunConfig:
    """Its config, with the env's own name for one that was a callable. Early runs know only that one's spaces."""
    config = folder.read_config()
    if config.env != PYTHON_CALLABLE:
        return config
    objects = dict(config.objects)
    with contextlib.suppress(UsageError):
        objects["spaces"] = fingerprint(json.dumps(folder.read_policy(best=False)[0])).split()[1]
    return dataclasses.replace(config, env=objects.pop("title", config.env), objects=objects)


def _settings(config: RunConfig) -> dict[str, Any]:
    values: dict[str, Any] = dataclasses.asdict(config.settings) | config.objects
    values |= dict(sorted((f"env {key}", value) for key, value in values.pop("env_args").items()))
    return {name: value for name, value in values.items() if name not in _IGNORED}


def _label(config: RunConfig, configs: list[RunConfig]) -> str:
    """The algorithm, and the settings that differ from those of its other runs in this env."""
    own = _settings(config)
    peers = [
        _settings(each) for each in configs if (each.algorithm, each.env) == (config.algorithm, config.env)
    ]
    names = [name for name in own if any(peer.get(name) != own[name] for peer in peers)]
    shown: list[str] = []
    for name in names:  # Where there are too many, only those that tell this curve from another.
        if len(names) <= _MOST_SETTINGS_IN_LABEL or any(peer.get(name) != own[name] for peer in peers):
            shown.append(f"{name.removeprefix('env ')}={_brief(own[name])}")
            peers = [peer for peer in peers if peer.get(name) == own[name]]
    # Whatever their algorithms, runs on other tasks must not look alike.
    rivals = [_settings(each) for each in configs if judged_in(each) == judged_in(config)]
    for name in (name for name in own if name.startswith("env ") or name in _OF_THE_TASK):
        label = f"{name.removeprefix('env ')}={_brief(own[name])}"
        if (
            own[name] not in ((), {})
            and label not in shown
            and any(each.get(name) != own[name] for each in rivals)
        ):
            shown.append(label)
    is_mixed = len({each.env for each in configs if judged_in(each) == judged_in(config)}) > 1
    return ", ".join([config.algorithm + f" on {config.env}" * is_mixed, *shown])


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return ("×" if all(isinstance(each, int) for each in value) else " ").join(map(str, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value)
