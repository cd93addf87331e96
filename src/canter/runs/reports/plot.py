"""Draws learning curves."""

import os
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.atomic import atomic_write
from canter.core.errors import UsageError, import_extra
from canter.core.outputs import checked_output
from canter.runs.catalogue import algorithm_class
from canter.runs.reports.curves import Curve, learning_curves
from canter.runs.reports.groups import Runs

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.")
_STYLE = {"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "canter", "text.parse_math": False}
_PANEL_INCHES = (6.4, 4.0)
_LEGEND_INCHES = 3.4
_MOST_POINTS_MARKED = 12
_MOST_NAMED = 2 * len(_COLOURS)  # Of more curves in a panel, the others are grey.


def plot(
    runs: Runs,
    out: str | os.PathLike[str] = "curves.png",
    *,
    x: str = "frames",
    metric: str | None = None,
) -> Path:
    """Write a PNG or SVG with a panel for each env, and a curve for runs that differ only in seed.

    Args:
        x: "frames" or "seconds".
        metric: a figure of `metrics.jsonl`; by default the return.
    """
    if x not in ("frames", "seconds"):
        raise UsageError(f"--x must be frames or seconds: got {x}.")
    matplotlib = import_extra("matplotlib", "plot")
    from matplotlib.figure import Figure

    path = checked_output(out, (".png", ".svg"))
    curves = learning_curves(runs, x, metric)
    envs = list(dict.fromkeys(curve.config.env for curve in curves))
    labels = list(dict.fromkeys(curve.label for curve in curves))
    columns = min(len(envs), 2 if len(envs) <= 4 else 3)
    rows = -(-len(envs) // columns)
    with matplotlib.rc_context(_STYLE):
        is_crowded = any(_is_crowded([curve for curve in curves if curve.config.env == env]) for env in envs)
        figure = Figure(
            ((_PANEL_INCHES[0] + _LEGEND_INCHES * is_crowded) * columns, _PANEL_INCHES[1] * rows),
            150,
            layout="constrained",
        )
        for index, env in enumerate(envs):
            axes = figure.add_subplot(rows, columns, index + 1)
            _draw_panel(axes, [curve for curve in curves if curve.config.env == env], labels, x)
        if notes := _notes(curves):
            figure.supxlabel(notes, fontsize=8, color="0.4")
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower())
    return path


def _draw_panel(axes: Any, curves: list[Curve], labels: list[str], x: str) -> None:
    from matplotlib.ticker import EngFormatter

    is_crowded, others = _is_crowded(curves), []
    if is_crowded:  # The legend then reads from the highest end down.
        curves = sorted(curves, key=lambda curve: -curve.middle[-max(len(curve.x) // 10, 1) :].mean())
        curves, others = curves[:_MOST_NAMED], curves[_MOST_NAMED:]
    if is_crowded or len(labels) > len(_COLOURS):  # Too many for each to keep its colour across the panels.
        labels = [curve.label for curve in curves]
    for curve in curves:
        index, seeds = labels.index(curve.label), curve.runs.max()
        style = {"color": _COLOURS[index % len(_COLOURS)], "markersize": 4}
        style["marker"] = "o" if len(curve.x) <= _MOST_POINTS_MARKED else ""
        label = textwrap.fill(
            curve.label, 50, max_lines=2 if is_crowded else None
        ) + f" ({seeds} seeds)" * int(seeds > 1)
        whole = curve.runs == seeds
        dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)]
        axes.plot(curve.x, np.where(whole, curve.middle, np.nan), ls=dashes, lw=1.8, label=label, **style)
        if not whole.all():
            axes.plot(curve.x, curve.middle, ls=":", lw=1.2, **style)
        if not is_crowded:
            axes.fill_between(curve.x, curve.low, curve.high, color=style["color"], alpha=0.18, lw=0)
    for index, curve in enumerate(others):
        label = "" if index else f"{len(others)} more, which end lower"
        axes.plot(curve.x, curve.middle, color="0.8", lw=0.8, zorder=1, label=label)
    unit = algorithm_class(curves[0].config.algorithm).Experience._unit
    axes.set_xlabel("seconds of training" if x == "seconds" else f"{unit}s")
    axes.set_ylabel(" or ".join(dict.fromkeys(curve.metric for curve in curves)))
    axes.set_title(curves[0].config.env, loc="left", fontweight="bold")
    if x == "frames":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    axes.grid(color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": 7, "labelspacing": 0.3}
    axes.legend(edgecolor="none", **beside if is_crowded else {"loc": "best", "fontsize": 9})


def _is_crowded(curves: list[Curve]) -> bool:
    return len(curves) > len(_COLOURS)


def _notes(curves: list[Curve]) -> str:
    notes = []
    if any(curve.runs.max() > 1 for curve in curves):
        notes.append("Interquartile mean over seeds. A band is its 95% bootstrap interval.")
    if any(curve.runs.min() < curve.runs.max() for curve in curves):
        notes.append("Dotted where some seeds have no data.")
    return " ".join(notes)
