"""Transforms for arcade games."""

import operator
from typing import Any

import numpy as np
import torch

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Key, Record, as_key
from canter.core.specs import Categorical, Composite, Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.episodes import carried
from canter.envs.transforms.on_arrays import EpisodeTransform

_MOST_TRIES = 100


class NoopResetEnv(EpisodeTransform):
    """Begins each episode with some steps of random actions, which are not handed out.

    Args:
        noops: the number of those steps.
        random: draw their number anew for each episode, from 0 to `noops - 1`.
    """

    def __init__(self, noops: int = 30, random: bool = True) -> None:
        super().__init__()
        if noops < 1:
            raise UsageError(f"noops must be at least 1: got {noops}.")
        self.noops, self.random = noops, random

    def _attach(self, parent: EnvBase) -> None:
        if parent._batch_rows > 1:
            raise UsageError("NoopResetEnv would step the other envs of a batch too. Put it inside each env.")
        super()._attach(parent)

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        count = int(env._action_generator().integers(self.noops)) if self.random else self.noops
        act = env._random_policy()
        for _ in range(_MOST_TRIES):
            state = env._reset_rows(mask, given, **options)
            for _ in range(count):
                state = env._step_rows(given | state | act(state))
                if arrays.any_true(state["done"]):
                    break
            else:
                return {key: array for key, array in state.items() if key not in env.reward_keys}
        raise UsageError(f"{_MOST_TRIES} episodes in a row ended within {count} random steps. Lower noops.")


class EndOfLifeTransform(EpisodeTransform):
    """Marks the steps at which a life is lost or the episode ends. The episode itself goes on.

    To stop bootstrapping there, give the mark to a loss: `set_keys(done="end-of-life", terminated="end-of-life")`.

    Args:
        eol_key: where the mark is written.
        lives_key: where the number of lives is written.
        done_key: the flag that ends an episode.
        eol_attribute: the path, from the simulator, to its number of lives or to a method that returns it.
    """

    def __init__(
        self,
        eol_key: Key = "end-of-life",
        lives_key: Key = "lives",
        done_key: Key = "done",
        eol_attribute: str = "unwrapped.ale.lives",
    ) -> None:
        super().__init__()
        self.eol_key, self.lives_key, self.done_key = as_key(eol_key), as_key(lives_key), as_key(done_key)
        self.eol_attribute = eol_attribute

    def _carried_keys(self) -> list[Key]:
        return [self.lives_key]

    def _attach(self, parent: EnvBase) -> None:
        try:
            self._lives(parent)
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError(
                f"EndOfLifeTransform finds no {self.eol_attribute} for each env ({error}). "
                "Give it another eol_attribute or, for a ParallelEnv, put it inside each env."
            ) from error
        super()._attach(parent)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        shape = observation_spec.shape
        observation_spec.set(self.eol_key, Categorical(2, (*shape, 1), dtype=torch.bool))
        return observation_spec.set(self.lives_key, Unbounded(shape, dtype=torch.int64))

    def _lives(self, env: EnvBase) -> np.ndarray:
        found = map(operator.attrgetter(self.eol_attribute), env._simulators())
        return np.array([each() if callable(each) else each for each in found], np.int64).reshape(
            env._batch_rows
        )

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        fresh = env._reset_rows(mask, given, **options)
        fresh[self.lives_key] = arrays.like(self._lives(env), fresh["done"])
        fresh[self.eol_key] = arrays.zeros(fresh["done"].shape, fresh["done"])
        return fresh

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        before = carried(self, record, self.lives_key)
        outcome = env._step_rows(record)
        outcome[self.lives_key] = lives = arrays.like(self._lives(env), outcome["done"])
        outcome[self.eol_key] = (lives < before)[:, None] | outcome[self.done_key]
        return outcome
