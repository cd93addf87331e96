"""Times one workload under two libraries, in turns."""

import contextlib
import gc
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

Setup = Callable[[str], Iterator[Callable[[], object]]]


@dataclass(frozen=True)
class Workload:
    """`setup(library)` builds the work, yields the call to time, and then cleans up."""

    name: str
    setup: Setup
    units: int = 1  # Steps or frames in one call; times are reported for one of them.
    target: float | None = None  # The speed-up that this row should reach by itself.
    quick: bool = True  # False if it takes seconds to set up: a comparison then times it only when asked.


@dataclass(frozen=True)
class Group:
    """Workloads whose geometric mean speed-up over `peer` should reach `target`.

    `setup` is called with "canter" and with `peer`, which may be any label. A group with no peer serves
    comparisons of revisions alone.
    """

    name: str
    target: float | None
    workloads: Sequence[Workload]
    peer: str | None = "torchrl"
    turns: int = 7
    turn_seconds: float = 0.1
    threads: int | None = None  # Of torch; None leaves its default.
    device: str = "cpu"  # Where the workloads put their tensors, and so what the clock must wait for.

    def measure(self, only: str = "") -> dict:
        """The median seconds of each row whose name holds `only`, on both sides."""
        with torch_threads(self.threads) as threads:
            rows = [self._row(each) for each in self.workloads if self.peer and only in each.name]
        facts = {"name": self.name, "peer": self.peer, "device": self.device, "target": self.target}
        return {"kind": "parts", **facts, "threads": threads, "turns": self.turns, "rows": rows}

    def _row(self, workload: Workload) -> dict:
        with contextlib.ExitStack() as stack:
            setup = contextlib.contextmanager(workload.setup)
            calls = [stack.enter_context(setup(library)) for library in ("canter", self.peer)]
            for call in calls:
                call()  # Compiles kernels and fills caches.
                call()
            gc.collect()
            turns = [[self._time(call) for call in calls] for _ in range(self.turns)]
        ours, theirs = (statistics.median(times) / workload.units for times in zip(*turns, strict=True))
        print(f"{self.name}: {workload.name}: {theirs / ours:.2f}×", file=sys.stderr)
        return {"name": workload.name, "ours": ours, "theirs": theirs, "target": workload.target}

    def _time(self, call: Callable[[], object]) -> float:
        import torch

        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < self.turn_seconds or not count:
            call()
            count += 1
        synchronize()
        return (time.perf_counter() - start) / count


def part(library: str, module: str) -> ModuleType:
    """The same public module of canter or of TorchRL, so that one workload times both."""
    return importlib.import_module(f"{library}.{module}")


def devices() -> list[str]:
    import torch

    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@contextlib.contextmanager
def torch_threads(count: int | None) -> Iterator[int]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield count or before
    finally:
        torch.set_num_threads(before)
