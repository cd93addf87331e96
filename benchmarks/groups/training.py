"""Whole trainings beside Stable-Baselines3, in turns, each in a fresh process."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

from benchmarks.trainers import WORK

PEER = "stable_baselines3"


@dataclass(frozen=True)
class Race:
    """`targets` gives each trainer the ratio to Stable-Baselines3 that it should reach; None for another peer."""

    algorithm: str
    targets: dict[str, float | None]
    pilot_share: float  # Of the frames: enough to fill caches, and to tell the peer's better thread count.
    turns: int

    @property
    def name(self) -> str:
        return f"{self.algorithm.upper()}, {WORK[self.algorithm].env}"

    def measure(self, only: str = "") -> dict:
        if only.lower() not in self.name.lower():
            return {"rows": []}
        for trainer in self.targets:
            if trainer.startswith("canter"):
                self._train(trainer, 0, 1, self.pilot_share)
        counts = sorted({1, min(os.cpu_count() or 1, 4)})
        threads = max(counts, key=lambda count: self._train(PEER, 0, count, self.pilot_share)["rate"])
        results = {trainer: [] for trainer in (PEER, *self.targets)}
        for seed in range(self.turns):
            for trainer, runs in results.items():
                runs.append(self._train(trainer, seed, threads, 1.0))
                print(f"{self.algorithm}, {trainer}: {runs[-1]['rate']:,.0f} frames/s", file=sys.stderr)
        rows = [
            {"name": trainer, "target": self.targets.get(trainer), "returns": [run["return"] for run in runs]}
            | {figure: statistics.median(run[figure] for run in runs) for figure in ("rate", "process")}
            for trainer, runs in results.items()
        ]
        facts = {"name": self.name, "peer": PEER, "frames": WORK[self.algorithm].frames}
        return {"kind": "training", **facts, "threads": threads, "turns": self.turns, "rows": rows}

    def _train(self, trainer: str, seed: int, threads: int, share: float) -> dict:
        arguments = [self.algorithm, trainer, str(seed), str(threads), str(share)]
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.trainers", *arguments], text=True)
        result = json.loads(output.splitlines()[-1])
        return result | {
            "process": time.perf_counter() - start,
            "rate": result["frames"] / result["train_seconds"],
        }


GROUPS = [
    Race("ppo", {"canter": 10, "canter:gym": 4, "canter:torch": 1.5}, 0.1, turns=3),
    Race("dqn", {"canter": 10}, 0.06, turns=3),
    Race("sac", {"canter": 2.5, "sbx": None}, 0.12, turns=1),  # A turn takes three minutes.
]
