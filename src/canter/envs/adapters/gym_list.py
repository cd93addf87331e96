"""Steps a list of single Gymnasium envs as rows."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from canter.core import arrays, snapshot
from canter.core.errors import EnvOutputError, UsageError
from canter.core.record import Record
from canter.envs.adapters.spaces import SpaceCodec

# An episode is saved as its generator's state at the reset and its actions. Longer ones are not kept.
_LONGEST_REPLAY = 30_000


class GymList:
    """The simulator behind a `GymWrapper` of one env, or of the envs of a `SerialEnv`."""

    def __init__(self, envs: Sequence[gymnasium.Env], observations: SpaceCodec, actions: SpaceCodec) -> None:
        self.envs, self._observations, self._actions = list(envs), observations, actions
        self._latest: Sequence[Any] = [None] * len(envs)
        self._no_flags = np.zeros((len(envs), 1), bool)
        self._start_states: list[Any] = [None] * len(envs)
        self._action_logs: list[deque[Record]] = [deque(maxlen=_LONGEST_REPLAY) for _ in envs]

    def seed(self, seed: int) -> None:
        (env,) = self.envs
        self._latest = [env.reset(seed=seed)[0]]

    def reset(self, mask: np.ndarray, **options: Any) -> Record:
        latest = list(self._latest)
        for row in mask.nonzero()[0].tolist():
            self._start_states[row] = self.envs[row].np_random.bit_generator.state
            self._action_logs[row].clear()
            result = self.envs[row].reset(**options)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise EnvOutputError("A Gymnasium env's reset must return (observation, info).")
            latest[row] = fresh = result[0]
        self._latest = latest
        record = self._observations.encode([fresh if value is None else value for value in latest])
        record["done"] = record["terminated"] = record["truncated"] = self._no_flags
        return record

    def step(self, record: Record) -> Record:
        taken = {key: arrays.copy(record[key]) for key in self._actions.keys}
        actions = self._actions.decode(taken)
        results = []
        try:
            for row, env in enumerate(self.envs):
                results.append(env.step(actions[row]))
                self._action_logs[row].append(taken)
        except gymnasium.error.ResetNeeded as error:
            raise UsageError("Reset the env before its first step.") from error
        try:
            self._latest, rewards, terminated, truncated, _ = zip(*results, strict=False)
        except (TypeError, ValueError) as error:
            raise EnvOutputError(
                "A Gymnasium env's step must return (observation, reward, terminated, truncated, info)."
            ) from error
        outcome = self._observations.encode(self._latest)
        outcome["reward"] = _column(rewards, np.float32, "reward")
        try:
            ended = any(terminated) or any(truncated)
        except ValueError:  # A flag is an array, which `_column` reports.
            ended = True
        if ended:
            outcome["terminated"] = _column(terminated, bool, "terminated")
            outcome["truncated"] = _column(truncated, bool, "truncated")
            outcome["done"] = outcome["terminated"] | outcome["truncated"]
        else:
            outcome["done"] = outcome["terminated"] = outcome["truncated"] = self._no_flags
        return outcome

    def raw_observations(self) -> Sequence[Any]:
        return [value for value in self._latest if value is not None]

    def save(self) -> dict[str, Any]:
        return {"rows": [self._save_row(row) for row in range(len(self.envs))]}

    def load(self, state: Mapping[str, Any]) -> bool:
        """Replay the running episodes; False when one does not arrive at the saved observation."""
        if len(state["rows"]) != len(self.envs):
            raise UsageError(f"The state is that of {len(state['rows'])} envs, not of {len(self.envs)}.")
        return False not in [self._load_row(row, saved) for row, saved in enumerate(state["rows"])]

    def _save_row(self, row: int) -> dict[str, Any]:
        log = self._action_logs[row]
        saved = {
            "generator": snapshot.freeze(self.envs[row].np_random),
            "started": self._start_states[row] is not None,
        }
        if saved["started"] and len(log) < _LONGEST_REPLAY:
            keys = self._actions.keys if log else []
            actions = {key: np.stack([arrays.to_host(taken[key][row]) for taken in log]) for key in keys}
            saved["start"] = snapshot.freeze(self._start_states[row])
            saved["actions"] = snapshot.freeze_record(actions)
            saved["observation"] = snapshot.freeze_record(self._observations.encode([self._latest[row]]))
        return saved

    def _load_row(self, row: int, saved: Mapping[str, Any]) -> bool:
        restored = self._replay(row, saved) if "start" in saved else not saved["started"]
        snapshot.thaw(saved["generator"], self.envs[row].np_random)
        return restored

    def _replay(self, row: int, saved: Mapping[str, Any]) -> bool:
        env, log = self.envs[row], self._action_logs[row]
        env.np_random.bit_generator.state = snapshot.thaw(saved["start"])
        self.reset(np.arange(len(self.envs)) == row)
        latest, ended = list(self._latest), False
        actions = snapshot.thaw_record(saved["actions"])
        for time, action in enumerate(self._actions.decode(actions) if actions else ()):
            if ended:
                return False
            latest[row], _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated
            log.append(
                {
                    key: np.broadcast_to(array[time], (row + 1, *array.shape[1:]))
                    for key, array in actions.items()
                }
            )
        self._latest = latest
        reached, expected = (
            self._observations.encode([latest[row]]),
            snapshot.thaw_record(saved["observation"]),
        )
        return all(np.array_equal(reached[key], array) for key, array in expected.items())


def _column(values: Sequence[Any], dtype: Any, key: str) -> np.ndarray:
    """One number for each row, as `[rows, 1]`."""
    try:
        return np.array(values, dtype).reshape(len(values), 1)
    except (TypeError, ValueError):
        if all(np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf" for value in values):
            return np.array([np.ravel(value) for value in values], dtype)
    raise EnvOutputError(f"The env gave {key!r} as {values[0]!r}, which must be one number.")
