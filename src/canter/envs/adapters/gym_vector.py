"""Steps a Gymnasium vector env so that every row is a true transition, whatever its autoreset mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.core import arrays, snapshot
from canter.core.errors import EnvOutputError, UsageError
from canter.core.record import FLAGS, Record
from canter.core.seeding import derive_seed
from canter.core.spaces import SpaceCodec
from canter.envs.adapters.changes import Change, Refusal
from canter.envs.adapters.gym_list import column, row_seeds
from canter.envs.adapters.infos import EndedInfos
from canter.envs.adapters.stacks import layers
from canter.envs.adapters.vector_kinds import USE_SYNC, kind_of


class GymVector:
    """The simulator behind a `GymWrapper` of a vector env.

    With next-step or disabled autoreset, a row that ended is reset through `reset_mask` before its next step,
    so the env's own autoreset never runs. With same-step autoreset, the last observation comes from `final_obs`,
    and the first one is kept until the row's reset is asked for.
    """

    def __init__(self, env: VectorEnv, observations: SpaceCodec, actions: SpaceCodec) -> None:
        self.kind, self._observations, self._actions = kind_of(env), observations, actions
        self._rows = env.num_envs
        self._no_flags = np.zeros((self._rows, 1), bool)
        self._latest: Record = {}  # What the env itself last observed; empty before the first reset.
        self._ended = np.zeros(self._rows, bool)
        self._seed: int | None = None
        self._calls = 0  # Steps and resets since seeding.
        self.infos = EndedInfos(self._rows)

    def change(self, change: Change) -> list[Any]:
        base = layers(self.kind.env)[-1]
        if isinstance(base, SyncVectorEnv):
            return [change(env) for env in base.envs]
        if not isinstance(base, AsyncVectorEnv):
            return [change(self.kind.env)]
        if not all(base.call("has_wrapper_attr", change.name)):
            return [Refusal(f"The envs of {base} have no {change.name!r}.")]
        value = snapshot.thaw(change.frozen)
        if change.is_call:
            return list(base.call(change.name, *value[0], **value[1]))
        base.set_attr(change.name, [value] * self._rows)
        return [None] * self._rows

    def seed(self, seed: int, static_seed: bool = False) -> int:
        *seeds, following = row_seeds(seed, self._rows + 1, static_seed)
        self.kind.seed(seeds)
        self._latest, self._ended, self._seed, self._calls = {}, np.zeros(self._rows, bool), seed, 0
        return following

    def reset(self, mask: np.ndarray, seed: int | None = None, options: Any = None) -> Record:
        if seed is not None and not mask.all():
            raise UsageError(
                "A vector env is seeded as a whole: reset all of its rows, or leave out the seed."
            )
        if seed is not None:
            self.seed(seed)
        restarted = self._ended & (self.kind.mode is AutoresetMode.SAME_STEP and not options)
        pending = mask & ~restarted if self._latest else np.ones(self._rows, bool)
        if pending.all():
            self._latest = self._observations.encode_batch(self.kind.reset_all(dict(options or {})))
        elif pending.any():
            self._reset_some(pending, dict(options or {}))
        self._ended, self._calls = self._ended & ~mask, self._calls + 1
        return self._latest | dict.fromkeys(FLAGS, self._no_flags)

    def _reset_some(self, mask: np.ndarray, options: dict[str, Any]) -> None:
        fresh = self._observations.encode_batch(self.kind.reset_some(mask, options))
        latest = arrays.copy_record(self._latest)
        for key, array in fresh.items():
            whole = len(array) == self._rows  # envpool returns the masked rows alone.
            if whole and self.kind.unproven and not np.array_equal(array[~mask], latest[key][~mask], True):
                raise UsageError(
                    f"{self.kind.env} changed rows that reset_mask told it to leave, so its episodes cannot "
                    f"restart one by one. {USE_SYNC}"
                )
            latest[key][mask] = array[mask] if whole else array
        self._latest = latest

    def step(self, record: Record) -> Record:
        if not self._latest:
            raise UsageError("Reset the env before its first step.")
        if arrays.any_true(self._ended):
            raise UsageError(
                f"The rows {self._ended.nonzero()[0].tolist()} have ended. Reset them before the next step, "
                "or use step_and_maybe_reset."
            )
        observation, reward, terminated, truncated, info = self.kind.step(self._actions.decode_batch(record))
        self._latest = self._observations.encode_batch(observation)
        terminated, truncated = column(terminated, bool, "terminated"), column(truncated, bool, "truncated")
        done = terminated | truncated
        self._ended, self._calls = done[:, 0], self._calls + 1
        self.infos.add_of_batch(self._ended, info)
        restarted = self.kind.mode is AutoresetMode.SAME_STEP and arrays.any_true(done)
        outcome = self._with_last_observations(info) if restarted else dict(self._latest)
        outcome["reward"] = column(reward, np.float32, "reward")
        outcome["done"], outcome["terminated"], outcome["truncated"] = done, terminated, truncated
        return outcome

    def _with_last_observations(self, info: Any) -> Record:
        rows = self._ended.nonzero()[0].tolist()
        try:
            last = [
                info[row]["final_obs"] if isinstance(info, list) else info["final_obs"][row] for row in rows
            ]
        except KeyError as error:
            raise EnvOutputError(
                f"{self.kind.env} resets in the same step, but gave no info['final_obs'] when an episode ended."
            ) from error
        outcome = arrays.copy_record(self._latest)
        for key, array in self._observations.encode(last).items():
            outcome[key][rows] = array
        return outcome

    def raw_observations(self) -> Sequence[Any]:
        return ()  # A vector env has cast them already.

    def save(self) -> dict[str, Any]:
        return {"seed": self._seed, "calls": self._calls}

    def load(self, state: Mapping[str, Any]) -> bool:
        """Running episodes are out of reach. Those to come get streams that the saved run has not used."""
        if "calls" not in state:
            raise UsageError("The state is not that of a vector env like this one.")
        seed, calls = state["seed"], state["calls"]
        if seed is not None:
            self.seed(derive_seed(seed, f"after {calls} calls") if calls else seed)
        self._latest, self._calls = {}, min(calls, 1)
        return not calls
