"""Where a transform finds its keys: in an env's specs, and in stored data."""

from collections.abc import Iterator, Sequence
from typing import Any

from tensordict import TensorDictBase

from canter.core.errors import UsageError, suggest
from canter.core.record import Key, as_key, as_keys, next_key
from canter.envs.base import EnvBase

OUTPUTS, INPUTS = ("observation", "reward", "done"), ("action", "state")


def key_pairs(in_keys: Any, out_keys: Any) -> tuple[list[Key], list[Key]]:
    """Both as lists of one length; `out_keys` default to `in_keys`."""
    sources = [] if in_keys is None else as_keys(in_keys)
    targets = list(sources) if out_keys is None else as_keys(out_keys)
    if sources and len(sources) != len(targets):
        raise UsageError(f"Give one output key for each input key: got {sources} and {targets}.")
    return sources, targets


def live_key_pairs(transform: Any) -> Iterator[tuple[Key, Key]]:
    """The transform's keys in an env, where a key stands for its twin under `next` as well."""
    for source, target in zip(transform.in_keys, transform.out_keys, strict=True):
        if source[0] != "next":
            yield source, target
        elif (plain := as_key(source[1:])) not in transform.in_keys:
            raise UsageError(f"In an env, {type(transform).__name__} takes {plain!r} in place of {source!r}.")


def stored_key_pairs(transform: Any, data: TensorDictBase) -> Iterator[tuple[Key, Key]]:
    """The transform's keys in stored data, where a reward is found under `next`."""
    for source, target in zip(transform.in_keys, transform.out_keys, strict=True):
        if source in data:
            yield source, target
        elif next_key(source) not in data:
            require_keys(transform, [source], list(data.keys(True, True)))
        elif next_key(source) not in transform.in_keys:
            yield next_key(source), next_key(target)


def require_keys(transform: Any, keys: Sequence[Key], known: Sequence[Key]) -> None:
    for key in keys:
        if key not in known:
            hint = suggest(str(key), map(str, known))
            raise UsageError(f"{type(transform).__name__} reads {key!r}, but there are only {known}.{hint}")


def spec_keys(env: EnvBase, kinds: Sequence[str], leaves_only: bool = True) -> list[Key]:
    return [key for kind in kinds for key in getattr(env, f"full_{kind}_spec").keys(True, leaves_only)]


def find_spec(transform: Any, env: EnvBase, key: Key, kinds: Sequence[str]) -> tuple[str, Any]:
    """The first of `kinds` that has `key`, and its spec."""
    require_keys(transform, [key], spec_keys(env, kinds, leaves_only=False))
    groups = ((kind, getattr(env, f"full_{kind}_spec")) for kind in kinds)
    return next((kind, group[key]) for kind, group in groups if key in group)


def put_spec(env: EnvBase, kind: str, key: Key, spec: Any) -> None:
    """Set one spec of `env`, or remove it when `spec` is None."""
    group = getattr(env, f"full_{kind}_spec")
    if spec is None:
        del group[key]
    else:
        group[key] = spec
    setattr(env, f"full_{kind}_spec", group)
