"""How many threads a network's products deserve, and holding the thread pools to that."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence

import threadpoolctl
import torch

from canter.core.errors import UsageError

# Multiply-adds in one product. Measured on two cores, a second thread starts to pay at twice this.
_WORK_PER_THREAD = 2_000_000


def thread_count(layer_sizes: Sequence[int], rows: int) -> int:
    """Threads for `rows` rows through layers of these widths, the input's first."""
    largest = max((rows * fan_in * width for fan_in, width in itertools.pairwise(layer_sizes)), default=0)
    return max(1, min(largest // _WORK_PER_THREAD, usable_cores()))


@contextlib.contextmanager
def limited_threads(blas: int, torch_threads: int) -> Iterator[None]:
    """Set the sizes of NumPy's BLAS pool and of torch's, and restore them afterwards.

    Idle threads of either spin against the other's, so give more than one thread to one pool only.
    """
    if blas < 1 or torch_threads < 1:
        raise UsageError(f"Thread counts must be at least 1, not {blas} and {torch_threads}.")
    before = torch.get_num_threads()
    try:
        with threadpoolctl.threadpool_limits(blas, user_api="blas"):
            torch.set_num_threads(torch_threads)
            yield
    finally:
        torch.set_num_threads(before)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
