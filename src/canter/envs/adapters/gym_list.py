"""Steps a list of single Gymnasium envs as rows."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from canter.core import arrays, snapshot
from canter.core.errors import EnvOutputError, UsageError
from canter.core.record import Record
from canter.core.seeding import checked_seed, derive_seed
from canter.core.spaces import SpaceCodec
from canter.envs.adapters import episode_start, lasting_state
from canter.envs.adapters.changes import Backlog, Change
from canter.envs.adapters.infos import EndedInfos
from canter.envs.adapters.stacks import foreign_layers

# An episode is saved as its start and its actions. Longer ones are not kept.
_LONGEST_REPLAY = 30_000
_LONGEST_ATARI_REPLAY = 108_001  # ALE's own limit, in single frames.

OLD_GYM = "Shimmy's GymV21CompatibilityV0 adapts an env that was written for the old Gym."


class GymList:
    """The simulator behind a `GymWrapper` of one env, of a plain sync vector env, or of a `SerialEnv`'s envs."""

    def __init__(
        self,
        envs: Sequence[gymnasium.Env],
        observations: SpaceCodec,
        actions: SpaceCodec,
        reward_dtype: Any = np.float32,
    ) -> None:
        self.envs, self._observations, self._actions = list(envs), observations, actions
        self._latest: list[Any] = [None] * len(envs)
        self._foreign = [foreign_layers(env) for env in envs]
        self._reward_column = np.zeros((len(envs), 1), reward_dtype)
        self._rewards = self._reward_column[:, 0]
        self._no_flags = np.zeros((len(envs), 1), bool)
        self._starts: list[dict[str, Any] | None] = [None] * len(envs)
        longest = _LONGEST_ATARI_REPLAY if episode_start.is_atari(envs[0].unwrapped) else _LONGEST_REPLAY
        self._action_logs: list[deque[Record]] = [deque(maxlen=longest) for _ in envs]
        self.infos = EndedInfos(len(envs))
        # For each env: the steps of its episode at which a change fell, and the `draws` of a `Backlog`.
        self._change_times: list[list[int]] = [[] for _ in envs]
        self._change_draws: list[dict[int, Any]] = [{} for _ in envs]
        self._changes_made = 0
        self.missed: Sequence[Change] = ()  # `load` makes them, each at its time.

    def change(self, change: Change) -> list[Any]:
        results = []
        for row, env in enumerate(self.envs):
            before = self._generator_state(row)
            self._change_times[row].append(len(self._action_logs[row]))
            results.append(change(env))
            if before != self._generator_state(row):
                self._change_draws[row][self._changes_made] = before
        self._changes_made += 1
        return results

    def _generator_state(self, row: int) -> Any:
        generator = self.envs[row].unwrapped.np_random
        is_plain = isinstance(generator, np.random.Generator) and isinstance(
            generator.bit_generator, np.random.PCG64
        )
        return generator.bit_generator.state if is_plain else None

    def seed(self, seed: int, static_seed: bool = False) -> int:
        *seeds, following = row_seeds(seed, len(self.envs) + 1, static_seed)
        for row, own in enumerate(seeds):
            self._reset_row(row, {"seed": own})
        return following

    def reset(self, mask: np.ndarray, seed: int | None = None, **arguments: Any) -> Record:
        seeds = None if seed is None else row_seeds(seed, len(self.envs))
        for row in mask.nonzero()[0].tolist():
            fresh = self._reset_row(row, {**arguments, "seed": seeds[row]} if seeds else arguments)
        record = self._observations.encode([fresh if value is None else value for value in self._latest])
        record["done"] = record["terminated"] = record["truncated"] = self._no_flags
        return record

    def _reset_row(self, row: int, arguments: dict[str, Any]) -> Any:
        self._starts[row] = {**self._capture(row), "arguments": arguments}
        self._action_logs[row].clear()
        self._change_times[row] = []
        result = self.envs[row].reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise EnvOutputError(f"A Gymnasium env's reset must return (observation, info). {OLD_GYM}")
        self._latest[row] = result[0]
        return result[0]

    def _capture(self, row: int) -> dict[str, Any]:
        return episode_start.capture(self.envs[row], self._foreign[row], self._latest[row] is not None)

    def step(self, record: Record) -> Record:
        taken = {}
        for key in self._actions.keys:
            taken[key] = arrays.copy(record[key])
        actions, envs, logs = self._actions.decode(taken), self.envs, self._action_logs
        latest, rewards = self._latest, self._rewards
        terminated = truncated = done = self._no_flags
        for row, env in enumerate(envs):
            try:
                result = env.step(actions[row])
            except gymnasium.error.ResetNeeded as error:
                raise UsageError("Reset the env before its first step.") from error
            logs[row].append(taken)
            try:
                latest[row], rewards[row], is_terminated, is_truncated, _ = result
                if not (is_terminated or is_truncated):
                    continue
            except (TypeError, ValueError, RuntimeError):
                latest[row], rewards[row], is_terminated, is_truncated = _as_numbers(result)
            if done is self._no_flags:
                terminated, truncated, done = np.zeros((3, len(envs), 1), bool)
            terminated[row], truncated[row] = bool(is_terminated), bool(is_truncated)
            done[row] = bool(is_terminated or is_truncated)
            if is_terminated or is_truncated:
                self.infos.add(row, result[4])
        outcome = self._observations.view(latest)
        outcome["reward"], outcome["terminated"] = self._reward_column, terminated
        outcome["truncated"], outcome["done"] = truncated, done
        return outcome

    def raw_observations(self) -> Sequence[Any]:
        return [value for value in self._latest if value is not None]

    def save(self) -> dict[str, Any]:
        return {"rows": [self._save_row(row) for row in range(len(self.envs))]}

    def load(self, state: Mapping[str, Any]) -> bool:
        """Replay the running episodes; False when one does not arrive at the saved observation."""
        if len(state.get("rows", ())) != len(self.envs):
            raise UsageError(f"The state is not that of {len(self.envs)} Gymnasium envs like these.")
        lost: set[str] = set()
        restored = all([self._load_row(row, saved, lost) for row, saved in enumerate(state["rows"])])  # noqa: C419
        self._changes_made, self.missed = len(self.missed), ()
        if restored:
            lasting_state.warn_of_loss(lost)
        return restored

    def _save_row(self, row: int) -> dict[str, Any]:
        log, start = self._action_logs[row], self._starts[row]
        saved = {"now": snapshot.freeze(self._capture(row)), "started": start is not None}
        saved["lasting"] = lasting_state.save(self.envs[row])
        if self._changes_made:
            saved["changes"] = snapshot.freeze((self._change_times[row], self._change_draws[row]))
        if log and not lasting_state.has_normalizers(self.envs[row]):
            saved["reward"] = float(self._rewards[row])
        if start is None or len(log) == log.maxlen:
            return saved
        try:
            saved["start"] = snapshot.freeze(start)
        except snapshot.OpaqueStateError:  # The reset was given options that cannot be saved.
            return saved
        keys = self._actions.keys if log else []
        actions = {key: np.stack([arrays.to_host(taken[key][row]) for taken in log]) for key in keys}
        saved["actions"] = snapshot.freeze_record(actions)
        saved["observation"] = snapshot.freeze_record(self._observations.encode([self._latest[row]]))
        return saved

    def _load_row(self, row: int, saved: Mapping[str, Any], lost: set[str]) -> bool:
        """`lost` gains the names of what differs from the saved env although the episode was replayed."""
        self._starts[row] = None
        times, draws = snapshot.thaw(saved["changes"]) if "changes" in saved else ([], {})
        backlog = Backlog(self.envs[row], self.missed, times, draws)
        restored = self._replay(row, saved, backlog) if "start" in saved else not saved["started"]
        backlog.catch_up(np.inf)
        self._change_times[row], self._change_draws[row] = times, draws
        episode_start.restore(self.envs[row], snapshot.thaw(saved["now"]))
        if "lasting" in saved:
            lost.update(lasting_state.load(self.envs[row], saved["lasting"]))
        if "reward" in saved and saved["reward"] != self._rewards[row]:
            lost.add("reward")
        return restored

    def _replay(self, row: int, saved: Mapping[str, Any], backlog: Backlog) -> bool:
        """Replaying also restores wrappers, and what a simulator's own snapshot omits (ALE's sticky action)."""
        env, log, start = self.envs[row], self._action_logs[row], snapshot.thaw(saved["start"])
        backlog.catch_up(-1)
        episode_start.restore(env, start)
        observation, ended = self._reset_row(row, start["arguments"]), False
        actions = snapshot.thaw_record(saved["actions"])
        for time, action in enumerate(self._actions.decode(actions) if actions else ()):
            if ended:
                return False
            backlog.catch_up(time)
            observation, self._rewards[row], terminated, truncated = _as_numbers(env.step(action))
            ended = terminated or truncated
            log.append(
                {
                    key: np.broadcast_to(array[time], (row + 1, *array.shape[1:]))
                    for key, array in actions.items()
                }
            )
        self._latest = [*self._latest[:row], observation, *self._latest[row + 1 :]]
        reached, expected = (
            self._observations.encode([observation]),
            snapshot.thaw_record(saved["observation"]),
        )
        return all(np.array_equal(reached.get(key, ()), array) for key, array in expected.items())


