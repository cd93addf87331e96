"""A Gymnasium env as the stack of its wrappers."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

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


def all_layers(env: Any) -> list[Any]:
    """Also those behind an adapter that is no wrapper, as ManiSkill's vector env is."""
    stack = layers(env)
    held = _held_by(stack[-1])
    return (
        stack + all_layers(held)
        if isinstance(held, gymnasium.Env | VectorEnv) and held not in stack
        else stack
    )


def _held_by(adapter: Any) -> Any:
    own = getattr(adapter, "__dict__", {})
    return own.get("env", own.get("_env"))


def simulator_of(env: Any) -> Any:
    """The innermost env, also where an adapter that is no `Wrapper` holds it as `env`."""
    base = layers(env)[-1]
    held = _held_by(base)
    return simulator_of(held) if isinstance(held, gymnasium.Env) and held not in layers(env) else base
