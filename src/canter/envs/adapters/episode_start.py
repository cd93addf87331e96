"""All that decides how a single Gymnasium env's next episode goes, apart from its actions."""

import sys
from typing import Any

import numpy as np


def capture(env: Any) -> dict[str, Any]:
    """The state of the env's generators, as plain values."""
    base = env.unwrapped
    start = {"generator": base.np_random.bit_generator.state}
    if is_atari(base):
        start["emulator"] = np.frombuffer(base.clone_state(include_rng=True).serialize(), np.uint8)
    if isinstance(legacy := getattr(base, "random_state", None), np.random.RandomState):
        start["random_state"] = legacy.get_state(legacy=False)
    return start


def restore(env: Any, start: dict[str, Any]) -> None:
    base = env.unwrapped
    base.np_random.bit_generator.state = start["generator"]
    if "emulator" in start:
        base.restore_state(sys.modules["ale_py"].ALEState(start["emulator"].tobytes()))
    if "random_state" in start:
        base.random_state.set_state(start["random_state"])


def is_atari(base: Any) -> bool:
    module = sys.modules.get("ale_py.env")
    return module is not None and isinstance(base, module.AtariEnv)
