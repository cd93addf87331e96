"""How a batch's structure, which is saved as text, names a tensorclass."""

import functools
import sys
from typing import Any

from tensordict import is_tensorclass

from canter.core.errors import UsageError

_seen: dict[str, Any] = {}


def name_of(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    _seen[name] = kind
    return name


def class_named(name: str) -> Any:
    """Nothing is imported, since the name may come from a file."""
    if name not in _seen:
        module, _, path = name.partition(":")
        found = functools.reduce(
            lambda at, part: getattr(at, part, None), path.split("."), sys.modules.get(module)
        )
        if not (isinstance(found, type) and is_tensorclass(found)):
            raise UsageError(
                f"The buffer holds the tensorclass {path} of {module}. Import that module first."
            )
        _seen[name] = found
    return _seen[name]
