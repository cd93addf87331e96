"""What a name may make canter import and call when a run's files give it, and not the caller."""

import contextlib
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import logging
import os
import re
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
from torch import nn

from canter.core.errors import UsageError

_log = logging.getLogger(__name__)
# By role, what a library's function is called if it is meant for that. PettingZoo's have no annotations.
_USUAL_NAMES = {
    "env": r"(make_|create_|raw_|parallel_)?(env|game)",
    "network": r"(make|create)_(network|torso)",
    "wrapper": r"wrap(_\w+)?",
    "reward": r"(\w+_)?reward(_\w+)?",
}
_OTHER_FAMILIES = ("dm_control:", "pettingzoo:", "openspiel:")
_ID_ARGUMENTS = ("id", "env_id", "env_name")  # Of makers that hand an id on to Gymnasium.


class Recorded(str):
    """A name that `file` gives for its `role`: "algorithm", "env", "wrapper", "network" or "reward"."""

    role: str
    file: Path
    is_announced = False

    @classmethod
    def of(cls, name: str, role: str, file: Path) -> "Recorded":
        recorded = cls(name)
        recorded.role, recorded.file = role, file.absolute()
        return recorded

    def holds(self, path: str) -> bool:
        """Whether `path` came with the file. The Python that runs us did not, wherever it lies."""
        home = self.file.parent.parent if self.file.parent.match("seed-*") else self.file.parent
        places = Path(os.path.realpath(path)), Path(os.path.realpath(Path(path).parent), Path(path).name)
        python = Path(sys.prefix).resolve()
        is_pythons = python.is_relative_to(home.resolve()) and places[0].is_relative_to(python)
        return not is_pythons and any(place.is_relative_to(home.resolve()) for place in places)

    def refusal(self, module: str, fault: str) -> UsageError:
        return UsageError(
            f"{self.file} names {self} as its {self.role}, but {fault}. "
            f"If you trust the run, allow it with CANTER_TRUST={module} in the environment."
        )


def is_doubted(name: str, module: str) -> typing.TypeGuard[Recorded]:
    trusted = [each.partition(":")[0] for each in re.split(r"[\s,]+", os.environ.get("CANTER_TRUST", ""))]
    return isinstance(name, Recorded) and not any(f"{module}.".startswith(f"{each}.") for each in trusted)


def vet_module(name: str, module: str) -> None:
    """Refuse, before it runs, a module that came with the run or that is Python's own. Announce any other."""
    if is_doubted(name, module):
        _require_harmless(name, module)
    if isinstance(name, Recorded) and not name.is_announced:
        name.is_announced = True
        _log.info("Importing %s for the %s %s, as %s says.", module, name.role, name, name.file)


def _require_harmless(name: Recorded, module: str) -> None:
    parts = module.split(".")
    if parts[0] in sys.stdlib_module_names or "__main__" in parts[1:]:
        raise name.refusal(module, "that is a part of Python or a program, and no module for that")
    for count in range(1, len(parts) + 1):  # Finding a module runs the package above it, so that goes first.
        if (package := ".".join(parts[:count])) in sys.modules:
            continue
        spec = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()]) if count == 1 else None
        if not (spec and spec.origin):
            with contextlib.suppress(ImportError):
                spec = importlib.util.find_spec(package) or spec
        if spec is None:
            return
        if spec.origin and name.holds(spec.origin):
            raise name.refusal(module, f"that would run {spec.origin}, which came with it")
        if spec.origin and _is_pythons(spec.origin):
            raise name.refusal(module, "that is a part of Python")


def vet_callable(name: str, module: Any, path: str) -> None:
    """Refuse all but the user's own code, and what a library offers for the name's role."""
    if not is_doubted(name, module.__name__) or name.role == "algorithm":  # That is checked, and not called.
        return
    steps = [module]
    for attribute in path.split("."):
        steps.append(getattr(steps[-1], attribute))
    found = steps[-1]
    if _is_for(name.role, found, path):
        return
    # What the user's module has merely imported is not theirs. A partial of it is.
    if not all(map(_is_own, steps[:-1] if isinstance(found, functools.partial) else steps)):
        raise name.refusal(
            module.__name__, f"that is neither your own code nor known to be such a {name.role}"
        )


def vet_gymnasium_ids(env: Any, env_args: Mapping[str, Any]) -> None:
    """Gymnasium imports the module of an id such as `my_module:Walk-v0`."""
    if not isinstance(env, Recorded):
        return
    own = None if env.startswith(_OTHER_FAMILIES) else env.removeprefix("gym:")
    for text in (own, *(env_args.get(key) for key in _ID_ARGUMENTS)):
        if isinstance(text, str) and ":" in text:
            vet_module(env if text in env else Recorded.of(text, env.role, env.file), text.partition(":")[0])


def _is_for(role: str, found: Any, path: str) -> bool:
    from canter.envs import EnvBase

    made = found
    if inspect.isfunction(found):
        if re.fullmatch(_USUAL_NAMES[role], path):
            return True
        with contextlib.suppress(NameError, TypeError):
            made = typing.get_type_hints(found).get("return")
    if not inspect.isclass(made := typing.get_origin(made) or made):
        return role == "network" and isinstance(found, nn.Module)
    if role == "wrapper":
        return issubclass(made, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
    if role != "env":
        return role == "network" and issubclass(made, nn.Module)
    return issubclass(made, gymnasium.Env | gymnasium.vector.VectorEnv | EnvBase) or any(
        base.__module__.startswith(("pettingzoo.utils.env", "canter.search.game")) for base in made.__mro__
    )


def _is_own(thing: Any) -> bool:
    """Whether the user wrote it: it lies outside Python and its packages, or was installed from a checkout."""
    home = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    if not isinstance(home, str) or (top := home.partition(".")[0]) in (*sys.stdlib_module_names, "canter"):
        return False
    file = getattr(sys.modules.get(home), "__file__", None)
    if home == "__main__" or not file:
        return home == "__main__" or (inspect.ismodule(thing) and thing.__spec__ is None)
    if not _is_installed(file):
        return not _is_pythons(file)
    packages = map(importlib.metadata.distribution, importlib.metadata.packages_distributions().get(top, ()))
    return any(
        package.read_text("direct_url.json") and "conda" not in (package.read_text("INSTALLER") or "")
        for package in packages
    )


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _is_pythons(file: str) -> bool:
    return Path(file).is_relative_to(Path(os.__file__).parent) and not _is_installed(file)
