"""An env as a network sees it."""

from typing import Any

import numpy as np

from canter.core import arrays, snapshot
from canter.core.errors import DivergedError, EnvOutputError
from canter.core.jit import kernel
from canter.core.record import Key, Record
from canter.core.specs import Binary, Bounded, Categorical, Composite, Unbounded
from canter.envs import Compose, EnvBase, TransformedEnv, VecNorm
from canter.envs.transforms.on_arrays import EpisodeTransform
from canter.training.spaces.features import OBSERVATION_CLIP, OBSERVATION_EPS
from canter.training.spaces.interface import Interface

_INDEX = np.dtype(np.int64)


class Prepare(EpisodeTransform):
    """Gives `Features` in place of observations, and takes a network's `Actions`, all as NumPy arrays.

    It stops at the first value that no network could learn from, and names its key and frame.
    """

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self._interface, self._features, self._actions = interface, interface.features, interface.actions
        specs = interface.observation_codec.spec.leaves()
        self._float_keys = [key for key, spec in specs.items() if spec.dtype.is_floating_point]
        # Plain containers, since setting an attribute of a module is slow.
        self._frames = [0]
        self._inner_step: Record = {}  # What the env gave last, which its own transforms may need back.
        self._stacks: Record = {}

    def _fit_to(self, env: EnvBase) -> None:
        rows, features, actions = env.batch_size, self._features, self._actions
        specs: dict[str, Any] = {
            key: Unbounded((*rows, *features.shapes[key]), dtype=features.dtypes[key])
            for key in features.keys
        }
        env._mask_keys, env._array_device = {}, None
        if self._interface.mask_key:
            specs["action_mask"] = Binary(
                actions.mask_size, (*rows, actions.mask_size), dtype=arrays.torch_dtype(bool)
            )
            env._mask_keys = {} if actions.in_parts else {"action": "action_mask"}
        env.device, env.observation_spec = None, Composite(specs, shape=rows)
        env.done_spec, env.state_spec = Composite(shape=rows), Composite(shape=rows)
        if actions.in_parts:
            env.action_spec = Unbounded((*rows, len(actions.counts) + actions.numbers))
        else:
            env.action_spec = (
                Categorical(actions.size, rows) if actions.discrete else Bounded(-1, 1, (*rows, actions.size))
            )

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        step = self._inner_step
        try:
            if step and 0 in mask.tobytes():
                env._restart_rows(step, mask)
            else:
                step.update(env._reset_rows(mask, {}))
        except EnvOutputError as error:
            raise self._with_frame(error) from error
        record = self._prepared(step, env)
        if stack := self._features.stack:
            for key, fresh in stack.started(record).items():
                self._stacks[key] = arrays.where_rows(mask, fresh, self._stacks.get(key, fresh))
        return record | self._stacks

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        step = self._inner_step
        self._require_finite_action(record["action"])
        actions = self._actions(record["action"])
        if self._interface.one_hot_action:
            actions = {
                key: np.eye(self._actions.size, dtype=np.int64)[index] for key, index in actions.items()
            }
        if env._array_device:
            actions = {key: arrays.like(action, step["done"]) for key, action in actions.items()}
        step |= actions
        try:
            step |= env._step_rows(step)
        except EnvOutputError as error:
            raise self._with_frame(error) from error
        outcome = self._prepared(step, env)
        if stack := self._features.stack:
            self._stacks.update(stack.shifted(self._stacks, outcome))
            outcome |= self._stacks
        reward = outcome["reward"] = self._finite("reward", arrays.to_host(step.pop("reward")))
        self._frames[0] += len(reward)
        return outcome

    def _require_finite_action(self, drawn: np.ndarray) -> None:
        if drawn.dtype.char == "f" and _first_non_finite(drawn) >= 0:
            raise DivergedError(
                f"The policy has diverged: at frame {self._frames[0] + 1:,} its action is not finite. A run "
                "keeps its last checkpoint. Try a lower --lr or --max-grad-norm, and check any --network."
            )

    def _finite(self, key: Key, array: np.ndarray) -> np.ndarray:
        """`array` as the network gets it: a float64 beyond float32's range is no number to it."""
        floats = array
        if array.dtype.char != "f":
            with np.errstate(over="ignore"):
                floats = array.astype(np.float32)
        if (place := _first_non_finite(floats if floats.ndim == 2 else floats.reshape(len(floats), -1))) >= 0:
            raise self._bad_value(key, array, place, "which is not finite")
        return floats

    def _prepared(self, step: Record, env: EnvBase) -> Record:
        if env._array_device:
            step = {key: arrays.to_host(array) for key, array in step.items()}
        for key in self._float_keys:
            self._finite(key, step[key])
        for key, counts in self._features.choices.items():
            indices = step[key] if step[key].dtype is _INDEX else arrays.exactly_as(step[key], _INDEX, key)
            if (place := _first_outside(indices.reshape(-1, len(counts)), counts)) >= 0:
                raise self._bad_value(
                    key, step[key], place, "counted from the space's start, which is outside it"
                )
        record = self._features(step)
        record["done"], record["terminated"], record["truncated"] = (
            step["done"],
            step["terminated"],
            step["truncated"],
        )
        return record

    def _with_frame(self, error: EnvOutputError) -> EnvOutputError:
        return EnvOutputError(f"At frame {self._frames[0] + 1:,}: {error}")

    def _bad_value(self, key: Key, array: np.ndarray, place: int, fault: str) -> EnvOutputError:
        row, *index = map(int, np.unravel_index(place, array.shape))
        where = f" at index {index}" if array[row].size > 1 else ""
        return EnvOutputError(
            f"At frame {self._frames[0] + row + 1:,}: the env gave {key!r} the value {array.flat[place]}{where}, "
            f"{fault}. Mend the env; `canter check` helps."
        )

    def get_extra_state(self) -> dict[str, Any]:
        records = {"step": self._inner_step, "stacks": self._stacks}
        return {"frames": self._frames[0]} | {name: snapshot.freeze_record(r) for name, r in records.items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._frames[0], self._stacks = state["frames"], snapshot.thaw_record(state.get("stacks", []))
        self._inner_step = snapshot.thaw_record(
            state["step"], self.parent._array_device if self.parent else None
        )


def prepared(env: EnvBase, interface: Any) -> TransformedEnv:
    return TransformedEnv(env, Compose(Prepare(interface)), auto_unwrap=False)


class Normalize(VecNorm):
    """Normalises `observation`, and keeps it as it was in `raw_observation`."""

    def __init__(self) -> None:
        super().__init__(["observation"], decay=1.0, eps=OBSERVATION_EPS, clip=OBSERVATION_CLIP)

    def _normalize(self, record: Record, new_rows: Any) -> Record:
        record["raw_observation"] = record["observation"]
        return super()._normalize(record, new_rows)


@kernel
def _first_non_finite(values: np.ndarray) -> int:
    rows, columns = values.shape
    for row in range(rows):
        for column in range(columns):
            if not np.isfinite(values[row, column]):
                return row * columns + column
    return -1


@kernel
def _first_outside(choices: np.ndarray, counts: np.ndarray) -> int:
    for row in range(len(choices)):
        for column in range(len(counts)):
            if not 0 <= choices[row, column] < counts[column]:
                return row * len(counts) + column
    return -1
