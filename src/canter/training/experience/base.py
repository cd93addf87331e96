"""What every kind of experience gives the training loop."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from canter.core.errors import UsageError
from canter.core.ranks import ALONE
from canter.core.record import Record
from canter.core.seeding import derive_seed
from canter.training.networks.estimates import CriticWeights
from canter.training.networks.policy import Policy
from canter.training.spaces.features import OBSERVATION_CLIP, OBSERVATION_EPS
from canter.training.spaces.interface import Interface
from canter.training.spaces.roster import Roster

if TYPE_CHECKING:
    from canter.core.moments import RunningMoments


class Experience:
    """Where an algorithm's batches come from. A source makes it, and the algorithm is handed it.

    Attributes:
        interface: the spaces.
        frames: how much it has given so far.
        rng: the run's NumPy generator, which is saved with it.
    """

    _unit: ClassVar[str] = "frame"  # What `frames` count.
    _evaluations: ClassVar[int] = 0  # How many to spread over a run that has no --eval-every.
    _ranks = ALONE

    def __init__(self, interface: Any, settings: Any) -> None:
        self.interface, self._settings, self.frames = interface, settings, 0
        self.rng = np.random.default_rng(derive_seed(settings.seed, "algorithm"))
        self._progress = 0.0  # The share of the run that was over when the last batch began.
        self._length: int | None = settings.frames  # None in a run by the clock.
        self._seconds = 0.0  # On that clock. The training loop sets it.
        self._moments: dict[str, RunningMoments] = {}  # The normalisers, which belong to what was learned.
        self._changes: list[Any] = []
        self._notes: list[str] = []  # For the user, on how the run begins.

    @property
    def progress(self) -> float:
        """The share of the run that is over, by its `--frames` or by its `--minutes`."""
        length = self._length
        return min(self.frames / length if length else self._seconds / (60 * self._settings.minutes), 1.0)

    def _total(self) -> int:
        """The `frames` of the whole run. By the clock, an estimate that comes true when the time is up."""
        return self._length or (
            math.ceil(self.frames / self.progress) if self.frames and self.progress else 1
        )

    def _count(self, frames: int) -> None:
        self._progress = self.progress
        self.frames += frames

    def _normalized(self, steps: Record, name: str = "observation") -> Record:
        """`steps`, whose observations are replaced by what the networks now see of them."""
        if moments := self._moments.get(name):
            for key in steps.keys() & {"observation", ("next", "observation")}:
                steps[key] = moments.normalize(steps[key], OBSERVATION_EPS, OBSERVATION_CLIP)
        return steps

    def _policy(self, algorithm: Any) -> Any:
        """The algorithm's whole policy as it is now, on its own weights."""
        from canter.training.networks.critics import Critic, Critics

        policy = Policy.trained(self.interface, algorithm.actor, self._moments.get("observation"))
        held = [(name, part) for name, part, _ in algorithm._held()][::-1]  # The first of each kind counts.
        kinds = {"critic": Critic, "critics": Critics}
        names = {own: name for name, part in held for own, kind in kinds.items() if isinstance(part, kind)}
        policy._critics = CriticWeights.of(algorithm._weights(), names, self._reward_scale())
        return policy

    def _drain_figures(self) -> dict[str, float]:
        """What has happened since the last row of metrics."""
        return {}

    def _change_envs(self, change: Any) -> list[Any]:
        """Make a `Change` in each training env, now and in a run that resumes. Returns the results."""
        raise UsageError("This run steps no envs that a callback could reach.")

    def _reward_scale(self) -> float:
        """What rewards are divided by before they are learned."""
        return 1.0

    def _state(self) -> dict[str, Any]:
        state = {"frames": self.frames, "rng": self.rng.bit_generator.state}
        if self._changes:
            state["changes"] = [list(change) for change in self._changes]
        has_spaces = isinstance(self.interface, Interface | Roster)  # Resuming reads them in the same way.
        return state | {"interface": json.dumps(self.interface.to_json())} if has_spaces else state

    def _restore(self, state: dict[str, Any]) -> None:
        """`state` has only the "frames" and the "changes" if it comes from another number of ranks."""
        from canter.envs.adapters.changes import Change

        self.frames = state["frames"]
        self._changes[:] = [Change(*saved) for saved in state.get("changes", ())]
        fresh = np.random.default_rng(derive_seed(self._settings.seed, f"algorithm at {self.frames}"))
        self.rng.bit_generator.state = state.get("rng", fresh.bit_generator.state)

    def _close(self) -> None:
        pass
