"""A Gymnasium env as the stack of its wrappers."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorWrapper

_FAMILIAR_PACKAGES = ("gymnasium.", "ale_py.", "pettingzoo.", "mpe2.", "canter.")


def layers(env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the env itself."""
    stack = [env]
    while isinstance(stack[-1], gymnasium.Wrapper | VectorWrapper):
        stack.append(stack[-1].env)
    return stack


def foreign_layers(env: Any) -> dict[int, Any]:
    """The layers that may do anything, as no familiar package wrote them, by their height in the stack."""
    stack = enumerate(reversed(layers(env)))
    return {
        height: layer for height, layer in stack if not type(layer).__module__.startswith(_FAMILIAR_PACKAGES)
    }


def simulator_of(env: Any) -> Any:
    """The innermost env, also where an adapter that is no `Wrapper` holds it as `env`."""
    base = layers(env)[-1]
    held = vars(base).get("env", vars(base).get("_env"))
    return simulator_of(held) if isinstance(held, gymnasium.Env) and held not in layers(env) else base
