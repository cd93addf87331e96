"""What tests of workers share. It loads no torch, so a worker that serves a `Probe` starts at once."""

import _thread
import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time

import psutil

from canter.core.pool import heartbeat


class Probe:
    def __init__(self, closing_mark=None):
        self.closing_mark = closing_mark

    def signal(self, number):
        return number + 1

    def run(self, function, *arguments):
        return function(*arguments)

    def keep(self, thing):
        self.kept = thing

    def use(self, function):
        return function(self.kept)

    def work(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            heartbeat()
            time.sleep(0.01)
        return "finished"

    def hold_the_gil(self):
        print("holding", flush=True)
        ctypes.PyDLL(None).sleep(100) if sys.platform == "linux" else time.sleep(100)

    def close(self):
        if self.closing_mark:
            self.closing_mark.touch()


@contextlib.contextmanager
def ctrl_c_after(seconds):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    timer = threading.Timer(seconds, _thread.interrupt_main)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def all_end(pids, seconds=10):
    deadline = time.monotonic() + seconds
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


def named_blocks(pid=None):
    """The blocks of shared memory that a process maps and that would outlive it. Only Linux lists them."""
    if sys.platform != "linux":
        return []
    with open(f"/proc/{pid or os.getpid()}/maps") as maps:
        return [line for line in maps if "/dev/shm/psm_" in line and "(deleted)" not in line]


def footprint(pids):
    """Each process's resident megabytes and open descriptors."""
    gc.collect()  # What earlier tests left would otherwise go at any time.
    processes = [psutil.Process(pid) for pid in (os.getpid(), *pids)]
    count = "num_handles" if sys.platform == "win32" else "num_fds"
    return [p.memory_info().rss / 1e6 for p in processes], [getattr(p, count)() for p in processes]
