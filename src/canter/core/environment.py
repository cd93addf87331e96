"""Environment variables that other libraries read as they start."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def default_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Within the block, the variables that the user has not set have these values."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
