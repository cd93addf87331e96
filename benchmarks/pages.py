"""Keeps the results of `make bench`, and writes their tables and chart into docs/.

`python -m benchmarks.pages` writes them again from the stored results.
"""

import json
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import duration, fill, number, table

FORMAT = 1
RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[1] / "docs"
_NAMES = {"torchrl": "TorchRL", "stable_baselines3": "Stable-Baselines3", "sbx": "SBX", "rejax": "Rejax"}
_NAMES |= {"canter:gym": "canter, on Gymnasium's env", "canter": "canter, on the compiled env"}
_NAMES["canter:torch"] = "canter, on the compiled env with `--backend torch`"
_TRAINING_PEERS = "stable_baselines3", "rejax"


class Score(NamedTuple):
    name: str
    peer: str
    ratio: float
    target: float | None
    lowest: float | None = None

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio < self.target

    def cells(self) -> list[str]:
        ratio = f"{number(self.ratio)}×"
        if self.target is None:
            return [ratio, ""]
        return [f"**{ratio}, missed**" if self.missed else f"**{ratio}**", f"{number(self.target)}×"]


def load() -> dict[str, dict]:
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"format": FORMAT, "modules": {}}
    if stored.get("format") != FORMAT:
        raise SystemExit(f"{RESULTS} is not of format {FORMAT}. Delete it, and run every group again.")
    return stored["modules"]


def publish(results: dict[str, dict]) -> None:
    RESULTS.write_text(json.dumps({"format": FORMAT, "modules": results}, indent=1) + "\n")
    tables = [each for result in results.values() for each in result["tables"]]
    races, parts = ([each for each in tables if each["kind"] == kind] for kind in ("training", "parts"))
    fill(DOCS / "measurements.md", "rows", details(parts))
    page = DOCS / "performance.md"
    fill(page, "machine", _machines(results))
    if races:
        fill(page, "training", _training(races))
    if scores := [score for each in parts for score in _scores(each)]:
        rows = [[s.name, s.peer, *s.cells(), f"{number(s.lowest)}×" if s.lowest else ""] for s in scores]
        fill(page, "parts", table(["work", "against", "ratio", "target", "lowest row"], rows, left=2))
    scores[:0] = [s for race in races for row in race["rows"] for s in _trainer_scores(race, row).values()]
    _chart([score for score in scores if score.target], DOCS / "images" / "performance.svg")


def details(tables: list[dict]) -> list[str]:
    """Every row, under a heading for each table."""
    lines = []
    for each in tables:
        if each["kind"] == "training":
            lines += [*_training([each]), ""]
            continue
        rows = [
            [row["name"], duration(row["ours"]), duration(row["theirs"]), *_row_score(each, row).cells()]
            for row in each["rows"]
        ]
        mean = number(_mean_score(each).ratio)
        lines += [f"## {_title(each)}, against {_peer(each)}", ""]
        lines += [
            f"Geometric mean {mean}×. Medians of {each['turns']} turns, on {each['threads']} torch thread(s).",
            "",
        ]
        lines += [*table(["row", "canter", _peer(each), "ratio", "target"], rows), ""]
    return lines


def _title(group: dict) -> str:
    return group["name"] if group["device"] == "cpu" else f"{group['name']}, on {group['device'].upper()}"


def _peer(group: dict) -> str:
    return _NAMES.get(group["peer"], group["peer"])


def _row_score(group: dict, row: dict) -> Score:
    return Score(f"{_title(group)}: {row['name']}", _peer(group), row["theirs"] / row["ours"], row["target"])


def _mean_score(group: dict) -> Score:
    ratios = [_row_score(group, row).ratio for row in group["rows"]]
    return Score(_title(group), _peer(group), statistics.geometric_mean(ratios), group["target"], min(ratios))


def _scores(group: dict) -> list[Score]:
    """The rows that have targets of their own, and the group's mean unless they take its place."""
    own = [_row_score(group, row) for row in group["rows"] if row["target"]]
    return own if own and group["target"] is None else [_mean_score(group), *own]


def _trainer_scores(race: dict, row: dict) -> dict[str, Score]:
    """By peer."""
    name = race["name"] + _NAMES[row["name"]].removeprefix("canter").replace("`", "")
    return {
        peer["name"]: Score(
            name, _NAMES[peer["name"]], row["rate"] / peer["rate"], row["targets"].get(peer["name"])
        )
        for peer in race["rows"]
        if peer["name"] in _TRAINING_PEERS and peer is not row
    }


def _training(races: list[dict]) -> list[str]:
    rows = []
    for race in races:
        for row in race["rows"]:
            work = f"{race['name']}, {race['frames']:,} frames" * (row is race["rows"][0])
            trainer = _NAMES[row["name"]] + (f", {row['threads']} thread(s)" if row["threads"] else "")
            scores = {peer: score.cells() for peer, score in _trainer_scores(race, row).items()}
            cells = [scores.get(peer, ["", ""]) for peer in _TRAINING_PEERS]
            ratios = [f"{ratio} (target {target})" if target else ratio for ratio, target in cells]
            returns = ", ".join(f"{each:.0f}" for each in row["returns"]).replace("-", "−")
            rows.append([work, trainer, number(row["rate"]), *ratios, returns, f"{row['process']:.1f} s"])
    peers = [f"over {_NAMES[peer]}" for peer in _TRAINING_PEERS]
    return table(["work", "trainer", "frames/s", *peers, "returns", "whole process"], rows, left=2)


def _machines(results: dict[str, dict]) -> list[str]:
    runs: dict[tuple[str, str, str], list[str]] = {}
    for name, result in results.items():
        versions = ", ".join(f"{library} {version}" for library, version in result["versions"].items())
        runs.setdefault((result["date"], result["hardware"], versions), []).append(name)
    rows = [[", ".join(names), *facts] for facts, names in runs.items()]
    return table(["groups", "measured on", "hardware", "versions"], rows, left=4)


def _chart(scores: list[Score], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.28 * len(scores)), layout="constrained")
    axes, places = figure.subplots(), range(len(scores))
    for label, colour, missed in (("target met", "#3b7dbf", False), ("target missed", "#e08a2e", True)):
        if chosen := [place for place in places if scores[place].missed == missed]:
            axes.barh(
                chosen, [scores[place].ratio - 1 for place in chosen], left=1, color=colour, label=label
            )
    axes.plot([score.target for score in scores], places, "k|", markersize=13, label="target")
    for place, score in enumerate(scores):
        axes.text(max(score.ratio, score.target, 1) * 1.07, place, f"{number(score.ratio)}×", va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(
        xscale="log", xlabel="canter's speed over the peer's", xmargin=0.17, ylim=(len(scores) + 0.1, -1)
    )
    axes.use_sticky_edges = False
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.set_yticks(places, [f"{score.name} / {score.peer}" for score in scores])
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    with matplotlib.rc_context(
        {"svg.hashsalt": "canter", "svg.fonttype": "none"}
    ):  # The same bytes each time.
        figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    publish(load())
