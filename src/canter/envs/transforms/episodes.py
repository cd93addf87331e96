"""Transforms that count along an episode. What they have counted travels in the step itself."""

from typing import Any

import numpy as np
import torch

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Array, Key, Record, as_key, key_parts, sibling_key
from canter.core.specs import Bounded, Categorical, Composite, Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Transform
from canter.envs.transforms.keys import key_pairs
from canter.envs.transforms.on_arrays import EpisodeTransform


def carried(transform: Transform, record: Record, key: Key) -> Array:
    """The entry that the previous reset or step wrote."""
    try:
        return record[key]
    except KeyError:
        raise UsageError(
            f"{type(transform).__name__} needs {key!r} from the previous step. "
            "Step with the TensorDict that reset or step_mdp returned."
        ) from None


class StepCounter(EpisodeTransform):
    """Counts each episode's steps in `step_count_key`, and truncates it after `max_steps`."""

    def __init__(self, max_steps: int | None = None, *, step_count_key: Key = "step_count") -> None:
        super().__init__()
        if max_steps is not None and max_steps < 1:
            raise UsageError(f"max_steps must be at least 1: got {max_steps}.")
        self.max_steps = max_steps
        self.step_count_key = as_key(step_count_key)

    def _carried_keys(self) -> list[Key]:
        return [self.step_count_key]

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        limit = self.max_steps or torch.iinfo(torch.int64).max
        spec = Bounded(0, limit, (*observation_spec.shape, 1), dtype=torch.int64)
        return observation_spec.set(self.step_count_key, spec)

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        fresh = env._reset_rows(mask, given, **options)
        fresh[self.step_count_key] = arrays.like(np.zeros((len(mask), 1), np.int64), fresh["done"])
        return fresh

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        count = carried(self, record, self.step_count_key) + 1
        outcome = env._step_rows(record)
        outcome[self.step_count_key] = count
        if self.max_steps is not None and arrays.any_true(over := count >= self.max_steps):
            for key in env.done_keys:
                if key_parts(key)[-1] in ("done", "truncated"):
                    flag = outcome[key]
                    outcome[key] = flag | over.reshape((-1,) + (1,) * (flag.ndim - 1))
        return outcome


class InitTracker(EpisodeTransform):
    """Marks each episode's first step in `init_key`."""

    def __init__(self, init_key: Key = "is_init") -> None:
        super().__init__()
        self.init_key = as_key(init_key)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return observation_spec.set(
            self.init_key, Categorical(2, (*observation_spec.shape, 1), dtype=torch.bool)
        )

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        fresh = env._reset_rows(mask, given, **options)
        fresh[self.init_key] = arrays.like(np.ones((len(mask), 1), bool), fresh["done"])
        return fresh

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        outcome = env._step_rows(record)
        outcome[self.init_key] = arrays.zeros(outcome["done"].shape, outcome["done"])
        return outcome


class RewardSum(EpisodeTransform):
    """Sums each episode's rewards. By default `reward` is summed into `episode_reward`."""

    def __init__(self, in_keys: Any = None, out_keys: Any = None) -> None:
        super().__init__(in_keys, out_keys)
        self._given_keys = (self.in_keys, None if out_keys is None else self.out_keys)

    def _carried_keys(self) -> list[Key]:
        return self.out_keys

    def _attach(self, parent: EnvBase) -> None:
        sources, targets = self._given_keys[0] or parent.reward_keys, self._given_keys[1]
        sums = [sibling_key(key, f"episode_{key_parts(key)[-1]}") for key in sources]
        self.in_keys, self.out_keys = key_pairs(list(sources), targets or sums)
        super()._attach(parent)

    def _fit_to(self, env: EnvBase) -> None:
        specs = env.observation_spec.leaves() | env.full_reward_spec.leaves()
        sums = zip(self.in_keys, self.out_keys, strict=True)
        self._sums = {target: Unbounded(specs[key].shape, dtype=specs[key].dtype) for key, target in sums}
        env.observation_spec = env.observation_spec.update(self._sums)
        self._zeros = env._unpack_record(Composite(self._sums, shape=env.batch_size).zero())

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return env._reset_rows(mask, given, **options) | self._zeros

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        outcome = env._step_rows(record)
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            outcome[target] = carried(self, record, target) + outcome[source]
        return outcome
