import functools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from canter.core import shared
from canter.core.errors import EnvOutputError, MissingExtraError, UsageError
from canter.core.pool import WorkerError, WorkerPool
from canter.core.shared import SharedRecord, copy_into, layout_of
from tests.processes import Probe, all_end, ctrl_c_after, named_blocks

ROOT = Path(__file__).parents[2]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

# Functions that are sent to workers are lambdas, which go by value: workers never import this file.


@pytest.fixture(scope="module")
def pool():
    pool = WorkerPool([Probe, Probe])
    yield pool
    pool.close()


def script(folder, source, **options):
    path = folder / "script.py"
    path.write_text("from canter.core.pool import WorkerPool\nfrom tests.processes import Probe\n" + source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, path], env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes, **options
    )


def test_numbers_lambdas_and_large_messages_cross(pool):
    for number in range(300):
        pool.signal(1, number)
        assert pool.receive(1) == number + 1
    large = os.urandom(3_000_000)
    assert pool.call_each("run", lambda data: (data[::-1], -1), large) == [(large[::-1], -1)] * 2


def test_workers_have_one_thread_and_load_no_torch(pool):
    seen = pool.call(0, "run", lambda: (os.environ["OPENBLAS_NUM_THREADS"], "torch" in sys.modules))
    assert seen == ("1", False)


def test_idle_workers_and_a_waiting_parent_use_no_processor(pool):
    before = time.thread_time(), pool.call(1, "run", time.process_time)
    pool.call(0, "run", time.sleep, 0.6)
    assert np.subtract((time.thread_time(), pool.call(1, "run", time.process_time)), before).max() < 0.15


def test_the_first_result_is_received_and_a_new_request_abandons_a_job(pool):
    pool.send(0, "work", 1000)
    pool.send(1, "work", 0)
    assert pool.receive_first([0, 1]) == (1, "finished")
    assert pool.call(0, "run", lambda: "next") == "next"


def test_after_an_interrupt_the_late_reply_is_dropped(pool):
    pool.send(0, "run", lambda: time.sleep(0.8) or "late" * 500_000)
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.1):
        pool.receive(0)
    assert pool.call(0, "run", len, "next" * 500_000) == 2_000_000


def test_a_shared_record_is_seen_by_both_sides_and_has_no_name(pool):
    record = {"a": np.arange(6.0).reshape(2, 3), ("b", "c"): np.ones(2, bool), "empty": np.ones((2, 0))}
    with SharedRecord.offered(layout_of(record)) as block:
        pool.call(0, "keep", block)
    assert named_blocks() == named_blocks(pool.pids[0]) == []
    assert copy_into(block.arrays, record)
    pool.call(0, "use", lambda kept: kept.arrays["a"].__imul__(2) is None)
    view = block.arrays["a"][1]
    del block
    assert view.tolist() == [6, 8, 10]


@pytest.mark.parametrize("other", [{"a": np.ones(1)}, {"a": np.ones(2, int)}, {"b": np.ones(2)}, {}])
def test_a_record_that_does_not_fit_is_not_copied(other):
    arrays = {"a": np.zeros(2)}
    assert not copy_into(arrays, other)
    assert not arrays["a"].any()


def test_a_block_is_lent_while_any_view_of_it_lives():
    with SharedRecord.offered(layout_of({"a": np.zeros(4)})) as block:
        view = block.lend()["a"][2:].reshape(2, 1)
    assert block.is_lent
    del view
    assert not block.is_lent


def test_too_little_shared_memory_is_explained(monkeypatch):
    monkeypatch.setattr(shared, "free_bytes", lambda: 1e6)
    with pytest.raises(UsageError, match=r"8\.0 MB more .* --shm-size"):
        SharedRecord.offered(layout_of({"a": np.empty(10**6)})).__enter__()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: 1 / 0, r"(?s)Worker 1 raised ZeroDivisionError.*Traceback.*in <lambda>"),
        (lambda: sys.exit(3), "Worker 1 died with exit code 3"),
        pytest.param(
            lambda: os.kill(os.getpid(), 9), r"Worker 1 died with exit code -9 \(SIGKILL", marks=posix
        ),
    ],
)
def test_a_failure_is_raised_even_while_another_worker_is_awaited(job, message):
    pool = WorkerPool([Probe, Probe])
    pool.send(0, "work", 1000)
    pool.send(1, "run", job)
    with pytest.raises(WorkerError, match=message):
        pool.receive(0)
    assert all_end(pool.pids, 0)
    with pytest.raises(WorkerError, match="have been stopped"):
        pool.signal(0, 0)


