"""The env's side of a `TightLoop`: what `Prepare` and the env do, as instructions on arrays that stay."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from canter.capturing.pinned import OnArrays, Pinned
from canter.core import routine
from canter.core.arrays import copy_record
from canter.core.errors import EnvOutputError
from canter.core.record import FLAGS, Record
from canter.core.routine import Instruction, copy
from canter.envs.kernel.batch import KernelBatch
from canter.training.spaces.prepared import Prepare


def simulator(prepare: Prepare, action: np.ndarray, seen: Record) -> "InPython | Compiled":
    """Its `step` takes the `action`, its `restart` resets the rows that have `ended`, and both fill `seen`."""
    is_compiled = isinstance(prepare.parent, KernelBatch) and not prepare._features.stack
    return (Compiled if is_compiled else InPython)(prepare, action, seen)


class InPython:
    def __init__(self, prepare: Prepare, action: np.ndarray, seen: Record) -> None:
        env: Any = prepare.parent
        self._env = env
        self._prepare, self._action, self._seen, self.ended = (
            prepare,
            action,
            seen,
            np.zeros_like(seen["done"]),
        )
        self.restart = [
            self._python(lambda: fill(seen, prepare._reset_rows(self._env, self.ended[:, 0].copy(), {})))
        ]
        key = None if prepare._features.stack else prepare._features._only_key
        is_plain = key and prepare._inner_step[key].dtype == np.float32 and not self._env._array_device
        if (
            is_plain
            and self._env.reward_spec.dtype is torch.float32
            and not prepare._interface.one_hot_action
        ):
            self.step = self._plain_step(key)
        else:
            self.step = [self._python(lambda: fill(seen, prepare._step_rows(self._env, {"action": action})))]

    def _plain_step(self, key: Any) -> list[Instruction]:
        """For an observation that is one vector, all of `Prepare`'s work is done outside Python."""
        prepare, env, action, seen = self._prepare, self._env, self._action, self._seen
        actions, frames, rows = copy_record(prepare._actions(action)), prepare._frames, len(action)
        places = [(seen["observation"], key), *((seen[flag], flag) for flag in FLAGS)]
        reward = seen["reward"]

        def step() -> None:
            inner = prepare._inner_step
            inner |= actions
            try:
                inner |= env._step_rows(inner)
            except EnvOutputError as error:
                raise prepare._with_frame(error) from error
            for place, source in places:
                place[...] = inner[source]
            reward[...] = inner.pop("reward")
            frames[0] += rows

        def explain() -> None:
            frames[0] -= rows
            prepare._prepared(prepare._inner_step, env)
            prepare._finite("reward", reward)

        checks = [routine.finite(array, explain) for array in (seen["observation"], reward)]
        return [*_acting(prepare, action, actions), self._python(step), *checks]

    def _python(self, function: Callable[[], None]) -> Instruction:
        return routine.python(function if self._env._expects_autograd() else torch.no_grad()(function))

    def take_over(self) -> None:
        pass

    def count(self, frames: int) -> None:
        pass


class Compiled:
    def __init__(self, prepare: Prepare, action: np.ndarray, seen: Record) -> None:
        env: Any = prepare.parent
        self._prepare, self._outputs, self.ended = prepare, env._outputs, env._resetting
        observed, outcome = {key: env._outputs[key] for key in env.observation_keys}, ("reward", *FLAGS)
        observe = _converted(
            prepare._features, observed, {key: seen[key] for key in seen if key not in outcome}
        )
        observe += [copy(seen[key], env._outputs[key]) for key in outcome]
        self.step = [*_acting(prepare, action, env._action), env._instruction(resets=False), *observe]
        self.restart = [env._instruction(resets=True), *observe]

    def take_over(self) -> None:
        """From the step that `Prepare` holds, which is then kept up to date by being the env's own arrays."""
        step = self._prepare._inner_step
        fill(self._outputs, {key: step[key] for key in self._outputs if key in step})
        step.update({key: array for key, array in self._outputs.items() if key != "reward"})

    def count(self, frames: int) -> None:
        self._prepare._frames[0] += frames


def _acting(prepare: Prepare, action: np.ndarray, actions: Record) -> list[Instruction]:
    """Fills the env's `actions` from the network's."""
    check = (
        [routine.finite(action, lambda: prepare._require_finite_action(action))]
        if action.dtype.kind == "f"
        else []
    )
    return check + _converted(lambda step: prepare._actions(step["action"]), {"action": action}, actions)


def _converted(function: Callable[[Record], Record], sources: Record, targets: Record) -> list[Instruction]:
    """Fills `targets` by a `function` that takes arrays and tensors alike."""
    results = function(sources)
    if all(any(results[key] is source for source in sources.values()) for key in targets):
        return [copy(target, results[key]) for key, target in targets.items()]
    pinned = OnArrays(function, is_quiet=True).filled(sources)
    pinned()
    if pinned.ready(calls=0):
        return replayed(pinned, sources, targets)
    return [routine.python(lambda: fill(targets, function(sources)))]


def replayed(pinned: Pinned, sources: Record, targets: Record) -> list[Instruction]:
    plan: Any = pinned.plan
    return [
        *(copy(place, sources[key]) for key, place in pinned.inputs.items()),
        routine.native(plan.as_call(), plan.replay, plan),
        *(copy(target, pinned.results[key]) for key, target in targets.items()),
    ]


def fill(places: Record, record: Record) -> None:
    for key, array in record.items():
        places[key][...] = array
