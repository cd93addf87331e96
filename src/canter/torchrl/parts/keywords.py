"""TorchRL's keywords that canter's own classes do not take."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from canter.core.errors import UsageError


def remaining(
    owner: str, given: Mapping[str, Any], no_effect: Collection[str], fixed: Mapping[str, Any]
) -> dict[str, Any]:
    """`given`, less the keywords that have `no_effect` and those that have the value to which they are `fixed`."""
    for name in given.keys() & fixed.keys():
        if given[name] is not None and (fixed[name] is None or given[name] != fixed[name]):
            shown = reprlib.repr(given[name])
            raise UsageError(
                f"canter's {owner} does not implement {name}={shown}, only {fixed[name]!r}. Leave it out."
            )
    return {name: value for name, value in given.items() if name not in no_effect and name not in fixed}


class Keywords:
    """Comes before one of canter's classes, and takes TorchRL's further keywords off its arguments."""

    _no_effect: ClassVar[Collection[str]] = ()  # They only choose how TorchRL goes about it.
    _fixed: ClassVar[Mapping[str, Any]] = {}  # Any other value would change results, and is refused.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **remaining(type(self).__name__, kwargs, self._no_effect, self._fixed))
