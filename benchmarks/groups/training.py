"""Whole trainings beside Stable-Baselines3 and Rejax, in turns, each in a fresh process."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

from benchmarks.trainers import WORK

SB3, REJAX = PEERS = "stable_baselines3", "rejax"


@dataclass(frozen=True)
class Race:
    """`targets` gives each trainer the ratios that it should reach, by peer."""

    work: str
    name: str
    targets: dict[str, dict[str, float]]
    pilot_share: float  # Of the frames: enough to fill caches, and to tell a peer's better thread count.
    turns: int = 3

    def measure(self, only: str = "") -> dict:
        if only.lower() not in self.name.lower():
            return {"rows": []}
        threads = {trainer: self._pilot(trainer) for trainer in self.targets}
        results = {trainer: [] for trainer in self.targets}
        for seed in range(self.turns):
            for trainer, runs in results.items():
                runs.append(self._train(trainer, seed, threads[trainer] or threads.get(SB3, 1), 1.0))
                print(f"{self.work}, {trainer}: {runs[-1]['rate']:,.0f} frames/s", file=sys.stderr)
        rows = [
            {"name": trainer, "targets": self.targets[trainer], "threads": threads[trainer]}
            | {"returns": [run["return"] for run in runs]}
            | {figure: statistics.median(run[figure] for run in runs) for figure in ("rate", "process")}
            for trainer, runs in results.items()
        ]
        return {"kind": "training", "name": self.name, "frames": WORK[self.work].frames, "rows": rows}

    def _pilot(self, trainer: str) -> int | None:
        """A peer's better number of threads. canter chooses its own."""
        if trainer in PEERS:
            counts = sorted({1, min(os.cpu_count() or 1, 4)})
            return max(counts, key=lambda count: self._train(trainer, 0, count, self.pilot_share)["rate"])
        if trainer.startswith("canter"):
            self._train(trainer, 0, 1, self.pilot_share)
        return None

    def _train(self, trainer: str, seed: int, threads: int, share: float) -> dict:
        arguments = [self.work, trainer, str(seed), str(threads), str(share)]
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.trainers", *arguments], text=True)
        result = json.loads(output.splitlines()[-1])
        return result | {
            "process": time.perf_counter() - start,
            "rate": result["frames"] / result["train_seconds"],
        }


GROUPS = [
    Race(
        "ppo",
        "PPO, CartPole",
        {SB3: {}, "canter:gym": {SB3: 6.5}, REJAX: {}, "canter": {REJAX: 1.7}, "canter:torch": {SB3: 1.5}},
        0.1,
    ),
    Race("dqn", "DQN, CartPole", {SB3: {}, "canter:gym": {SB3: 18}, REJAX: {}, "canter": {REJAX: 1.2}}, 0.06),
    Race("small sac", "SAC 64 × 64, Pendulum", {REJAX: {}, "canter": {REJAX: 1.25}}, 0.2),
    Race(
        "sac",
        "SAC 256 × 256, Pendulum",
        {SB3: {}, "sbx": {}, "canter:gym": {SB3: 2.5}, REJAX: {}, "canter": {REJAX: 1.15}},
        0.12,
        turns=1,  # A turn takes five minutes.
    ),
    Race("inventory", "PPO, the inventory example", {SB3: {}, "canter": {SB3: 10}}, 0.1),
]
