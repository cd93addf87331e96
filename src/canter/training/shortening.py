"""When n-step returns give way to returns of one step."""

from typing import Any

from canter.core.ranks import Ranks
from canter.core.record import Record


class Shortening:
    """Returns are long for the first `updates`, and for good once an episode has terminated.

    Uncorrected n-step returns make the start quick, but later tie a critic to the old behaviour in its buffer.
    Where episodes terminate they stay worth that, since they carry the news of an end back sooner.
    """

    def __init__(self, updates: int, n_step: int, ranks: Ranks) -> None:
        self._updates, self._n_step, self._ranks = updates, n_step, ranks
        self.has_terminated: Any = False  # On a device it is a tensor, which is never read.

    def note(self, steps: Record) -> None:
        if self.has_terminated is not True:  # Ranks learn of it together, and then have nothing to exchange.
            self.has_terminated = self._ranks.any(steps["next", "terminated"].any() | self.has_terminated)

    def longest(self, updates: int) -> Any:
        """The most steps that a return covers after that many updates."""
        return self._n_step if updates < self._updates else 1 + (self._n_step - 1) * self.has_terminated
