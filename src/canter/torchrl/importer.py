"""Makes the table's paths importable under a package's name."""

import difflib
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from canter.torchrl.table import HOMES, INSTEAD, SUBMODULES

_TORCHRL_VERSION = "0.15.0+canter"
_OWN_FILES = ("__main__", "importer", "parts", "table")


def serve(root: str) -> ModuleType:
    """Let `root.envs` and the other paths be imported, and return the module that stands for `root` itself."""
    finder = _Finder(root)
    sys.meta_path.insert(0, finder)
    module = ModuleType(root)
    module.__spec__ = ModuleSpec(root, finder, is_package=True)
    vars(module).update(__path__=[], __version__=_TORCHRL_VERSION)
    finder.exec_module(module)
    return module


class _Finder(MetaPathFinder, Loader):
    def __init__(self, root: str) -> None:
        self._root = root

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith(f"{self._root}."):
            return None
        inner = self._path_of(fullname)
        parent, _, name = inner.rpartition(".")
        if name in _submodules(parent):
            return ModuleSpec(fullname, self, is_package=True)
        if self._root == __package__ and inner.partition(".")[0] in _OWN_FILES:
            return None
        # `from module import name` ends here too, once the module has said that it lacks the name.
        raise ModuleNotFoundError(_lacking(parent, name))

    def exec_module(self, module: ModuleType) -> None:
        path = self._path_of(module.__name__)

        def find(name: str) -> Any:
            if name == "__all__":
                return _names(path)
            if name in _submodules(path):
                return importlib.import_module(f"{module.__name__}.{name}")
            if name.startswith("__"):
                raise AttributeError(name)
            for home in map(importlib.import_module, HOMES[path.partition(".")[0]]):
                if name in home.__all__:
                    setattr(module, name, found := getattr(home, name))
                    return found
            raise AttributeError(_lacking(path, name))

        vars(module).update(__getattr__=find, __dir__=lambda: [*_names(path), *_submodules(path)])

    def _path_of(self, fullname: str) -> str:
        return fullname[len(self._root) + 1 :]


def _submodules(path: str) -> list[str]:
    return SUBMODULES.get(path, "").split()


def _names(path: str) -> list[str]:
    homes = map(importlib.import_module, HOMES[path.partition(".")[0]])
    return sorted({name for home in homes for name in home.__all__})


def _lacking(path: str, name: str) -> str:
    where = ".".join(filter(None, ["torchrl", path]))
    if name in INSTEAD:
        nearest = INSTEAD[name]
    elif elsewhere := [package for package in HOMES if name in _names(package)]:
        nearest = f"torchrl.{elsewhere[-1]}.{name}"
    else:
        known = {each.lower(): each for each in (*_names(path), *_submodules(path))}
        nearest = known[difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]]
    return (
        f"canter does not have {where}.{name}. The nearest that it has is {nearest}. "
        'The page "Coming from TorchRL" of its manual lists what is missing.'
    )
