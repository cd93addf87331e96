import os

import pytest
import threadpoolctl
import torch

from canter.core.threads import limited_threads, thread_count


def pool_sizes():
    pools = threadpoolctl.threadpool_info()
    return [pool["num_threads"] for pool in pools if pool["user_api"] == "blas"], torch.get_num_threads()


def test_thread_count_grows_with_the_work_up_to_theusable_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    assert thread_count([4, 64, 64, 2], 256) == thread_count([3, 256, 256, 1], 1) == 1
    assert 1 < thread_count([3, 256, 256, 1], 256) <= 6
    assert thread_count([3, 2048, 2048, 1], 4096) == 6


def test_pools_are_set_and_then_restored_even_after_an_error():
    before = pool_sizes()
    with limited_threads(2):
        outer = pool_sizes()
        assert outer == ([1] * len(before[0]), 2)
        with pytest.raises(KeyError), limited_threads(1):
            raise KeyError
        assert pool_sizes() == outer
    assert pool_sizes() == before
