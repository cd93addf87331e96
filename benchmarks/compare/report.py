"""A comparison as Markdown, for a pull request."""

import statistics
from dataclasses import dataclass

from benchmarks.compare.verdicts import RISK, THRESHOLD, Change
from benchmarks.markdown import duration, number, table


@dataclass(frozen=True)
class Comparison:
    base: str
    changes: dict[str, Change]
    seconds: dict[tuple[str, str], list[float]]  # Of each loop, by row and side.
    failures: dict[str, dict[str, str]]  # By row, the error of each side that failed.
    added: list[str]
    removed: list[str]

    def markdown(self) -> str:
        rows = {
            verdict: [row for row, change in self.changes.items() if change.verdict == verdict]
            for verdict in ("improved", "worsened", "undecided")
        }
        listed = {
            "added": [f"`{row}`" for row in self.added],
            "removed": [f"`{row}`" for row in self.removed],
            "failed": [
                f"`{row}`, " + "; ".join(f"on {side}: {_code(error)}" for side, error in errors.items())
                for row, errors in self.failures.items()
            ],
        }
        totals = ", ".join(f"{len(members)} {name}" for name, members in (rows | listed).items())
        lines = [f"## Benchmarks against {self.base}", "", f"**{len(self.changes)} compared: {totals}.**", ""]
        for verdict, members in rows.items():
            lines += [f"### {verdict.capitalize()}", "", *self._table(members), ""] if members else []
        for name, items in listed.items():
            lines += [f"### {name.capitalize()}", "", *(f"- {item}" for item in items), ""] if items else []
        lines += ["<details><summary>Every benchmark</summary>", "", *self._table(list(self.changes)), ""]
        note = (
            f"The change is in time, so less is better. A row is marked when its whole interval lies past "
            f"{THRESHOLD:.0%}; the marked rows' intervals hold together with {1 - RISK:.0%} confidence, and "
            "each other row's holds alone. An undecided row is past the threshold, but its interval is not. "
            "Max, mean and ops/s are of all loops, and the change is of each turn's best."
        )
        return "\n".join([*lines, "</details>", "", note, ""])

    def _table(self, rows: list[str]) -> list[str]:
        figures = [f"{figure}, {side}" for side in ("base", "head") for figure in ("max", "mean", "ops/s")]
        return table(["benchmark", *figures, "change", "interval", "pairs"], map(self._cells, rows))

    def _cells(self, row: str) -> list[str]:
        change, cells = self.changes[row], [f"`{row}`".replace("|", "\\|")]
        for side in ("base", "head"):
            mean = statistics.fmean(self.seconds[row, side])
            cells += [duration(max(self.seconds[row, side])), duration(mean), number(1 / mean)]
        percent, low, high = (f"{ratio - 1:+.1%}".replace("-", "−") for ratio in change[:3])
        if change.verdict in ("improved", "worsened"):
            percent = f"**{percent}, {change.verdict}**"
        return [*cells, percent, f"{low} to {high}", str(change.pairs)]


def _code(error: str) -> str:
    return "`" + " ".join(error.replace("`", "'").split())[:200] + "`"
