"""Finds and calls the user's code, named as `module:callable`."""

import contextlib
import importlib
import operator
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from canter.core.errors import UsageError, suggest
from canter.sources.trust import is_doubted, vet_callable, vet_module


class WrongFamilyError(UsageError):
    """ENV names something for another `algorithm` than those that act in one env."""

    def __init__(self, message: str, algorithm: str = "") -> None:
        super().__init__(message)
        self.algorithm = algorithm


def wrong_family(what: str, algorithm: str) -> WrongFamilyError:
    return WrongFamilyError(f"{what}, which `canter train {algorithm}` learns.", algorithm)


def is_import_path(name: str) -> bool:
    module, colon, attribute = name.partition(":")
    return bool(colon) and all(part.isidentifier() for part in (*module.split("."), *attribute.split(".")))


def import_callable(path: str) -> Callable[..., Any]:
    """The callable at `module:name`. The module may lie in the working directory."""
    if not is_import_path(path):
        raise UsageError(f"{path!r} is not of the form module:callable, such as my_module:make.")
    module_name, _, name = path.partition(":")
    module = import_module(module_name, path)
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"{module_name} has no {name!r}.{suggest(name, dir(module))}") from None
    if not callable(found):
        raise UsageError(f"{path} is a {type(found).__name__}. Name a function or a class.")
    vet_callable(path, module, name)
    return found


def import_module(module_name: str, path: str) -> Any:
    """The module that `path` names before its colon. It may lie in the working directory."""
    if module_name.endswith(".py"):
        raise UsageError(
            f"Name the module without .py: {module_name.removesuffix('.py')}:{path.rpartition(':')[2]}."
        )
    # In a run's folder, any later import could otherwise find a file that came with the run.
    in_the_run = is_doubted(path, module_name) and path.holds(os.getcwd())
    if not in_the_run and os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        with users_code(f"Importing {module_name}"):
            vet_module(path, module_name)
            return importlib.import_module(module_name)
    except UsageError as error:
        missing = getattr(error.__cause__, "name", None)
        if isinstance(error.__cause__, ModuleNotFoundError) and f"{module_name}.".startswith(f"{missing}."):
            raise UsageError(
                f"There is no module {module_name!r}. Run from its folder, or install it."
            ) from None
        raise


@contextlib.contextmanager
def users_code(action: str) -> Iterator[None]:
    """Report a failure inside the block as a mistake of the user's, with the line that raised it."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{action} raised {describe_error(error)}") from error


def describe_error(error: Exception) -> str:
    """Its class, its message and the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{'' if isinstance(error, SyntaxError) else place}"


def came_from_users_env(error: Exception) -> bool:
    """Whether the last thing that canter called before `error` was a method of an env that is not its own."""
    from canter.envs import EnvBase

    called = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_ours = frame.f_globals.get("__name__", "").startswith("canter.")
        called = None if is_ours else called or frame
    owner = called and called.f_locals.get("self")
    is_env = isinstance(owner, gymnasium.Env | gymnasium.vector.VectorEnv | EnvBase)
    return is_env or is_team_env(owner) or is_game(owner)


def is_team_env(thing: Any) -> bool:
    return any(base.__module__.startswith("pettingzoo.") for base in type(thing).__mro__)


def is_game(thing: Any) -> bool:
    return any(base.__module__.startswith("canter.search.") for base in type(thing).__mro__)
