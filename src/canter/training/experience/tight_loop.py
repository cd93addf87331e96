"""A run's rollout as a routine on arrays that stay: acting, normalising and storing take no Python."""

from typing import Any

import numpy as np
import torch

from canter.capturing.pinned import OnArrays
from canter.collectors.flat import FlatCollector
from canter.core import routine
from canter.core.arrays import copy_record
from canter.core.moments import RunningMoments
from canter.core.record import FLAGS, FlatPolicy, Record, next_key
from canter.core.routine import Instruction, Routine, copy
from canter.training.experience.simulators import fill, replayed, simulator
from canter.training.networks.acting import Acting
from canter.training.spaces.features import OBSERVATION_CLIP, OBSERVATION_EPS


class TightLoop:
    """Does what `collector.collect` does, and leaves the collector in the same state, so either may save a run.

    The collector's env has `Prepare` as its transform, and then a normaliser if there are `moments`.
    """

    def __init__(
        self, collector: FlatCollector, moments: RunningMoments | None, acting: Acting, steps: int
    ) -> None:
        env: Any = collector.env
        self._collector, self._prepare, self._moments = collector, env.transform[0], moments
        self._acting, self._steps, self._rows = acting, steps, collector.env._batch_rows
        self._state: Record = {}
        self._routines: dict[Any, Routine] = {}

    def collect(self, policy: FlatPolicy | None = None) -> Record:
        """`[rows, steps, ...]` arrays, which the next call refills. By default the actor explores."""
        collector, acting = self._collector, self._acting
        if collector.state is not self._state or not self._state:
            self._take_over()
        try:
            for kind, noise in () if policy else self._noise.items():
                getattr(acting.rng, kind)(None, np.float32, noise)
            key = policy or self._ready_plan()
            (self._routines.get(key) or self._build(key, policy))()
        except BaseException:
            collector.restart()  # The env may have moved on without us.
            raise
        self._env.count(self._rows * self._steps)
        return self._batch

    def _take_over(self) -> None:
        """From the collector's first reset, or from the state that it has loaded."""
        collector = self._collector
        start = collector.state or collector.env._reset_rows(np.ones(self._rows, bool), {})
        if not self._state:
            self._allocate(start)
        self._env.take_over()
        for key, array in self._state.items():
            array[...] = start.get(key, 0)
        collector.state = self._state

    def _allocate(self, start: Record) -> None:
        acting, rows, steps, features = self._acting, self._rows, self._steps, self._prepare._features
        seen: Record = {
            key: start[key].copy() for key in (*features.keys, "action_mask", *FLAGS) if key in start
        }
        self._state = seen | acting.carried(rows)
        if self._moments:
            self._state |= {"raw_observation": seen["observation"], "observation": seen["observation"].copy()}
        self._noise = acting.noise(steps, rows)
        self._inputs = acting.inputs(
            self._state, {kind: each[0].copy() for kind, each in self._noise.items()}
        )
        with torch.random.fork_rng([]):  # A resumed run makes this call at another frame.
            self._acted = copy_record(acting.call(self._inputs, *acting.options))
        seen["reward"] = np.zeros((rows, 1), np.float32)
        self._env = simulator(self._prepare, self._acted["action"], seen)
        self._before = self._state | self._acted
        observed = {key: array for key, array in self._state.items() if next_key(key) not in self._acted}
        self._after = {next_key(key): array for key, array in (observed | {"reward": seen["reward"]}).items()}
        self._columns = {
            key: np.zeros((steps, *array.shape), array.dtype)
            for key, array in (self._before | self._after).items()
        }
        self._batch = {key: column.swapaxes(0, 1) for key, column in self._columns.items()}
        self._names: Any = None

    def _ready_plan(self) -> Any:
        """The actor's plan, if nothing but replaying it is needed in this batch."""
        acting = self._acting
        if self._names != acting.options.keys():
            self._names = set(acting.options)
            self._inputs = acting.inputs(self._state, {kind: self._inputs[kind] for kind in self._noise})
            is_captured = isinstance(acting.call, OnArrays)
            self._pinned = acting.call.filled(self._inputs, tuple(acting.options)) if is_captured else None
            self._routines.clear()
        for name, value in acting.options.items():
            self._inputs[name][()] = value
        return self._pinned and self._pinned.ready(self._steps)

    def _build(self, key: Any, policy: FlatPolicy | None) -> Routine:
        state, acted, acting = self._state, self._acted, self._acting
        act = [] if policy else [copy(self._inputs[kind], noise) for kind, noise in self._noise.items()]
        if policy:
            act.append(routine.python(lambda: fill(acted, policy(state))))
        elif key:
            act += replayed(self._pinned, self._inputs, acted)  # type: ignore[arg-type]
        else:
            act.append(routine.python(lambda: fill(acted, acting.call(self._inputs, *acting.options))))
        ended = self._env.ended
        restart = [copy(ended, state["done"]), *self._env.restart, *self._normalize(ended)]
        instructions = [
            *routine.if_any(state["done"], restart),
            *act,
            *(copy(self._columns[key], array) for key, array in self._before.items()),
            *self._env.step,
            *self._normalize(np.ones_like(ended)),
            *(copy(self._columns[key], array) for key, array in self._after.items()),
            *(copy(state[key[1]], array) for key, array in acted.items() if key[0] == "next"),
        ]
        if len(self._routines) > 2:  # Those of plans that no longer hold.
            self._routines.clear()
        self._routines[key] = Routine(instructions, self._steps)
        return self._routines[key]

    def _normalize(self, rows: np.ndarray) -> list[Instruction]:
        if not self._moments:
            return []
        arrays = self._state["raw_observation"], rows, self._state["observation"]
        return [self._moments.instruction(*arrays, OBSERVATION_EPS, OBSERVATION_CLIP)]
