"""The costs behind the estimates of docs/scaling.md: the steps of PPO on HalfCheetah, with its preset.

python -m benchmarks.isolated python -m benchmarks.scaling
python -m benchmarks.isolated torchrun --nproc-per-node 2 -m benchmarks.scaling
"""

import pickle
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import psutil
import torch

from benchmarks.isolated import require_isolation
from canter.core.ranks import joined_ranks
from canter.runs.launch import _built
from canter.runs.planning import plan_run
from canter.sources.envs.source import env_source


def report(what: str, call: Callable[[], object], repeats: int = 9, pause: float = 0.0) -> None:
    times = []
    for _ in range(1 + repeats):
        time.sleep(pause)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    if not joined_ranks().rank:
        print(f"{what}: {1000 * statistics.median(times[1:]):.2f} ms", flush=True)


def learner(**settings: Any) -> Any:
    source = env_source("HalfCheetah-v5", {})
    return _built(plan_run("ppo", source, {"device": "cpu", **settings})[0], source, None, fresh=True)


def report_steps(name: str, ppo: Any, pause: float = 0.0) -> None:
    report(f"{name}, batch and update in turn", ppo.advance)
    report(f"{name}, batch", ppo.experience.collect, pause=pause)
    batch = ppo.experience.collect()
    time.sleep(pause)
    with mock.patch.object(ppo.experience, "collect", return_value=batch):
        report(f"{name}, update", ppo.advance)


def measure_ray() -> None:
    with learner() as ppo:
        report_steps("One process", ppo)
    with learner(ray="local") as ppo:
        report_steps("Two actors", ppo, pause=0.3)  # After it, the actors' rollouts are waiting.
        print(f"A batch: {len(pickle.dumps(ppo.experience.collect())):,} bytes")
        time.sleep(0.3)
        weights, pool = ppo.experience._ray.policy.state_dict(), ppo.experience._ray._pool
        print(f"The actor's weights: {sum(weight.nbytes for weight in weights.values()):,} bytes")
        report("Publishing them", lambda: pool.publish(weights, pool.version + 1), repeats=99)
        listening = [each.laddr.ip for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        print(f"Ray listens on {len(listening)} ports, at {', '.join(sorted(set(listening)))}")


def measure_ranks() -> None:
    with learner() as ppo:
        report_steps("Two ranks", ppo)
        gradients = torch.zeros(sum(weight.numel() for weight in ppo.loss.parameters()))
        report(
            f"Averaging {gradients.nbytes:,} bytes", lambda: joined_ranks().average(gradients), repeats=499
        )


if __name__ == "__main__":
    require_isolation()
    measure_ray() if joined_ranks().size == 1 else measure_ranks()
