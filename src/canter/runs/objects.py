"""Tells apart the envs, networks and rewards that runs were given as Python objects, which they cannot store."""

import contextlib
import functools
import inspect
import os
import types
from collections.abc import Mapping
from typing import Any

import xxhash
from torch import nn

_MOST_LEVELS = 4


def fingerprint(thing: Any) -> str:
    """The name of the function or class, and a hash of the values that it carries, which may be secret."""
    inner = thing
    while isinstance(inner, functools.partial):
        inner = inner.func
    name = getattr(inner, "__name__", type(inner).__name__)
    if name == "<lambda>":
        name = f"lambda-{_hashed(_outline([inner.__code__, inner.__defaults__, inner.__kwdefaults__], 0))}"
    return f"{name} {_hashed(_outline(thing, 0))}"


def arguments_for(maker: Any, recorded: str | None, env_args: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's `env_args` that are meant for `maker`, given the fingerprint of the run's own, if it has one.

    Another function gets none. The same one gets all but those that the caller has now bound.
    """
    if (own := fingerprint(maker)) == recorded:
        return dict(env_args)
    if recorded and own.split()[0] != recorded.split()[0]:
        return {}
    bound = bound_arguments(maker)
    return {key: value for key, value in env_args.items() if key not in bound}


def bound_arguments(maker: Any) -> dict[str, Any]:
    """What a `functools.partial` has fixed, by name."""
    if not isinstance(maker, functools.partial):
        return {}
    bound = dict(maker.keywords)
    with contextlib.suppress(TypeError, ValueError):
        bound |= inspect.signature(maker.func).bind_partial(*maker.args).arguments
    return bound


def _outline(thing: Any, level: int) -> Any:
    """What of `thing` is the same in every process. Seeds are left out, since runs of one kind differ in them."""
    if thing is None or isinstance(thing, int | float | str | os.PathLike | nn.Module):
        return thing if not isinstance(thing, nn.Module) else str(thing).partition(" at 0x")[0]
    if inspect.isclass(thing) or inspect.ismodule(thing) or level == _MOST_LEVELS:
        return getattr(thing, "__name__", "")
    if isinstance(thing, Mapping):
        named = {
            key: value for key, value in thing.items() if isinstance(key, str) and "seed" not in key.lower()
        }
        return [(key, _outline(named[key], level + 1)) for key in sorted(named)]
    if isinstance(thing, list | tuple):
        return [_outline(part, level + 1) for part in thing]
    if isinstance(thing, types.CodeType):
        return [thing.co_names, _outline(thing.co_consts, level)]
    if isinstance(thing, functools.partial):
        return [_outline(part, level) for part in (thing.func, thing.args, thing.keywords)]
    if inspect.isfunction(thing):
        return [_outline(part, level) for part in (thing.__code__, _reached_by(thing))]
    if inspect.ismethod(thing):
        return [thing.__name__, _outline(thing.__self__, level)]
    if getattr(thing, "dtype", None) is not None:
        return str(thing)
    return [type(thing).__name__, _outline(getattr(thing, "__dict__", None), level + 1)]


def _reached_by(function: Any) -> dict[str, Any]:
    """Its defaults, the variables that it closes over, and the plain global values that it reads."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    reached = {name: parameter.default for name, parameter in parameters.items()}
    with contextlib.suppress(ValueError):  # A variable that is not yet set.
        outer = inspect.getclosurevars(function)
        plain = int | float | str | tuple | dict
        reached |= {name: value for name, value in outer.globals.items() if isinstance(value, plain)}
        reached |= outer.nonlocals
    return reached


def _hashed(outline: Any) -> str:
    return xxhash.xxh32_hexdigest(ascii(outline).encode())[:6]