def test_a_failure_while_starting_stops_every_worker(tmp_path):
    def note_pid():
        (tmp_path / str(os.getpid())).touch()

    def fail():
        while not any(tmp_path.iterdir()):
            time.sleep(0.01)
        raise OSError("no licence")

    with pytest.raises(WorkerError, match="Worker 1 raised OSError: no licence"):
        WorkerPool([note_pid, fail])
    assert all_end([int(path.name) for path in tmp_path.iterdir()], 0)


@pytest.mark.parametrize(
    ("kind", "arguments"), [(EnvOutputError, ["Bad key."]), (MissingExtraError, ["X", "y"])]
)
def test_a_usage_error_keeps_its_class_and_stays_short(kind, arguments):
    def fail():
        raise kind(*arguments)

    with pytest.raises(kind) as caught:
        WorkerPool([fail])
    assert isinstance(caught.value, WorkerError)
    assert str(caught.value) == f"In worker 0: {kind(*arguments)}"
    assert "in fail" in caught.value.__notes__[0]


def test_what_cannot_be_pickled_is_explained():
    with pytest.raises(UsageError, match=r"cannot be sent.*lock"):
        WorkerPool([functools.partial(Probe, threading.Lock())])


@pytest.mark.parametrize("wait", [lambda pool: pool.receive(0), lambda pool: pool.receive_first([0])])
def test_a_stuck_worker_times_out_but_a_busy_one_does_not(wait):
    pool = WorkerPool([Probe], timeout=1)
    pool.send(0, "work", 1.4)
    assert "finished" in wait(pool)
    pool.send(0, "run", time.sleep, 1000)
    with pytest.raises(WorkerError, match=r"Worker 0 is stuck.* 1 seconds"):
        wait(pool)
    assert all_end(pool.pids, 0)


@posix
def test_sending_to_a_stopped_worker_times_out():
    pool = WorkerPool([Probe], timeout=0.5)
    os.kill(pool.pids[0], signal.SIGSTOP)
    with pytest.raises(WorkerError, match="stuck"):
        pool.send(0, "keep", bytes(20_000_000))


def test_closing_keeps_one_deadline_for_all_stuck_workers(monkeypatch):
    pool = WorkerPool([Probe] * 3)
    waits, process_class = [], type(pool._workers[0].process)
    join = process_class.join
    monkeypatch.setattr(
        process_class, "join", lambda self, wait=None: waits.append(wait or 0) or join(self, wait)
    )
    for worker in range(3):
        pool.send(worker, "run", time.sleep, 1000)
    pool.close(0.3)
    assert sum(waits) <= 0.31
    assert all_end(pool.pids, 0)


def test_a_dropped_pool_closes_its_objects(tmp_path):
    pids = WorkerPool([functools.partial(Probe, tmp_path / "closed")]).pids
    assert all_end(pids, 0)
    assert (tmp_path / "closed").exists()


def test_a_worker_can_have_workers():
    pool = WorkerPool([Probe])
    assert pool.call(0, "run", lambda: WorkerPool([Probe]).call(0, "signal", 1)) == 2
    pool.close()


def test_a_script_that_forgets_to_close_ends_cleanly(tmp_path):
    mark = tmp_path / "closed"
    source = f"""import pathlib
if __name__ == "__main__":
    pool = WorkerPool([lambda: Probe(pathlib.Path({str(mark)!r}))])"""
    process = script(tmp_path, source)
    assert (*process.communicate(), process.returncode, mark.exists()) == ("", "", 0, True)


def test_a_missing_main_guard_is_explained_once(tmp_path):
    _, errors = script(tmp_path, "WorkerPool([Probe, Probe])").communicate()
    assert errors.count("Traceback") == 1
    assert 'under `if __name__ == "__main__":`' in errors


def test_a_script_can_be_piped_in():
    source = "from canter.core.pool import WorkerPool\nprint(WorkerPool([lambda: 'a']).call(0, 'upper'))"
    assert subprocess.run([sys.executable, "-"], input=source, capture_output=True, text=True).stdout == "A\n"


def test_no_worker_outlives_a_killed_parent(tmp_path):
    source = """if __name__ == "__main__":
    pool = WorkerPool([Probe] * 3)
    print(*pool.pids, flush=True)
    pool.send(0, "work", 100)
    pool.call(1, "hold_the_gil")"""
    with script(tmp_path, source) as process:
        pids = [int(pid) for pid in process.stdout.readline().split()]
        assert process.stdout.readline() == "holding\n"
        process.kill()
        assert all_end(pids)


@posix
def test_ctrl_c_reaches_the_parent_alone(tmp_path):
    source = """if __name__ == "__main__":
    pool = WorkerPool([Probe] * 2)
    pool.send(0, "work", 100)
    try:
        print("ready", flush=True)
        pool.receive(0)
    except KeyboardInterrupt:
        print(pool.call_each("signal", 1))"""
    process = script(
        tmp_path, source, start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    assert process.stdout.readline() == "ready\n"
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate() == ("[2, 2]\n", "")
