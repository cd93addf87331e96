"""Tables, figures and marked regions of Markdown pages."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> list[str]:
    """The first `left` columns hold text, and the others numbers."""
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    return [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    return f"{number(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{number(seconds * 1e6)} µs"


def fill(page: Path, region: str, lines: list[str]) -> None:
    """Replace what stands between `<!-- REGION: … -->` and `<!-- end of REGION -->`."""
    pattern = rf"(<!-- {region}:.*?-->).*?(<!-- end of {region} -->)"
    text, found = re.subn(
        pattern,
        lambda marks: "\n\n".join([marks[1], "\n".join(lines), marks[2]]),
        page.read_text("utf-8"),
        flags=re.S,
    )
    if not found:
        raise SystemExit(
            f"{page} lacks the marks <!-- {region}: … --> and <!-- end of {region} -->; put them back."
        )
    page.write_text(text, "utf-8")
