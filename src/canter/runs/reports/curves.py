"""Groups runs by their settings, and sums up each group's metrics."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.core.errors import UsageError, suggest
from canter.runs.config import RunConfig
from canter.runs.folder import RunFolder
from canter.runs.objects import fingerprint
from canter.sources.base import PYTHON_CALLABLE

_POINTS = 200
_RESAMPLES = 2000
# These leave the learning as it is.
_IGNORED = ("seed", "threads", "log_every", "checkpoint_every", "eval_every", "tensorboard", "preset")
_MOST_SETTINGS_IN_LABEL = 4


class Curve(NamedTuple):
    """At each `x`, the interquartile mean of the `runs` that reached it, and its 95% bootstrap interval."""

    config: RunConfig
    metric: str
    label: str
    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: np.ndarray


def learning_curves(paths: Sequence[str | os.PathLike[str]], x: str, metric: str | None) -> list[Curve]:
    """One curve for each set of runs that differ only in seed. By default of `return`, else `eval_return`."""
    runs = [(folder, _told_apart(folder), folder.read_metrics()) for folder in _folders(paths)]
    groups: dict[tuple[str, str], tuple[RunConfig, list[np.ndarray]]] = {}
    empty = []
    for folder, config, rows in runs:
        name = metric or ("return" if any("return" in row for row in rows) else "eval_return")
        points = np.array([(row[x], row[name]) for row in rows if row.get(name) is not None], float)
        if len(points):
            if rows[-1][x] > points[-1, 0]:  # The figure stands until the run logs it anew.
                points = np.vstack([points, (rows[-1][x], points[-1, 1])])
            identity = repr((config.algorithm, config.env, _settings(config)))
            groups.setdefault((identity, name), (config, []))[1].append(points)
        else:
            empty.append(str(folder.path))
    if not groups:
        raise UsageError(
            _nothing_to_plot(metric, {name for *_, rows in runs for row in rows for name in row})
        )
    if empty:
        warnings.warn(f"Left out, with no {metric or 'return'} logged: {', '.join(empty)}.", stacklevel=2)
    configs = [config for config, _ in groups.values()]
    return [
        Curve(config, name, _label(config, configs), *summary(series))
        for (_, name), (config, series) in groups.items()
    ]


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean along the last axis without its lowest and highest quarter (Agarwal et al., 2021)."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def summary(series: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The last five fields of a `Curve`, for each run's `[rows, 2]` of x and value. No run is extended."""
    spans = np.array([points[[0, -1], 0] for points in series])
    start = spans[:, 0].max()
    if start > spans[:, 1].min():  # One run ended before another's first row.
        start = spans[:, 0].min()
    grid = np.unique(np.concatenate([points[:, 0] for points in series]))
    grid = grid[grid >= start]
    if len(grid) > _POINTS:
        grid = np.union1d(np.linspace(start, grid[-1], _POINTS), spans[spans >= start])
    table = np.stack([np.interp(grid, x, y, np.nan, np.nan) for x, y in map(_thinned, series)], 1)
    reached = ~np.isnan(table)
    grid, table, reached = (array[reached.any(1)] for array in (grid, table, reached))
    lines = np.empty((3, len(grid)))
    for index, (values, present) in enumerate(zip(table, reached, strict=True)):
        values = values[present]
        # The same draws at each x, so that the band is as smooth as the runs are.
        draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
        lines[0, index] = interquartile_mean(values)
        lines[1:, index] = np.quantile(interquartile_mean(values[draws]), [0.025, 0.975])
    return grid, *lines, reached.sum(1)


def _thinned(points: np.ndarray) -> np.ndarray:
    """`[2, rows]`. Where there are far more rows than can be drawn, neighbours are averaged, not dropped."""
    if len(points) <= 2 * _POINTS:
        return points.T
    means = [part.mean(0) for part in np.array_split(points, _POINTS)]
    return np.array([(points[0, 0], means[0][1]), *means, (points[-1, 0], means[-1][1])]).T


def _folders(paths: Sequence[str | os.PathLike[str]]) -> list[RunFolder]:
    """Each path is a run, a folder of seeds, or a folder of either."""
    found: dict[Path, RunFolder] = {}
    for top in map(RunFolder, paths):
        inside = sorted(top.path.iterdir()) if top.path.is_dir() else []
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
    return ", ".join([config.algorithm, *shown])


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return "×".join(map(str, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _nothing_to_plot(metric: str | None, logged: set[str]) -> str:
    if not logged:
        return "No run has logged a row yet. Wait for one, or go on with `canter resume`."
    known = ", ".join(sorted(logged))
    if metric is None:
        return f"No run has logged a return. Train with --eval-every, or choose a --metric: {known}."
    return f"No run has logged {metric!r}.{suggest(metric, logged)} The metrics are {known}."
