"""Keeps a run's random draws apart from its caller's."""

import contextlib
from collections.abc import Iterator

from canter.core.process_streams import load_streams, save_streams, seed_process


@contextlib.contextmanager
def private_streams(seed: int | None = None) -> Iterator[None]:
    """Within the block the streams start from `seed`, if given. After it they are as they were before."""
    outer = save_streams()
    try:
        if seed is not None:
            seed_process(seed, python_label="python")
        yield
    finally:
        load_streams(outer)
