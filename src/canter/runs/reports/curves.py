"""Sums up the metrics of each group of runs."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from canter.core.errors import UsageError, suggest
from canter.runs.config import RunConfig
from canter.runs.reports.groups import Runs, grouped

_POINTS = 200
_RESAMPLES = 2000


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


def learning_curves(paths: Runs, x: str, metric: str | None) -> list[Curve]:
    """One curve for each set of runs that differ only in seed. A run that lacks the `metric` may have it as eval_."""
    curves, empty, logged, plain = [], [], set[str](), metric or "return"
    for group in grouped(paths):
        series: dict[str, list[np.ndarray]] = {}
        for folder in group.folders:
            rows = folder.read_metrics()
            logged |= (names := {name for row in rows for name in row})
            name = plain if plain in names else f"eval_{plain}"
            points = np.array([(row[x], row[name]) for row in rows if row.get(name) is not None], float)
            if not len(points):
                empty.append(str(folder.path))
                continue
            if rows[-1][x] > points[-1, 0]:  # The figure stands until the run logs it anew.
                points = np.vstack([points, (rows[-1][x], points[-1, 1])])
            series.setdefault(name, []).append(points)
        curves += [Curve(group.config, name, group.label, *summary(own)) for name, own in series.items()]
    if not curves:
        raise UsageError(_nothing_to_plot(metric, logged))
    if empty:
        warnings.warn(f"Left out, with no {plain} logged: {', '.join(empty)}.", stacklevel=2)
    return curves


def middle_and_interval(values: np.ndarray) -> list[float]:
    """The interquartile mean, and its 95% bootstrap interval."""
    # Always the same draws, so that a band is as smooth as its runs are.
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    return [
        float(interquartile_mean(values)),
        *np.quantile(interquartile_mean(values[draws]), [0.025, 0.975]).tolist(),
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
    lines = np.transpose(
        [middle_and_interval(values[has]) for values, has in zip(table, reached, strict=True)]
    )
    return grid, *lines, reached.sum(1)


def _thinned(points: np.ndarray) -> np.ndarray:
    """`[2, rows]`. Where there are far more rows than can be drawn, neighbours are averaged, not dropped."""
    if len(points) <= 2 * _POINTS:
        return points.T
    means = [part.mean(0) for part in np.array_split(points, _POINTS)]
    return np.array([(points[0, 0], means[0][1]), *means, (points[-1, 0], means[-1][1])]).T


def _nothing_to_plot(metric: str | None, logged: set[str]) -> str:
    if not logged:
        return "No run has logged a row yet. Wait for one, or go on with `canter resume`."
    known = ", ".join(sorted(logged))
    if metric is None:
        return f"No run has logged a return. Train with --eval-every, or choose a --metric: {known}."
    return f"No run has logged {metric!r}.{suggest(metric, logged)} The metrics are {known}."
