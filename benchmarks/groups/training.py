"""Whole trainings beside Stable-Baselines3, in turns, each in a fresh process."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

PEER = "stable_baselines3"
_TURNS = 3


@dataclass(frozen=True)
class Race:
    """`targets` gives each trainer the ratio to Stable-Baselines3 that it should reach; None for another peer."""

    algorithm: str
    targets: dict[str, float | None]
    pilot_share: float  # Of the frames: enough to fill caches, and to tell the peer's better thread count.

    def run(self, only: str) -> None:
        if only not in self.algorithm:
            return
        for trainer in self.targets:
            if trainer.startswith("canter"):
                self._train(trainer, 0, 1, self.pilot_share)
        counts = sorted({1, min(os.cpu_count() or 1, 4)})
        threads = max(counts, key=lambda count: self._train(PEER, 0, count, self.pilot_share)["rate"])
        results = {trainer: [] for trainer in (PEER, *self.targets)}
        for seed in range(_TURNS):
            for trainer, runs in results.items():
                runs.append(self._train(trainer, seed, threads, 1.0))
                print(f"{self.algorithm}, {trainer}: {runs[-1]['rate']:,.0f} frames/s", file=sys.stderr)

        print(f"\n| {self.algorithm} | frames/s | ratio | target | returns | whole process |")
        print("| --- | ---: | ---: | ---: | --- | ---: |")
        for trainer, runs in results.items():
            rate, target = _median(runs, "rate"), self.targets.get(trainer)
            ratios = f"{rate / _median(results[PEER], 'rate'):.2f}× | {f'{target:g}×' if target else ''}"
            returns = ", ".join(f"{run['return']:.0f}" for run in runs)
            print(f"| {trainer} | {rate:,.0f} | {ratios} | {returns} | {_median(runs, 'process'):.1f} s |")
        print(f"\nStable-Baselines3 ran on {threads} thread(s).", flush=True)

    def _train(self, trainer: str, seed: int, threads: int, share: float) -> dict:
        arguments = [self.algorithm, trainer, str(seed), str(threads), str(share)]
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-m", "benchmarks.trainers", *arguments], text=True)
        result = json.loads(output.splitlines()[-1])
        return result | {
            "process": time.perf_counter() - start,
            "rate": result["frames"] / result["train_seconds"],
        }


def _median(runs: list[dict], figure: str) -> float:
    return statistics.median(run[figure] for run in runs)


GROUPS = [
    Race("ppo", {"canter": 10, "canter:gym": 4, "canter:torch": 1.5}, 0.1),
    Race("dqn", {"canter": 10}, 0.06),
    Race("sac", {"canter": 2.5, "sbx": None}, 0.12),
]
