"""Random steps of a `KernelEnv` as plain Python: to learn what its attributes hold, and to check its machine code."""

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.envs.kernel import rows
from canter.envs.kernel.forms import flat_numbers, place_of

STEPS = 100
_WIDEST_ACTION = 1e3


def tried(env: Any) -> tuple[Any, dict[str, list[Any]]]:
    """A copy of `env` after some steps, and the first value of each kind that its attributes took."""
    env, rng, is_over = copy.deepcopy(env), np.random.default_rng(0), True
    env.np_random = np.random.default_rng(1)
    seen: dict[str, dict[Any, Any]] = {}
    for _ in range(STEPS):
        for name, value in vars(env).items():
            if rows.is_state(value):
                kind = tuple((np.shape(part), np.result_type(part)) for _, part in rows.fields(name, value))
                seen.setdefault(name, {}).setdefault(kind, value)
        arrays = {name: value for name, value in vars(env).items() if isinstance(value, np.ndarray)}
        pairs = [
            (a, b) for a, b in itertools.combinations(arrays, 2) if np.shares_memory(arrays[a], arrays[b])
        ]
        before = [arrays[name].tobytes() for name, _ in pairs]
        is_over = not env.reset() if is_over else any(env.step(legal_action(env, rng))[2:4])
        for (name, other), contents in zip(pairs, before, strict=True):
            if arrays[name].tobytes() != contents:
                raise UsageError(
                    f"{type(env).__name__}.{name} and .{other} are one array from one step to the next, and it is "
                    "changed in place. A compiled copy keeps them apart: assign a copy(), or use one name."
                )
    return env, {name: list(values.values()) for name, values in seen.items()}


def legal_action(env: Any, rng: np.random.Generator) -> np.ndarray:
    acted = env._forms[1]
    if not acted.is_whole:
        bounds = (
            np.clip(bound, -_WIDEST_ACTION, _WIDEST_ACTION) for bound in (acted.space.low, acted.space.high)
        )
        return np.asarray(rng.uniform(*bounds))
    counts = (acted.high - acted.low + 1).astype(np.int64)
    if not (options := option_count(env)):
        return (acted.low + rng.integers(counts)).reshape(acted.space.shape)
    scores = np.split(masks_of(env) + rng.random(options), counts.cumsum()[:-1])
    return (acted.low + [each.argmax() for each in scores]).reshape(acted.space.shape)


def option_count(env: Any) -> int:
    """The flags in its mask, or 0 if it has none."""
    acted = env._forms[1]
    return int((acted.high - acted.low + 1).sum()) if acted.is_whole and hasattr(env, "action_masks") else 0


def masks_of(env: Any) -> np.ndarray:
    if len(masks := flat_numbers(env.action_masks())) != option_count(env):
        raise UsageError(
            f"{place_of(env.action_masks)} gave {len(masks)} flags for {option_count(env)} options."
        )
    return masks != 0


def require_same(
    kernel: Callable[..., Any], in_python: Mapping[Any, Any], compiled: Mapping[Any, Any]
) -> None:
    for name, expected in in_python.items():
        found = compiled[name]
        if found.tobytes() != expected.tobytes() and not np.allclose(
            found, expected, 1e-4, 1e-5, equal_nan=True
        ):
            raise UsageError(
                f"Compiled, {place_of(kernel)} gives the {name} {found}, and as plain Python {expected}. "
                "Compiled integers have 64 bits, and an array keeps its dtype: see that nothing overflows or rounds."
            )
