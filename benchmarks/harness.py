"""Times one workload under two libraries, in turns, and reports the ratio of the medians."""

import contextlib
import gc
import importlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType

Setup = Callable[[str], Iterator[Callable[[], object]]]


@dataclass(frozen=True)
class Workload:
    """`setup(library)` builds the work, yields the call to time, and then cleans up."""

    name: str
    setup: Setup
    units: int = 1  # Steps or frames in one call; times are reported for one of them.


@dataclass(frozen=True)
class Group:
    """Workloads whose geometric mean speed-up over `peer` should reach `target`."""

    name: str
    target: float
    workloads: Iterable[Workload]
    peer: str = "torchrl"
    turns: int = 7
    turn_seconds: float = 0.1

    def run(self, only: str) -> None:
        print(f"\n| {self.name} | canter | {self.peer} | ratio |\n| --- | ---: | ---: | ---: |")
        ratios = []
        for workload in self.workloads:
            if only in workload.name:
                ours, theirs = self._measure(workload)
                ratios.append(theirs / ours)
                row = f"{workload.name} | {_duration(ours)} | {_duration(theirs)} | {ratios[-1]:.2f}×"
                print(f"| {row} |", flush=True)
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"\nGeometric mean {mean:.2f}× (target {self.target:.3g}×); lowest row {min(ratios):.2f}×.")

    def _measure(self, workload: Workload) -> list[float]:
        with contextlib.ExitStack() as stack:
            setup = contextlib.contextmanager(workload.setup)
            calls = [stack.enter_context(setup(library)) for library in ("canter", self.peer)]
            for call in calls:
                call()  # Compiles kernels and fills caches.
                call()
            gc.collect()
            turns = [[_time(call, self.turn_seconds) for call in calls] for _ in range(self.turns)]
        return [statistics.median(times) / workload.units for times in zip(*turns, strict=True)]


def part(library: str, module: str) -> ModuleType:
    """The same public module of canter or of TorchRL, so that one workload times both."""
    return importlib.import_module(f"{library}.{module}")


def _time(call: Callable[[], object], seconds: float) -> float:
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        call()
        count += 1
    return elapsed / count


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:,.1f} µs"
