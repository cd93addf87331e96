"""The figures of docs/scaling.md.

python -m benchmarks.isolated python -m benchmarks.scaling
python -m benchmarks.isolated python -m benchmarks.scaling waiting
python -m benchmarks.isolated torchrun --nproc-per-node 2 -m benchmarks.scaling
"""

import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import gymnasium
import psutil
import torch

import canter
from benchmarks.isolated import require_isolation
from canter.core.ranks import joined_ranks
from canter.runs.launch import _built
from canter.runs.planning import plan_run
from canter.sources.envs.naming import env_source


def report(what: str, call: Callable[[], object], repeats: int = 9, pause: float = 0.0) -> None:
    times = []
    for _ in range(1 + repeats):
        time.sleep(pause)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    if not joined_ranks().rank:
        print(f"{what}: {1000 * statistics.median(times[1:]):.2f} ms", flush=True)


def learner(algorithm: str = "ppo", **settings: Any) -> Any:
    source = env_source("HalfCheetah-v5", {})
    return _built(plan_run(algorithm, source, {"device": "cpu", **settings})[0], source, None, fresh=True)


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
        weights, pool = ppo.experience._ray.policy.state_dict(), ppo.experience._ray._pool
        print(f"The actor's weights: {sum(weight.nbytes for weight in weights.values()):,} bytes")
        report("Publishing them", lambda: pool.publish(weights, pool.version + 1), repeats=99)
        listening = [each.laddr.ip for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        print(f"Ray listens on {len(listening)} ports, at {', '.join(sorted(set(listening)))}")


def measure_replay(algorithm: str, steps: int) -> None:
    """What a frame costs the learner, when the actors' rollouts are waiting."""
    with learner(algorithm, ray="local", preset=False, warmup_frames=512, rollout_steps=steps) as made:
        while made.updates < 100:
            made.advance()
        frames, name = 2 * steps, f"{algorithm}, rollouts of {steps}"
        with mock.patch.object(made.replay, "collect"):
            made.advance()
            made.replay._given -= 1000
            start, before = time.perf_counter(), made.updates
            made.advance()
        print(f"{name}: an update {1e6 * (time.perf_counter() - start) / (made.updates - before):.0f} us")
        report(f"{name}: taking and storing {frames} frames", made.replay.collect, repeats=29, pause=0.2)
        pool, weights = made.experience._ray._pool, made.experience._ray.policy.state_dict()
        reply = pickle.dumps(pool.receive(0))
        print(
            f"{name}: {len(reply) / steps:.0f} bytes a frame, {sum(w.nbytes for w in weights.values()):,} of weights"
        )


class Waiting(gymnasium.Wrapper):
    """Pendulum as if its simulator were on another machine."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


def measure_waiting() -> None:
    settings = {
        "frames": 20_000,
        "gamma": 0.98,
        "n_step": 3,
        "lr": 2e-3,
        "lr_schedule": "linear",
    }  # The preset's.
    settings |= {
        "updates_per_frame": 0.5,
        "tau": 0.02,
        "ray": "local",
        "eval_episodes": 100,
        "progress": False,
    }
    for actors, seed in (1, 0), (8, 0), (8, 1), (8, 2):
        with tempfile.TemporaryDirectory() as out:
            options = {"workers": actors, "seed": seed, "eval_env": "Pendulum-v1", "out": out}
            summary = canter.train("sac", Waiting, **settings, **options).summary
        rate = summary["frames"] / summary["train_seconds"]
        print(f"{actors} actors, seed {seed}: {rate:,.0f} frames/s, return {summary['return']:.0f}")


def measure_ranks() -> None:
    with learner() as ppo:
        report_steps("Two ranks", ppo)
        gradients = torch.zeros(sum(weight.numel() for weight in ppo.loss.parameters()))
        report(
            f"Averaging {gradients.nbytes:,} bytes", lambda: joined_ranks().average(gradients), repeats=499
        )


if __name__ == "__main__":
    require_isolation()
    if joined_ranks().size > 1:
        measure_ranks()
    elif sys.argv[1:] == ["waiting"]:
        measure_waiting()
    else:
        measure_ray()
        measure_replay("sac", 32)
        measure_replay("sac", 256)
