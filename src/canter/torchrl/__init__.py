"""TorchRL's module paths. `python -m canter.torchrl script.py ARGS` runs an unchanged TorchRL program."""

from typing import Any

from canter.torchrl.importer import serve as _serve

_root = _serve(__name__)


def __getattr__(name: str) -> Any:
    return getattr(_root, name)
