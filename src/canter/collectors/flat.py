"""Endless collection on flat records: what `canter train` calls and the public collectors wrap."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from canter.core import snapshot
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
