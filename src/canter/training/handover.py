"""Teaches an actor another policy's actions, and holds it near them while the algorithm's critics catch up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.core import snapshot
from canter.core.record import Record
from canter.training.learner import Learner
from canter.training.networks.imitation import imitation

_LR, _HOLDING_RATE = 3e-3, 0.2
_TEACHING_UPDATES = 4000
_ROWS, _ROWS_OF_IMAGES = 256, 32
_NEAR_ENOUGH, _LAST_TOLERANCE = 1e-3, 0.1  # As a share of other choices, or a mean squared difference.


class Handover:
    """It takes the place of the algorithm's `advance`, and is saved as one of its parts.

    An untrained critic would lead the actor anywhere. So after each batch the actor imitates the examples again,
    until it is within a tolerance of them. That widens over `--handover-frames`, and then the examples are dropped.
    """

    def __init__(self, algorithm: Any, examples: Record | None = None) -> None:
        """`examples` are `Features` with the "action" to take. Without them, a `load_state_dict` must follow."""
        # These three, and `schedule`, are what a `Learner` asks of its algorithm.
        self.experience, self.updates = algorithm.experience, 0
        self.settings = replace(algorithm.settings, lr=_LR, adam_eps=1e-8, max_grad_norm=1.0)
        self._algorithm, self._advance, self._examples = algorithm, algorithm.advance, examples or {}
        self._rate, self._floor = _HOLDING_RATE, 0.0
        learners = [part for _, part, _ in algorithm._held() if isinstance(part, Learner)]
        constraint = learners[0]._update._constraint if learners else None
        actor = algorithm.actor

        def terms(batch: Any, sets_spread: bool) -> dict[str, Tensor]:
            output = actor.head(actor.features(batch))
            loss, distance = imitation(
                actor.head, output, batch["action"], batch.get("action_mask"), sets_spread
            )
            return {"loss": loss * (distance > batch["tolerance"][0]), "distance": distance}

        self._learner = Learner(self, terms, weights=actor.parameters(), constraint=constraint)
        algorithm._handover, algorithm.advance = self, self.advance

    def schedule(self, kind: str) -> float:
        return self._rate

    def teach(self) -> None:
        """Before the run, for an actor that could not take the other's weights."""
        for update in range(_TEACHING_UPDATES):
            self._rate = 1 - update / _TEACHING_UPDATES
            distance = self._imitate(-1.0, sets_spread=True)
            self._floor += (distance - self._floor) / min(update + 1, 20)
        self._rate = _HOLDING_RATE

    def advance(self) -> Mapping[str, float]:
        before = self._algorithm.updates
        figures, share = self._advance(), self.experience.frames / max(self.settings.handover_frames, 1)
        if share >= 1:
            self._examples, self._algorithm.advance = {}, self._advance
            return figures
        tolerance = self._floor + _NEAR_ENOUGH + _LAST_TOLERANCE * share**3
        for _ in range(4 * (self._algorithm.updates - before)):
            if self._imitate(tolerance) <= tolerance:
                break
        return figures

    def _imitate(self, tolerance: float, sets_spread: bool = False) -> float:
        """One update, if the actor is farther from the examples than that. Returns how far it was."""
        count = _ROWS_OF_IMAGES if self.experience.interface.has_images else _ROWS
        rows = self.experience.rng.integers(len(self._examples["action"]), size=count)
        batch = self.experience._normalized({key: array[rows] for key, array in self._examples.items()})
        with torch.enable_grad():
            self._learner.step(batch | {"tolerance": np.full(count, tolerance, np.float32)}, sets_spread)
        return float(self._learner.figures()["distance"])

    def state_dict(self) -> dict[str, Any]:
        if not self._examples:
            return {}
        examples = snapshot.freeze_record(self._examples)
        return {"examples": examples, "floor": self._floor, "learner": self._learner.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self._examples, self._floor = snapshot.thaw_record(state["examples"]), state["floor"]
            self._learner.load_state_dict(state["learner"])
