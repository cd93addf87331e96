"""When a run's rows of metrics, evaluations and checkpoints are due."""

import math
from typing import Any

_ROWS_PER_RUN = 200
_EVALUATIONS_PER_RUN = 50  # With --stop-at alone.
_TICKS_PER_RUN = 1000  # How often a run by the clock reads it.


class Pacing:
    """Each count is of those that have been due so far, so one is due whenever its count has risen."""

    def __init__(self, settings: Any, experience: Any) -> None:
        self._settings, self._experience, length = settings, experience, experience._length
        self._log_every = settings.log_every or (length and math.ceil(length / _ROWS_PER_RUN))
        self._evaluations = experience._evaluations or _EVALUATIONS_PER_RUN * (settings.stop_at is not None)
        self.tick = math.inf if length else 60 * settings.minutes / _TICKS_PER_RUN

    def rows(self) -> int:
        return self._due(self._log_every, _ROWS_PER_RUN)

    def evaluations(self) -> int:
        return self._due(self._settings.eval_every, self._evaluations)

    def checkpoints(self) -> int:
        """Those of --checkpoint-every. Without it they go by the clock."""
        return self._due(self._settings.checkpoint_every, 0)

    def next_frame(self) -> float:
        """The first at which a count may rise, or the run end."""
        settings, frames, length = self._settings, self._experience.frames, self._experience._length
        periods = filter(None, [self._log_every, settings.eval_every, settings.checkpoint_every])
        due = min([length or math.inf, *((frames // every + 1) * every for every in periods)])
        if self._evaluations and length and not settings.eval_every:
            return min(due, (self.evaluations() + 1) * length // self._evaluations)
        return due

    def _due(self, every: int | None, per_run: int) -> int:
        """One for `every` frames, or else so many `per_run`."""
        frames, length = self._experience.frames, self._experience._length
        if every:
            return frames // every
        return per_run * frames // length if length else int(per_run * self._experience.progress)
