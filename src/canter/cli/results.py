"""The results of `eval`, `compare` and `tune` as lines for a person."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from canter.core.options import flag


def evaluation_lines(result: Mapping[str, Any]) -> Iterator[str]:
    for run in result.get("runs", ()):
        yield f"{run['run']}: {next(evaluation_lines(run))}"
    success = f" {result['success_rate']:.0%} succeeded." if "success_rate" in result else ""
    yield f"Return {result['return']:,.2f} ± {result['std']:,.2f} over {result['episodes']} episodes.{success}"
    yield from (f"  {name} {value:,.4g}" for name, value in result.items() if name.startswith("info/"))


def comparison_lines(groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for env in dict.fromkeys(group["env"] for group in groups):
        alike = [group for group in groups if group["env"] == env]
        has_success = all("success_rate" in group for group in alike)
        rows = [["seeds", "frames", "seconds", "IQM return", "95% interval", *["success"] * has_success, ""]]
        for group in alike:
            cells = [
                str(len(group["runs"])),
                f"{group['frames']:,.0f}",
                f"{group['seconds']:,.1f}",
                *_spread(group),
            ]
            rows.append(
                [*cells, *[f"{group['success_rate']:.0%}" for _ in range(has_success)], group["label"]]
            )
        yield f"{env}, by the {alike[0]['measure']}"
        yield from _aligned(rows)


def tuning_lines(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"Trials: {', '.join(f'{count} {state}' for state, count in result['trials'].items())}."
    words = (
        f"{flag(name)} {' '.join(map(str, v)) if isinstance(v, tuple) else v}"
        for name, v in result["settings"].items()
    )
    yield f"The best has {' '.join(words)}. On fresh seeds:"
    sides = {name: result[name] for name in ("tuned", "defaults")}
    labels = {
        name: name + f" ({side['failed']} failed)" * bool(side["failed"]) for name, side in sides.items()
    }
    yield from _aligned(
        [["IQM return", "95% interval", ""], *([*_spread(sides[name]), labels[name]] for name in sides)]
    )
    lower, upper = result["tuned"]["low"], result["defaults"]["high"]
    if upper is not None and (lower is None or lower <= upper):
        yield "These seeds do not show that the tuned settings are better than the defaults."


def _spread(side: Mapping[str, Any]) -> list[str]:
    middle = "-" if side["iqm"] is None else f"{side['iqm']:,.2f}"
    return [middle, "-" if side["low"] is None else f"{side['low']:,.2f} to {side['high']:,.2f}"]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """The last cell is a label, which may be long."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, label in rows:
        yield "  ".join(["", *map(str.rjust, cells, widths), label]).rstrip()
