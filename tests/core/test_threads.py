import os
import subprocess
import sys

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


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "50000 100000"}, 1),
        ({"jobs/cpu.max": "350000 100000", "jobs/7/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_is_obeyed(tmp_path, monkeypatch, files, cores):
    for name, text in (files | {"memberships": "0::/jobs/7"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("canter.core.cgroups._ROOT", tmp_path)
    monkeypatch.setattr("canter.core.cgroups._MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert thread_count([4096, 4096], 4096) == cores


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU's OpenMP")
@pytest.mark.parametrize(
    "program", ["import canter; canter.train", "import canter.cli as c; c.main(['list', 'ppo'])"]
)
def test_torchs_waiting_threads_do_not_spin(program):
    variables = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    shown = subprocess.run(
        [sys.executable, "-c", program],
        env=variables | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
    )
    assert "GOMP_SPINCOUNT = '0'" in shown.stderr
