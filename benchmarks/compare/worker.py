"""One side's process. It answers each line of JSON, `[method, *arguments]`, with one.

It is run as a script, so that PYTHONPATH alone decides which `canter` and which `benchmarks` it gets.
"""

import contextlib
import faulthandler
import gc
import importlib
import importlib.util
import json
import os
import sys
import time
import timeit
import traceback
from collections.abc import Iterator
from pathlib import Path

_SECONDS_FOR_A_ROW = 900
_SCHEDULER = os.open("/proc/self/schedstat", os.O_RDONLY) if os.path.exists("/proc/self/schedstat") else None


def clock() -> float:
    """Wall time, less what Linux says that the main thread has spent in the queue for a core."""
    if _SCHEDULER is None:
        return time.perf_counter()
    while True:
        before, now, after = os.pread(_SCHEDULER, 99, 0), time.perf_counter(), os.pread(_SCHEDULER, 99, 0)
        if before == after:  # Or the wait might lie on the wrong side of `now`.
            return now - int(after.split()[1]) / 1e9


@contextlib.contextmanager
def _last_core() -> Iterator[None]:
    """Both sides take their turns on one core where the system allows it, since cores differ in speed."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    if cores:
        os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        if cores:
            os.sched_setaffinity(0, cores)


class Worker:
    def __init__(self) -> None:
        self._workloads: dict = {}
        self._row = contextlib.ExitStack()

    def load(self, module: str) -> dict[str, bool]:
        """The module's rows, and whether each is quick. An old revision's may not say."""
        groups = importlib.import_module(f"benchmarks.groups.{module}").GROUPS
        found = {
            f"{module}: {workload.name}": workload
            for group in groups
            if getattr(group, "device", "cpu") == "cpu"
            for workload in group.workloads
        }
        self._workloads |= found
        return {row: getattr(workload, "quick", True) for row, workload in found.items()}

    def open(self, row: str) -> tuple[float, int]:
        """Set the row up and warm it. Gives the seconds of one call, roughly, and the units in it."""
        faulthandler.dump_traceback_later(_SECONDS_FOR_A_ROW, exit=True)
        if row not in self._workloads:
            self.load(row.partition(":")[0])
        workload = self._workloads[row]
        call = self._row.enter_context(contextlib.contextmanager(workload.setup)("canter"))
        self._timer = timeit.Timer(call, timer=clock)
        seconds = min(self._timer.repeat(2, 1))  # The first call compiles kernels, or loads them.
        return min([seconds, *self._timer.repeat(5 if seconds < 1e-3 else 0, 1)]), workload.units

    def time(self, loops: int, calls: int) -> list[float]:
        with _last_core():
            return [seconds / calls for seconds in self._timer.repeat(loops, calls)]

    def close(self) -> None:
        self._timer = timeit.Timer()
        self._row.close()
        gc.collect()
        gc.freeze()  # Or each collection would walk all of torch and numba again.
        faulthandler.cancel_dump_traceback_later()


def main(root: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a workload prints is no answer.
    for package in ("canter", "benchmarks"):
        spec = importlib.util.find_spec(package)
        if spec is None or not Path(spec.origin or "").is_relative_to(root):
            sys.exit(f"{package} would not come from {root}, but from {spec and spec.origin}.")
    gc.disable()  # It would slow the imports. `close` collects after each row.
    worker = Worker()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(worker, method)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers)
    os._exit(0)  # Unloading torch takes most of a second.


if __name__ == "__main__":
    main(sys.argv[1])
