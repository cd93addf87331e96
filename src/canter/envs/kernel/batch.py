"""Compiled copies of a `KernelEnv`, as one canter env."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.core import arrays, routine, snapshot
from canter.core.addresses import address, callable_at
from canter.core.errors import UsageError
from canter.core.record import Record
from canter.core.spaces import SpaceCodec
from canter.core.specs import Binary, Composite
from canter.envs.adapters.changes import Change, Refusal
from canter.envs.base import EnvBase
from canter.envs.kernel import machine, rows, trial
from canter.envs.kernel.translation import Translation

_MASK = "action_mask"


class KernelBatch(EnvBase):
    """One row for each of `envs`, which start with its attributes. The objects themselves do not change."""

    def __init__(self, envs: Sequence[Any]) -> None:
        count, self._env = len(envs), envs[0]
        super().__init__(batch_size=[count])
        env = self._env
        self._codecs = (
            SpaceCodec(env.observation_space, "observation", True),
            SpaceCodec(env.action_space, "action", True),
        )
        observed, acted = env._forms
        self._options, self._first_action = trial.option_count(env), acted.start.reshape(acted.space.shape)
        masks = {_MASK: Binary(self._options, dtype=arrays.torch_dtype(bool))} if self._options else {}
        self.observation_spec = Composite({**self._codecs[0].spec.leaves(), **masks}).expand(count)
        self.action_spec = self._codecs[1].spec.expand(count)
        self._mask_keys = {"action": _MASK} if masks and not env.action_space.shape else {}
        specs = self.observation_spec.leaves() | self.full_reward_spec.leaves() | self.full_done_spec.leaves()
        self._outputs: Record = {key: spec.zero().numpy() for key, spec in specs.items()}
        self._action: Record = {"action": self.action_spec.zero().numpy()}
        self._resetting = np.zeros((count, 1), bool)
        self._scratch = np.zeros(len(observed.low) + len(acted.low))
        self._compile(envs)
        self._compare_with_python()
        for row, own in enumerate(envs):
            if row and own is envs[row - 1]:
                self._rows[row] = self._rows[row - 1]
            else:
                self._rows[row] = 0
                self._layout.write(self._rows[row], own)
        self._set_seed(int(self._action_generator().integers(2**62)))

    def _compile(self, envs: Sequence[Any]) -> None:
        env, (observed, acted) = self._env, self._env._forms
        tried, seen = trial.tried(env)
        translation = Translation(tried)
        kernels = translation.kernels(has_masks=self._options > 0)
        self._constants = {path: each for path, each in translation.constants.items() if not callable(each)}
        for each in set(envs):
            self._require_same_constants(each)
        self._layout = rows.Layout(
            type(env).__name__, {name: seen.get(name) or [value] for name, value in translation.state.items()}
        )
        if translation.rebound or self._layout.flags:
            translation = Translation(tried, translation.rebound, self._layout.flags)
            kernels = translation.kernels(has_masks=self._options > 0)
        self._rows = np.zeros(len(envs) + 1, self._layout.dtype)  # The last: a row before its step.
        observation, action = self._outputs[self._codecs[0].keys[0]], self._action["action"]
        constants = {
            "ROW": self._layout.machine_dtype,
            "OBSERVED": observed[1:],
            "ACTED": acted[1:],
            "OBSERVATION_DTYPE": observation.dtype,
            "ACTION_DTYPE": (action.dtype, np.dtype(np.int64 if acted.is_whole else np.float64)),
            "ACTION_SHAPE": acted.space.shape,
            "OPTIONS": self._options,
        }
        fingerprint = (
            translation.fingerprint,
            self._layout.dtype.descr,
            [_text(each) for each in constants.values()],
        )
        self._machine_code = machine.compiled(kernels | constants, fingerprint, translation.files)
        self._advance = callable_at(self._machine_code.address)
        places = self._outputs | {"rows": self._rows, "resetting": self._resetting, "scratch": self._scratch}
        places |= {
            "action": action,
            "observation": observation,
            "mask": self._outputs.get(_MASK, self._scratch),
        }
        words = [
            len(envs),
            env.max_episode_steps or 0,
            *(address(places[name]) for name in machine.TABLE[2:]),
        ]
        self._table = np.array([*words, *rows.stream_functions(), 0], np.int64)

    def _require_same_constants(self, env: Any) -> None:
        for path, value in self._constants.items():
            if np.any(operator.attrgetter(path)(env) != value):
                raise UsageError(
                    f"The copies of {type(env).__name__} differ in {path}. Make that a number or an array."
                )

    def _compare_with_python(self) -> None:
        """Some steps of the first row both ways, each from the same state."""
        env, rng, resets, action = self._env, np.random.default_rng(0), True, self._action["action"]
        self._layout.write(self._rows[0], env)
        self._set_seed(0)
        self._table[0], self._resetting[0] = 1, True
        for _ in range(trial.STEPS // 2):
            before, results = self._rows[0].copy(), []
            if not resets:
                action[0] = trial.legal_action(self._layout.in_python(before, env), rng) - self._first_action
            for advance in functools.partial(self._in_python, 0), self._run:
                self._rows[0] = before
                advance(resets)
                state = {f"attribute {name}": self._rows[name] for name in self._layout.names[2:]}
                results.append({name: array[0].copy() for name, array in (state | self._outputs).items()})
            trial.require_same((env.reset if resets else env.step).kernel, *results)
            resets = bool(self._outputs["done"][0, 0])
        self._table[0] = len(self._resetting)

    def _reset_rows(self, mask: np.ndarray, given: Record) -> Record:  # type: ignore[override]
        self._resetting[:, 0] = mask
        self._run(resets=True)
        return {key: array for key, array in self._outputs.items() if key != "reward"}

    def _step_rows(self, record: Record) -> Record:
        action, place = arrays.to_host(record["action"]), self._action["action"]
        if action.shape != place.shape or not np.can_cast(action.dtype, place.dtype, "same_kind"):
            raise UsageError(
                f"The env takes {self.action_spec}, not {action.dtype} of shape {list(action.shape)}."
            )
        place[...] = action
        self._run(resets=False)
        return dict(self._outputs)

    def _instruction(self, resets: bool) -> routine.Instruction:
        """Resets the rows that `_resetting` marks, or steps all by `_action`, and fills `_outputs`."""
        call = self._machine_code.address, address(self._table), 0, resets, 0, 0
        return routine.native(call, lambda: self._run(resets, int(self._table[15])), self)

    def _run(self, resets: bool, failed: int = 0) -> None:
        failed = failed or self._advance(self._table.ctypes.data, 0, resets, 0, 0)
        while failed:
            self._rows[failed - 1] = self._rows[self._table[0]]
            self._in_python(failed - 1, resets)
            failed = self._advance(self._table.ctypes.data, failed, resets, 0, 0)

    def _in_python(self, row: int, resets: bool) -> None:
        """Where the machine code fails, this raises the user's own error, with its line. Or else it does the work."""
        env, outputs = self._layout.in_python(self._rows[row], self._env), self._outputs
        if resets:
            observation, terminated, truncated = env.reset()[0], False, False
        else:
            action = self._action["action"][row] + self._first_action
            observation, outputs["reward"][row], terminated, truncated, _ = env.step(action)
        key = self._codecs[0].keys[0]
        outputs[key][row] = self._codecs[0].encode([observation])[key][0]
        outputs["terminated"][row], outputs["truncated"][row] = terminated, truncated
        outputs["done"][row] = terminated or truncated
        if self._options:
            outputs[_MASK][row] = trial.masks_of(env)
        self._keep(row, env)

    def _keep(self, row: int, env: Any) -> None:
        self._layout.write(self._rows[row], env)
        self._rows["_elapsed"][row] = env._elapsed
        self._rows["_stream"][row] = rows.stream_of(env.np_random.bit_generator)

    def _change(self, change: Change) -> list[Any]:
        results = []
        for row in range(self._batch_rows):
            results.append(change(env := self._layout.in_python(self._rows[row], self._env)))
            if isinstance(results[-1], Refusal) and type(env).__module__.startswith("canter."):
                return [
                    Refusal(f"{results[-1].message} It is canter's twin: gym:ID names Gymnasium's own env.")
                ]
            try:
                self._require_same_constants(env)
                self._keep(row, env)
            except UsageError as error:
                return [Refusal(f"{change.name} cannot reach the compiled env. {error}")]
        self._env, self._table[1] = env, env.max_episode_steps or 0  # With what no kernel reads.
        return results

    def _set_seed(self, seed: Any) -> None:
        self._rows["_stream"] = rows.fresh_streams(seed, len(self._rows))

    def _save_state(self) -> dict[str, Any]:
        return {"attributes": {name: snapshot.freeze(self._rows[name][:-1]) for name in self._layout.names}}

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        saved = {name: snapshot.thaw(frozen) for name, frozen in state["attributes"].items()}
        if "_stream" not in saved:  # Run format 1 has one generator for all rows.
            saved["_stream"] = rows.fresh_streams(saved["rng"], len(self._resetting))
        fitting = [
            name
            for name in self._layout.names
            if np.shape(saved.get(name, ())) == self._rows[name][:-1].shape
        ]
        for name in fitting:
            self._rows[name][:-1] = saved[name]
        return len(fitting) == len(self._layout.names)

    def __reduce__(self) -> Any:
        """Machine code and addresses cannot be copied, so a copy compiles its own."""
        return KernelBatch, ([self._env] * len(self._resetting),), self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)


def _text(constant: Any) -> Any:
    if isinstance(constant, tuple):
        return [_text(each) for each in constant]
    return constant.tobytes() if isinstance(constant, np.ndarray) else repr(constant)
