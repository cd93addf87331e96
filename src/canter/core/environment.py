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


def sleeping_threads() -> contextlib.AbstractContextManager[None]:
    """If torch is first imported within this block, its idle threads sleep.

    By default they spin, and on a busy machine they then take the cores from the thread that they wait for.
    """
    return default_variables({"OMP_WAIT_POLICY": "PASSIVE"})
