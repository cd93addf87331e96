"""Endless collection on flat records: what `canter train` calls and the public collectors wrap."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from canter.core import snapshot
from canter.core.arrays import any_true
from canter.core.record import FlatPolicy, Record
from canter.envs.base import EnvBase
from canter.envs.rollout import Allocate, run_steps


class EpisodesRestartedWarning(UserWarning):
    """The running episodes could not go on, so new ones begin."""


def warn_of_restart() -> None:
    message = "The env cannot be put back in mid-episode, so new episodes begin. All else is restored."
    warnings.warn(message, EpisodesRestartedWarning, stacklevel=3)


class FlatCollector:
    """Steps `env` on and on, across calls, and resets the rows that end.

    With `autograd`, gradients stay on for the env's sake, so the policy must switch them off for itself.
    """

    def __init__(self, env: EnvBase, autograd: bool = False) -> None:
        self.env = env
        self._run_steps = torch.enable_grad()(inspect.unwrap(run_steps)) if autograd else run_steps
        self.state: Record = {}  # The start of the next step; empty before the first reset.

    def collect(
        self,
        policy: FlatPolicy,
        steps: int,
        allocate: Allocate | None = None,
        callback: Callable[[Record], object] | None = None,
    ) -> Record:
        """New arrays of shape `[rows, steps, ...]`."""
        if not self.state:
            self.state = self.env._reset_rows(np.ones(self.env._batch_rows, bool), {})
        try:
            return self._run_steps(self.env, policy, self.state, steps, allocate=allocate, callback=callback)
        except BaseException:
            self.restart()  # The env may have moved on without us.
            raise

    def refill(self, policy: FlatPolicy, places: list[tuple[Record, Record]]) -> None:
        """`collect` into `places_in` an earlier batch: for a few steps, new arrays cost more than the steps."""
        env, state = self.env, self.state
        for before, after in places:
            if any_true(state["done"]):
                env._restart_ended(state)
            for key, array in policy(state).items():
                state[key if type(key) is str else key[1]] = array  # Its own state, for the following step.
            for key, place in before.items():
                place[...] = state[key]
            state.update(env._step_rows(state))
            for key, place in after.items():
                place[...] = state[key]
            del state["reward"]

    def restart(self) -> None:
        """Drop the running episodes: the next call begins new ones."""
        self.state = {}

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.state_dict(), "step": snapshot.freeze_record(self.state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Go on from a saved step. False, with a warning, when new episodes must begin instead."""
        restored = self.env.load_state_dict(state["env"]) is not False
        self.state = snapshot.thaw_record(state["step"], self.env._array_device)
        if self.state and not restored:
            warn_of_restart()
            self.restart()
        return restored


def places_in(batch: Record) -> list[tuple[Record, Record]]:
    """For each step of `batch`, views of what was there before it and of what followed."""
    return [
        (
            {key: array[:, time] for key, array in batch.items() if isinstance(key, str)},
            {key[1]: array[:, time] for key, array in batch.items() if not isinstance(key, str)},
        )
        for time in range(batch["next", "done"].shape[1])
    ]
