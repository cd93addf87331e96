"""From an algorithm's name to its class, and back."""

import inspect
import sys
import weakref
from typing import Any

from canter import algorithms
from canter.core.errors import UsageError, suggest
from canter.core.options import flag, options_of
from canter.sources.user_code import import_callable
from canter.training import Algorithm, Dataset, Envs, EnvSettings, OfflineSettings, RunSettings

_SETTINGS = {Envs: EnvSettings, Dataset: OfflineSettings}  # The least that each needs.
# Words that `train` and config.toml use themselves.
_TAKEN = "algorithm env out config seeds callback progress json format objects versions".split()
# The classes that `train` was handed, so that this process can load their runs even if it cannot import them.
_handed: weakref.WeakValueDictionary[str, type[Algorithm]] = weakref.WeakValueDictionary()


def algorithm_class(name: str) -> Any:
    """One of canter's, or the user's `module:Class`."""
    if name in algorithms._BUILT_IN:
        return getattr(algorithms, algorithms._BUILT_IN[name][0])
    module, colon, path = str(name).partition(":")
    if not colon:
        names = [algorithms._AUTO, *algorithms._BUILT_IN]
        raise UsageError(
            f"There is no algorithm {name!r}.{suggest(str(name), names)} The algorithms are "
            f"{', '.join(names)}, or your own as module:Class."
        )
    if name in _handed:
        return _handed[name]
    if "<locals>" in path or (module == "__main__" and not hasattr(sys.modules[module], path)):
        raise UsageError(
            f"This run's algorithm, {path}, was defined where it cannot be imported. Move the class into a "
            "module, and name it as module:Class in the run's config.toml."
        )
    return _checked(import_callable(name))


def algorithm_name(algorithm: Any) -> str:
    """The name that a run records for a name or a class."""
    if isinstance(algorithm, str):
        return algorithm
    if not (name := built_in_name(_checked(algorithm))):
        _handed[name := f"{algorithm.__module__}:{algorithm.__qualname__}"] = algorithm
    return name


def built_in_name(kind: type) -> str | None:
    package, _, name = kind.__module__.rpartition(".")
    return name if package == algorithms.__name__ else None


def built_in_ancestor(kind: type) -> str | None:
    """The name of the algorithm of canter's that `kind` is, or extends."""
    return next(filter(None, map(built_in_name, kind.__mro__)), None)


def fitting_algorithms(actions: str, offline: bool = False) -> list[str]:
    kinds = {name: algorithm_class(name) for name in algorithms._BUILT_IN}
    wanted = Dataset if offline else Envs
    return [name for name, kind in kinds.items() if kind.Experience is wanted and actions in kind.actions]


def require_fit(name: str, actions: str, offline: bool) -> None:
    """Refuse an algorithm that cannot learn from this env, or from this dataset."""
    kind = algorithm_class(name)
    if offline and kind.Experience is not Dataset:
        problem = f"{name} must act in an env, so it cannot learn from a dataset. These can"
    elif kind.Experience is Dataset and not offline:
        problem = (
            f"{name} learns from a dataset: name a .csv, .parquet or .npz file, or minari:ID, which "
            "`canter eval RUN --record ID` writes. These learn in this env"
        )
    elif actions not in kind.actions:
        problem = f"{name} cannot take this env's {actions} actions. These can"
    else:
        return
    remedy = " Or give its action space bounds." * (
        actions == "unbounded continuous" and "continuous" in kind.actions
    )
    raise UsageError(f"{problem}: {', '.join(fitting_algorithms(actions, offline))}.{remedy}")


def _checked(kind: Any) -> Any:
    if not (inspect.isclass(kind) and issubclass(kind, Algorithm)):
        raise UsageError(f"An algorithm is a name or a subclass of canter.training.Algorithm, not {kind!r}.")
    if inspect.isabstract(kind):
        raise UsageError(f"{kind.__name__} needs a method {min(kind.__abstractmethods__)}.")
    base = _SETTINGS.get(kind.Experience, RunSettings)
    if not (inspect.isclass(kind.Settings) and issubclass(kind.Settings, base)):
        raise UsageError(f"{kind.__name__}.Settings must be a subclass of canter.training.{base.__name__}.")
    options = options_of(kind.Settings)
    for option in options.values():  # What a run records, it must be able to read.
        option.read(option.default)
    for name in options.keys() & _TAKEN:
        raise UsageError(
            f"{flag(name)} is canter's own, so {kind.__name__} must call that setting something else."
        )
    return kind