def row_seeds(seed: int, count: int, static_seed: bool = False) -> list[int]:
    """Unrelated seeds that start with `seed`: the same that a `SerialEnv` gives its envs."""
    seeds = [checked_seed(seed)]
    while len(seeds) < count:
        seeds.append(seeds[0] if static_seed else derive_seed(seeds[-1], "next env"))
    return seeds


def _as_numbers(result: Any) -> tuple[Any, Any, Any, Any]:
    """The first four parts of a step whose reward or flags are arrays of one number."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise EnvOutputError(
            f"A Gymnasium env's step must return (observation, reward, terminated, truncated, info). {OLD_GYM}"
        )
    parts = zip(result[1:4], (np.float64, bool, bool), ("reward", "terminated", "truncated"), strict=True)
    reward, terminated, truncated = (
        column([arrays.to_host(value)], dtype, key).item() for value, dtype, key in parts
    )
    return result[0], reward, terminated, truncated


def column(values: Sequence[Any], dtype: Any, key: str) -> np.ndarray:
    """One number for each row, as `[rows, 1]`."""
    try:
        return np.array(values, dtype).reshape(len(values), 1)
    except (TypeError, ValueError):
        if all(np.size(value) == 1 and np.asarray(value).dtype.kind in "biuf" for value in values):
            return np.array([np.ravel(value) for value in values], dtype)
    raise EnvOutputError(f"The env gave {key!r} as {values[0]!r}, which must be one number.")
