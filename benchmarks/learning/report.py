"""Keeps the summary of results, and writes its tables and curves into docs/."""

import json
import re
import statistics
from pathlib import Path

from benchmarks.learning.jobs import row_folder
from benchmarks.learning.rows import ROWS, Row

SUMMARY = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[2] / "docs"


def record(row: Row, results: list[dict]) -> None:
    """Take in the results of all of a row's seeds."""
    summary = json.loads(SUMMARY.read_text()) if SUMMARY.exists() else {}
    summary[row.name] = results
    lines = [
        f"{json.dumps(each.name)}: {json.dumps(summary[each.name])}" for each in ROWS if each.name in summary
    ]
    SUMMARY.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if row.table == "presets":
        from canter.runs.reports.plot import plot

        plot([row_folder(row)], DOCS / "images" / _image_name(row))
    write_tables(summary)


def write_tables(summary: dict[str, list[dict]]) -> None:
    done = [row for row in ROWS if row.name in summary]
    _fill(DOCS / "learning.md", _defaults_table([row for row in done if row.table == "defaults"], summary))
    _fill(DOCS / "auto.md", _auto_table([row for row in done if row.table == "auto"], summary))
    for algorithm in {row.algorithm for row in done if row.table == "presets"}:
        rows = [row for row in done if (row.table, row.algorithm) == ("presets", algorithm)]
        _fill(DOCS / "algorithms" / f"{algorithm}.md", _presets_table(rows, summary))


def _presets_table(rows: list[Row], summary: dict[str, list[dict]]) -> list[str]:
    offline = any(row.frames is None for row in rows)
    lines = [
        f"| env | median return | lowest to highest | target | {'updates' if offline else 'frames'} | seconds "
        f"| {'behaviour cloning' if offline else 'Zoo'} |",
        "| --- | ---: | ---: | --- | ---: | ---: | ---: |",
    ]
    for row in rows:
        results = summary[row.name]
        returns, work = (
            [result["return"] for result in results],
            _median(results, "updates" if offline else "frames"),
        )
        score, other = statistics.median(returns), _median(results, "baseline") if offline else row.published
        met = score >= row.at_least and (score > other if offline else work <= row.frames)
        spread = f"{_number(min(returns))} to {_number(max(returns))} ({len(returns)} seeds)"
        target = f"{_number(row.at_least)}, {'met' if met else '**missed**'}"
        cells = [
            row.env,
            _number(score),
            spread,
            target,
            f"{work:,.0f}",
            f"{_median(results, 'seconds'):.0f}",
            _number(other),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    images = [
        f'<img src="../images/{_image_name(row)}" alt="{row.algorithm} on {row.env}" width="32%">'
        for row in rows
    ]
    return [*lines, "", *images]


def _defaults_table(rows: list[Row], summary: dict[str, list[dict]]) -> list[str]:
    lines = [
        "| algorithm | env | return | random | bar | reached | frames | seconds |",
        "| --- | --- | ---: | ---: | ---: | --- | ---: | ---: |",
    ]
    for row in rows:
        score, random, frames, seconds = (
            _median(summary[row.name], name) for name in ("return", "baseline", "frames", "seconds")
        )
        verdict = "yes" if score >= row.at_least else "**no**"
        cells = [
            row.algorithm,
            row.env,
            *map(_number, (score, random, row.at_least)),
            verdict,
            f"{frames:,.0f}",
            f"{seconds:.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _auto_table(rows: list[Row], summary: dict[str, list[dict]]) -> list[str]:
    lines = [
        "| env | frames | median return | each seed | target | seconds |",
        "| --- | ---: | ---: | ---: | --- | ---: |",
    ]
    for row in rows:
        results = summary[row.name]
        score = _median(results, "return")
        cells = [
            "MiniGrid-DoorKey-5x5-v0" if row.env.endswith("door_key") else row.env,
            f"{row.frames:,}",
            _number(score),
            "; ".join(_number(result["return"]) for result in results),
            f"{_number(row.at_least)}, {'met' if score >= row.at_least else '**missed**'}",
            f"{_median(results, 'seconds'):.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _fill(page: Path, lines: list[str]) -> None:
    block = "\n".join(["<!-- results: written by make learning -->", *lines, "<!-- end of results -->"])
    text = re.sub(
        r"<!-- results.*?end of results -->", lambda _: block, page.read_text("utf-8"), flags=re.DOTALL
    )
    page.write_text(text, "utf-8")


def _image_name(row: Row) -> str:
    return re.sub(r"\W+", "-", f"{row.algorithm} {row.env}").lower() + ".png"


def _median(results: list[dict], name: str) -> float:
    return statistics.median(result[name] for result in results)


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return (f"{value:,.0f}" if abs(value) >= 20 else f"{round(value, 2):g}").replace("-", "−")
