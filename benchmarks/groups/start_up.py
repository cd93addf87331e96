"""What a user waits for before anything is fast: a whole command, and the first call of a captured update."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.harness import Group, Workload

_FIRST_CALL = "from benchmarks.groups.captured import first_call; print(first_call())"


def python(*words: str, **variables: str) -> str:
    """Python may write its bytecode, which is one of the caches that are warm."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return subprocess.run(
        [sys.executable, *words], env=environment | variables, check=True, capture_output=True, text=True
    ).stdout


def command(side: str) -> Iterator[Callable[[], object]]:
    def train() -> None:
        with tempfile.TemporaryDirectory() as folder:
            python("-m", "canter", "train", "ppo", "CartPole-v1", "--out", folder)

    yield train if side == "canter" else lambda: python("-c", "import torch, tensordict")


@dataclass(frozen=True)
class FirstCalls:
    """Each in a new process, with an empty cache and then with what that left there."""

    name: str = "the first call of a captured SAC update"
    turns: int = 3
    workloads = ()
    device = "cpu"

    def measure(self, only: str = "") -> dict:
        limits, times = {"with an empty cache": 3.0, "once cached": 0.5}, []
        for _ in range(self.turns if only in self.name else 0):
            with tempfile.TemporaryDirectory() as cache:
                times.append([float(python("-c", _FIRST_CALL, CANTER_CACHE=cache)) for _ in limits])
        rows = [
            {"name": name, "ours": statistics.median(seconds), "theirs": limit, "target": 1}
            for (name, limit), seconds in zip(limits.items(), zip(*times, strict=True), strict=False)
        ]
        facts = {"name": self.name, "peer": "its limit", "device": "cpu", "target": None, "threads": 1}
        return {"kind": "parts", **facts, "turns": self.turns, "rows": rows}


GROUPS = [
    Group(
        "start-up",
        None,
        [Workload("all of `canter train ppo CartPole-v1`", command, target=1 / 1.4, quick=False)],
        "importing torch and tensordict",
        turns=5,
    ),
    FirstCalls(),
]
