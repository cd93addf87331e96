"""The settings that a run takes from that of `--init-from`, unless the user gives them."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from canter.core.errors import UsageError
from canter.core.options import options_of
from canter.runs.catalogue import algorithm_class, built_in_ancestor
from canter.runs.config import RunConfig
from canter.sources.base import PYTHON_OBJECT
from canter.training import Dataset, Envs

_OF_INPUTS = "frame_stack", "normalize_observations", "network", "recurrent", "memory_size"
_OF_THE_ACTOR = "hidden", "activation", "dueling"
_OF_CRITICS = "num_critics", "bins", "value_limit", "normalize_rewards", "normalize_rewards_by"
_FIRST_EPSILON = 0.1  # A policy that is taken over need not begin at random.


def acts_in_one_env(kind: Any) -> bool:
    return kind.Experience in (Envs, Dataset)


def is_same_algorithm(one: Any, other: Any) -> bool:
    """A subclass counts as the algorithm of canter's that it extends."""
    return len({built_in_ancestor(kind) or kind.__qualname__ for kind in (one, other)}) == 1


def inherited_inputs(origin: RunConfig | None, kind: Any) -> dict[str, Any]:
    """Those that say what the networks read, which are known before the env is opened."""
    return _taken(origin, kind, _OF_INPUTS)


def inherited_settings(origin: RunConfig | None, kind: Any, source: Any) -> dict[str, Any]:
    if origin is None or not (inherited := inherited_inputs(origin, kind)):
        return {}
    theirs = algorithm_class(origin.algorithm)
    if is_same_algorithm(kind, theirs):
        return inherited | _taken(origin, kind, _OF_THE_ACTOR + _OF_CRITICS)
    if "initial_epsilon" in options_of(kind.Settings):
        inherited["initial_epsilon"] = _FIRST_EPSILON
    ours = kind.Settings(**source.defaults(kind.Settings))
    with contextlib.suppress(UsageError):  # Planning says which algorithms fit the env.
        if _kind_of_actor(kind, ours, source) == _kind_of_actor(theirs, origin.settings, source):
            plain = {"dueling": False} if hasattr(ours, "dueling") else {}
            return inherited | plain | _taken(origin, kind, _OF_THE_ACTOR)
    is_wider = sum(origin.settings.hidden) > sum(ours.hidden)  # A narrower actor might not learn its actions.
    return inherited | _taken(origin, kind, ["hidden"] * is_wider)


def _taken(origin: RunConfig | None, kind: Any, names: Iterable[str]) -> dict[str, Any]:
    if origin is None or not (acts_in_one_env(kind) and acts_in_one_env(algorithm_class(origin.algorithm))):
        return {}
    theirs, ours = vars(origin.settings), options_of(kind.Settings)
    return {
        name: theirs[name]
        for name in names
        if name in ours and theirs.get(name, PYTHON_OBJECT) != PYTHON_OBJECT
    }


def _kind_of_actor(kind: Any, settings: Any, source: Any) -> tuple[type, bool]:
    plain = replace(settings, device="cpu", network=None)
    actor = kind.make_actor(plain, replace(source.interface, by_key=False))
    return type(actor.head), actor._rms_norm
