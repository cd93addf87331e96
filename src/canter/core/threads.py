"""How many threads a network's products deserve, and holding the thread pools to that."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence

import threadpoolctl
import torch

from canter.core.cgroups import core_quotas

# Multiply-adds in one product. Measured on two cores, a second thread starts to pay at twice this.
_WORK_PER_THREAD = 2_000_000


def thread_count(layer_sizes: Sequence[int], rows: int) -> int:
    """Threads for `rows` rows through layers of these widths, the input's first."""
    largest = max((rows * fan_in * width for fan_in, width in itertools.pairwise(layer_sizes)), default=0)
    return max(1, min(largest // _WORK_PER_THREAD, usable_cores()))


@contextlib.contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Give torch that many threads and NumPy's BLAS one, since idle threads of two pools spin against each other."""
    before = torch.get_num_threads()
    try:
        with threadpoolctl.threadpool_limits(1, user_api="blas"):
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(before)


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if it has a quota of time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([cores, *core_quotas()])))
