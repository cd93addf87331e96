"""Puts the final returns of runs side by side."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.runs.reports.curves import middle_and_interval
from canter.runs.reports.groups import Runs, grouped, judged_in

_LAST_SHARE = 0.1


def compare(runs: Runs) -> list[dict[str, Any]]:
    """A dict for each set of runs that differ only in seed, with the best of each env first.

    Each has the `env` that it is judged in, a `label`, its `runs`, their mean `frames` and `seconds`, each one's
    return in `returns`, the interquartile mean `iqm` of those, and its 95% bootstrap interval from `low` to `high`.
    `measure` says what a return is: "final evaluation", or "last tenth of training" where some run has not ended.
    """
    groups, table = grouped(runs), []
    for env in dict.fromkeys(judged_in(group.config) for group in groups):
        alike = [group for group in groups if judged_in(group.config) == env]
        rows = {folder: folder.read_metrics() for group in alike for folder in group.folders}
        finals = {folder: _final(folder.read_summary(), own) for folder, own in rows.items()}
        measure = "final evaluation"
        if not all(finals.values()):
            measure, finals = "last tenth of training", {folder: _late(own) for folder, own in rows.items()}
        if any(
            "success_rate" in final for final in finals.values()
        ):  # Or else none of its episodes succeeded.
            finals = {folder: final and {"success_rate": 0.0} | final for folder, final in finals.items()}
        for folder in (folder for folder, final in finals.items() if not final):
            raise UsageError(
                f"{folder.path} has logged no return. Leave it out, or score it with `canter eval`."
            )
        lines: list[dict[str, Any]] = [
            {
                "env": env,
                "label": group.label,
                "measure": measure,
                "runs": [str(each.path) for each in group.folders],
            }
            | _summed_up([finals[folder] for folder in group.folders])
            for group in alike
        ]
        table += sorted(lines, key=lambda line: -line["iqm"])
    return table


def spread_of(returns: Sequence[float]) -> dict[str, Any]:
    """One return has no interval."""
    middle, low, high = middle_and_interval(np.array(returns, float)) if returns else [None] * 3
    return {"returns": list(returns), "iqm": middle} | dict(
        zip(("low", "high"), (low, high) if len(returns) > 1 else (None, None), strict=True)
    )


def _summed_up(finals: list[dict[str, Any]]) -> dict[str, Any]:
    names = [name for name in ("frames", "seconds", "success_rate") if all(name in final for final in finals)]
    means = {name: statistics.fmean(final[name] for final in finals) for name in names}
    return means | spread_of([final["return"] for final in finals])


def _final(summary: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    is_current = summary.get("return") is not None and (not rows or summary["frames"] >= rows[-1]["frames"])
    return summary | {"seconds": summary["train_seconds"]} if is_current else {}


def _late(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A run on a dataset has evaluations alone."""
    prefix = "" if any("return" in row for row in rows) else "eval_"
    if not (scored := [row for row in rows if f"{prefix}return" in row]):
        return {}
    late = [row for row in scored if row["frames"] >= (1 - _LAST_SHARE) * scored[-1]["frames"]]
    weights = [row.get("episodes", 1) for row in late]
    names = [name for name in ("return", "success_rate") if all(prefix + name in row for row in late)]
    means = {name: statistics.fmean([row[prefix + name] for row in late], weights) for name in names}
    return means | {name: rows[-1][name] for name in ("frames", "seconds")}
