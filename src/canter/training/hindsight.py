"""Hindsight experience replay (Andrychowicz et al., 2017): a later outcome stands in for a step's goal."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Record
from canter.core.spaces import walk_space
from canter.data.samplers.episodes import DONE, TRAJ_IDS, ring_of

_RELABELLED = 0.8  # Four new goals for each real one, as in the paper.
_FARTHEST_GOAL = 1000  # In steps. An episode may have no end.
_GOALS = "achieved_goal", "desired_goal"
_NEXT, _REWARD, _TERMINATED = ("next", "observation"), ("next", "reward"), ("next", "terminated")


class Goals:
    """The rules that one of a goal env's `layers` has, on the columns `achieved` and `desired` of a vector."""

    def __init__(self, layers: Sequence[Any], interface: Any) -> None:
        vectors = interface.features.vectors
        if not all(key in vectors for key in _GOALS) or len({vectors[key].size for key in _GOALS}) > 1:
            raise UsageError(
                "--her needs a Dict observation with an achieved_goal and a desired_goal, two vectors of one "
                f"size. This env observes {interface.observation_space}."
            )
        ends = itertools.accumulate((vector.size for vector in vectors.values()), initial=0)
        columns = dict(zip(vectors, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
        self.achieved, self.desired = (columns[key] for key in _GOALS)
        self._spaces = [dict(walk_space(interface.observation_space))[key,] for key in _GOALS]
        self._rules: dict[str, Callable[..., Any]] = {}
        for name in "compute_reward", "compute_terminated":
            if owners := [layer for layer in layers if hasattr(layer, name)]:
                self._rules[name] = getattr(owners[0], name)
        if "compute_reward" not in self._rules:
            raise UsageError(
                "--her needs the env's method compute_reward(achieved_goal, desired_goal, info)."
            )
        self._row_by_row: set[str] = set()

    def apply(self, rule: str, following: np.ndarray, aiming: np.ndarray) -> np.ndarray | None:
        """`[rows, 1]`, for what `following` has achieved and what `aiming` desires. None if the env lacks the rule."""
        if rule not in self._rules:
            return None
        goals = list(map(_as_given, (following[:, self.achieved], aiming[:, self.desired]), self._spaces))
        if rule not in self._row_by_row:
            try:
                return np.reshape(self._rules[rule](*goals, np.full(len(aiming), {})), (len(aiming), 1))
            except Exception:  # Many envs judge one goal at a time.
                self._row_by_row.add(rule)
        try:
            return np.reshape(
                [self._rules[rule](*pair, {}) for pair in zip(*goals, strict=True)], (len(aiming), 1)
            )
        except NotImplementedError:
            if rule == "compute_reward":
                raise
            del self._rules[rule]
            return None
        except Exception as error:
            raise UsageError(
                f"The env's {rule} raised {error!r} for --her. It must work from the two goals, with an empty info."
            ) from error


class Hindsight:
    """Gives most rows of a sample a goal that their episode went on to achieve."""

    def __init__(self, envs: Any) -> None:
        self._envs, self._goals, self._is_checked = envs, envs._goals, False
        self._frames_per_update = math.ceil(1 / envs._settings.updates_per_frame)

    def __call__(self, sample: Record, storage: Any) -> None:
        """In place, before the sample is normalised."""
        envs, goals, count = self._envs, self._goals, math.ceil(_RELABELLED * len(sample["index"]))
        if not self._is_checked:
            self._check(sample)
        now, following, reward, terminated = (
            sample[key][:count] for key in ("observation", _NEXT, _REWARD, _TERMINATED)
        )
        marks = (storage._arrays[key].reshape(-1) for key in (DONE, TRAJ_IDS))
        later = _later_rows(sample["index"][:count], envs.rng.random(count), *marks, ring_of(storage))
        for_its_goal = goals.apply("compute_terminated", following, now) if terminated.any() else False
        now[:, goals.desired] = following[:, goals.desired] = storage._arrays[_NEXT][later, goals.achieved]
        reward[:] = self._rewards(following, now)
        if (for_the_new := goals.apply("compute_terminated", following, now)) is not None:
            terminated[:] = (terminated & np.logical_not(for_its_goal)) | (
                for_the_new != 0
            )  # A crash stays one.
        # The normalisers must know these too: the env's own goals may all be alike, and never reached.
        if moments := envs._moments.get("observation"):
            moments.update(np.concatenate(envs._ranks.stack(now[: self._frames_per_update])))
        if envs._by_peak and envs._scaler:
            envs._scaler.allow_for(*map(envs._ranks.stack, (reward, terminated.astype(np.uint8))))

    def _rewards(self, following: np.ndarray, aiming: np.ndarray) -> np.ndarray:
        rewards = self._goals.apply("compute_reward", following, aiming).astype(np.float32)
        return rewards.clip(-1, 1) if self._envs._settings.clip_rewards else rewards

    def _check(self, sample: Record) -> None:
        self._is_checked, given = True, sample[_REWARD]
        computed = self._rewards(sample[_NEXT], sample["observation"])
        if len(differing := np.flatnonzero(~np.isclose(computed, given, 1e-3, 1e-4))):
            warnings.warn(
                f"The env's step paid {given[differing[0], 0]:g} where its compute_reward gives "
                f"{computed[differing[0], 0]:g}, so --her learns from two different rewards. Make them agree.",
                stacklevel=2,
            )


def _as_given(columns: np.ndarray, space: Any) -> np.ndarray:
    """Features as the values of their space. Choices are one-hot."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        ends = np.cumsum(getattr(space, "nvec", getattr(space, "n", 0)))
        columns = np.stack([part.argmax(1) for part in np.split(columns, ends[:-1], 1)], 1) + np.ravel(
            space.start
        )
    return columns.astype(space.dtype).reshape(len(columns), *space.shape)


@kernel
def _later_rows(
    rows: np.ndarray, uniform: np.ndarray, done: np.ndarray, ids: np.ndarray, ring: tuple[int, int, int, int]
) -> np.ndarray:
    """For each row, that row or a later one of its episode, all equally likely."""
    oldest, size, capacity, lanes = ring
    later = np.empty_like(rows)
    for i, row in enumerate(rows):
        stored_after, steps, at = (size - 1 - (row - oldest) % capacity) // lanes, 0, row
        while steps < min(stored_after, _FARTHEST_GOAL) and not done[at]:
            at = at + lanes if at + lanes < capacity else at + lanes - capacity
            if ids[at] != ids[row]:
                break
            steps += 1
        later[i] = (row + lanes * int(uniform[i] * (steps + 1))) % capacity
    return later
