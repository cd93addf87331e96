"""Tells a person how a run is going: on standard error, or in a notebook's cell."""

import datetime
import html
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from canter.core.terminal import ForgivingStream

_SECONDS_BETWEEN_DRAWS = 0.2
_SECONDS_BETWEEN_LINES = 10.0  # Where standard error is no terminal.


class Reporter:
    """A live bar in a terminal or a notebook, and now and then a line elsewhere. When not `shown`, nothing."""

    def __init__(self, shown: bool, unit: str = "frame") -> None:
        self.unit = unit
        stream: Any = ForgivingStream(sys.stderr)
        self._console = Console(file=stream, quiet=not shown, highlight=False, markup=False, emoji=False)
        kind = _CellBar if self._console.is_jupyter else _TerminalBar if self._console.is_terminal else None
        self._bar = kind(self._console) if kind and shown else None
        self._interval = _SECONDS_BETWEEN_DRAWS if self._bar else _SECONDS_BETWEEN_LINES
        self.next_draw = time.perf_counter() + self._interval

    def note(self, message: str) -> None:
        if self._console.quiet:
            return
        if (
            self._console.is_jupyter
        ):  # rich would make a block of HTML of each, and standard error is red there.
            print(message)
        else:
            self._console.print(message, soft_wrap=True)

    def draw(
        self,
        frames: int,
        total: int,
        seconds: float,
        scores: Mapping[str, float],
        time_left: float | None = None,
    ) -> None:
        """`scores` are the latest of some figures. With a `time_left`, the run goes by the clock."""
        self.next_draw = time.perf_counter() + self._interval
        rate = frames / seconds if seconds else 0.0
        counted = f"{frames:,} of {total:,}" if time_left is None else f"{frames:,}"
        if time_left is None and rate:
            time_left = max(total - frames, 0) / rate
        left = "?" if time_left is None else datetime.timedelta(seconds=round(time_left))
        text = f"{_scored(scores)}  {rate:,.0f} {self.unit}s/s  {left} left"
        if self._bar:
            self._bar.draw(min(frames / total, 1.0), text)
        else:
            self.note(f"{counted} {self.unit}s  {text}")

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()


class _TerminalBar:
    def __init__(self, console: Console) -> None:
        columns = BarColumn(bar_width=20), TaskProgressColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False)
        self._task, self.start, self.stop = self._bar.add_task("", total=1.0), self._bar.start, self._bar.stop

    def draw(self, share: float, text: str) -> None:
        self._bar.update(self._task, completed=share, description=text, refresh=True)


class _CellBar:
    """One output that is replaced each time. It needs no widgets, so a saved notebook shows it too."""

    def __init__(self, console: Console) -> None:
        self._display = sys.modules["IPython.display"].DisplayHandle()

    def start(self) -> None:
        self._display.display(self._drawn(0.0, ""), raw=True)

    def draw(self, share: float, text: str) -> None:
        self._display.update(self._drawn(share, text), raw=True)

    def stop(self) -> None:
        pass

    @staticmethod
    def _drawn(share: float, text: str) -> dict[str, str]:
        line = f"{share:.0%}  {text}"
        bar = f'<progress value="{share:.3f}"></progress> <span style="white-space: pre">{html.escape(line)}</span>'
        return {"text/plain": line, "text/html": bar}


def _scored(scores: Mapping[str, float]) -> str:
    parts = [
        f"{label} {scores[f'{prefix}return']:,.1f}"
        + (f" ({scores[f'{prefix}success_rate']:.0%} success)" if f"{prefix}success_rate" in scores else "")
        for label, prefix in (("return", ""), ("eval", "eval_"))
        if f"{prefix}return" in scores
    ]
    return "  ".join(parts) or "return -"
