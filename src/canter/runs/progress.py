"""Tells a person how a run is going, on standard error."""

import datetime
import sys
import time
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from canter.core.terminal import ForgivingStream

_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_LINES = 10.0  # Where standard error is no terminal.


class Reporter:
    """A live bar in a terminal, and now and then a line elsewhere. When not `shown`, nothing."""

    def __init__(self, shown: bool, unit: str = "frame") -> None:
        self.unit = unit
        stream: Any = ForgivingStream(sys.stderr)
        self._console = Console(file=stream, quiet=not shown, highlight=False, markup=False, emoji=False)
        self._live = self._console.is_terminal or self._console.is_jupyter
        self._bar = Progress(
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            auto_refresh=False,
            redirect_stdout=False,
            disable=not (shown and self._live),
        )
        self._task = self._bar.add_task("", total=1.0)
        self._interval = _SECONDS_BETWEEN_DRAWS if self._live else _SECONDS_BETWEEN_LINES
        self.next_draw = time.perf_counter() + self._interval

    def note(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def draw(
        self, frames: int, total: int, seconds: float, score: float | None, time_left: float | None = None
    ) -> None:
        """With a `time_left`, the run goes by the clock, and its `total` is a guess."""
        self.next_draw = time.perf_counter() + self._interval
        rate = frames / seconds if seconds else 0.0
        counted = f"{frames:,} of {total:,}" if time_left is None else f"{frames:,}"
        if time_left is None and rate:
            time_left = max(total - frames, 0) / rate
        left = "?" if time_left is None else datetime.timedelta(seconds=round(time_left))
        shown_score = "-" if score is None else f"{score:,.1f}"
        text = f"return {shown_score}  {rate:,.0f} {self.unit}s/s  {left} left"
        if self._live:
            self._bar.update(self._task, completed=min(frames / total, 1.0), description=text, refresh=True)
        else:
            self.note(f"{counted} {self.unit}s  {text}")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()
