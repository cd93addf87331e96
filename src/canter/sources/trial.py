"""An env's first random steps: what `canter check` judges, and what a new run tries before it is planned."""

import itertools
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from canter.core import arrays
from canter.core.errors import EnvOutputError
from canter.core.process_streams import private_streams
from canter.core.record import Key, Record, as_key, key_parts
from canter.envs import EnvBase
from canter.envs.check import check_steps
from canter.sources.user_code import describe_error
from canter.training.spaces.interface import Interface
from canter.training.spaces.sequences import PRESENT

_STEPS = 100
_MOST_SECONDS = 3.0  # Before a run in a slow simulator, unless the steps set a scale.

Actors = Mapping[tuple[str, ...], Interface]  # Each one's interface, by what its keys start with.


class Trial:
    """Draws legal actions as an untrained network would, and notes what it sees on the way.

    Attributes:
        largest: the largest magnitude under each key of an image or a Sequence.
        longest: the most entities in a Sequence.
    """

    def __init__(self, env: EnvBase, actors: Actors) -> None:
        self._env, self._rng, self._steps = env, np.random.default_rng(0), 0
        self._actors = {prefix: replace(interface, in_parts=True) for prefix, interface in actors.items()}
        self._measured = [
            _under(prefix, key)
            for prefix, each in self._actors.items()
            for key in each.features.measured_keys
        ]
        self.largest: dict[Key, float] = {}
        self.longest = 0

    def check(self, tolerate: Callable[[str], None] | None = None, seconds: float = np.inf) -> None:
        """Raise at the first fault, or hand `tolerate` each one after which the env can go on."""
        deadline = time.perf_counter() + seconds
        steps = itertools.takewhile(lambda _: time.perf_counter() < deadline, range(1, _STEPS + 1))
        with private_streams(0):
            self._env.set_seed(0)
            check_steps(self._env, self._act, steps, tolerate=tolerate)

    def before_training(self, name: str, warns: bool = True) -> None:
        """Warn of the first fault. Training itself stops, at any frame, for what no network could learn from."""
        faults: list[str] = []
        try:
            self.check(faults.append, np.inf if self._measured else _MOST_SECONDS)
        except Exception as error:
            if self._steps <= 1:  # The run would end at once, and leave a folder behind.
                raise
            is_ours = isinstance(error, EnvOutputError)
            faults.append(
                str(error) if is_ours else f"At step {self._steps}: it raised {describe_error(error)}."
            )
        if faults and warns:
            warnings.warn(f"{name} fails `canter check`, so mend it. {faults[0]}", stacklevel=2)

    def _act(self, step: Record) -> Record:
        self._steps += 1
        for key in self._measured:
            values = np.abs(arrays.to_host(step[key]), dtype=np.float64)
            if np.isfinite(largest := float(values.max(initial=0))):
                self.largest[key] = max(largest, self.largest.get(key, 0.0))
            if key_parts(key)[-1] == PRESENT:
                self.longest = max(self.longest, int(values.sum(-1).max()))
        record = {}
        for prefix, interface in self._actors.items():
            # The agents of a team's group have a dimension of their own.
            leading = step[(*prefix, "mask")].shape if prefix else (self._env._batch_rows,)
            masks = [arrays.to_host(step[_under(prefix, key)]) for key in interface.mask_keys]
            for key, action in self._draw(interface, int(np.prod(leading)), masks).items():
                record[_under(prefix, key)] = arrays.like(
                    action.reshape(*leading, *action.shape[1:]), step["done"]
                )
        return record

    def _draw(self, interface: Interface, rows: int, masks: list[np.ndarray]) -> Record:
        actions = interface.actions
        scores = self._rng.random((rows, actions.size))
        if masks:
            scores[:, : actions.mask_size] += np.concatenate(
                [mask.reshape(rows, -1) != 0 for mask in masks], 1
            )
        *choices, numbers = np.split(scores, np.cumsum(actions.counts, dtype=int), 1)
        drawn = actions(np.column_stack([*(each.argmax(1) for each in choices), 2 * numbers - 1]))
        if interface.one_hot_action:
            return {key: np.eye(actions.size, dtype=np.int64)[index] for key, index in drawn.items()}
        return drawn


def _under(prefix: tuple[str, ...], key: Key) -> Key:
    return as_key((*prefix, key))
