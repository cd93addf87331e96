"""All that decides how a single Gymnasium env's next episode goes, apart from its actions."""

import random
import sys
from typing import Any

import numpy as np
import torch

from canter.core import snapshot
from canter.envs.adapters.lasting_state import offered, offers_state
from canter.envs.adapters.stacks import foreign_layers

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def capture(env: Any, foreign: dict[int, Any], started: bool = True) -> dict[str, Any]:
    """The state of the env's generators, and what its `foreign` layers offer once it has `started`, as plain values."""
    base = env.unwrapped
    generator = base.np_random
    start: dict[str, Any] = {}
    if isinstance(generator, np.random.Generator):
        start["generator"] = generator.bit_generator.state
    if is_atari(base):
        start["emulator"] = np.frombuffer(base.clone_state(include_rng=True).serialize(), np.uint8)
    if isinstance(legacy := getattr(base, "random_state", None), np.random.RandomState):
        start["random_state"] = legacy.get_state(legacy=False)
    for height, layer in foreign.items():
        for name, value in vars(layer).items():
            is_generator = isinstance(value, _GENERATORS) or type(value) is torch.Generator
            if is_generator and not (value is generator and "generator" in start):
                start.setdefault("own generators", []).append((height, name, _state_of(value)))
        if started and offers_state(layer) and (state := offered(layer)):
            start.setdefault("offered", []).append((height, state))
    return start


def restore(env: Any, start: dict[str, Any]) -> None:
    base, foreign = env.unwrapped, foreign_layers(env)
    for height, state in start.get("offered", ()):
        if offers_state(foreign.get(height)):
            foreign[height].load_state_dict(snapshot.thaw(state))
    if "generator" in start:
        base.np_random.bit_generator.state = start["generator"]
    if "emulator" in start:
        base.restore_state(sys.modules["ale_py"].ALEState(start["emulator"].tobytes()))
    if "random_state" in start:
        base.random_state.set_state(start["random_state"])
    for height, name, state in start.get("own generators", ()):
        _set_state(getattr(foreign.get(height), name, None), state)


def is_atari(base: Any) -> bool:
    module = sys.modules.get("ale_py.env")
    return module is not None and isinstance(base, module.AtariEnv)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    return (
        generator.get_state(legacy=False)
        if isinstance(generator, np.random.RandomState)
        else generator.get_state()
    )


def _set_state(generator: Any, state: Any) -> None:
    if generator is None or state is None:
        return
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
