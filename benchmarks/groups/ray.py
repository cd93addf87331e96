"""Two Ray actors beside the two workers of a `MultiSyncCollector`."""

import functools
import sys
from collections.abc import Callable, Iterator

from benchmarks import isolated
from benchmarks.harness import Group, Workload

LAUNCHER = [] if isolated.why_not() else [sys.executable, "-m", "benchmarks.isolated"]
PEER = "MultiSyncCollector"


def make_env() -> object:
    from canter.envs import DoubleToFloat, GymEnv, TransformedEnv

    return TransformedEnv(GymEnv("HalfCheetah-v5"), DoubleToFloat())


def half_cheetah(frames: int, sync: bool, batches: int) -> Workload:
    def setup(side: str) -> Iterator[Callable[[], object]]:
        from canter.collectors import MultiSyncCollector, RayCollector
        from canter.modules import MLP

        isolated.require_isolation()
        policy = MLP(in_features=17, out_features=6, num_cells=[64, 64])
        kind = MultiSyncCollector if side == PEER else functools.partial(RayCollector, sync=sync)
        # Either way a worker takes half of `frames` at a time.
        size = frames if sync or side == PEER else frames // 2
        # Without a timeout, actors that starve or have lost their node are awaited for ever.
        with kind([make_env] * 2, policy, frames_per_batch=size, timeout=120) as collector:
            collector.set_seed(0)

            def call() -> None:
                # With a limit, no actor collects ahead while the clock is stopped.
                collector.total_frames = collector.frames + batches * frames
                for _ in collector:
                    next(policy.parameters()).data += 1e-6  # New weights to send, as in training.

            yield call

    name = f"HalfCheetah, {'sync' if sync else 'async'}, {frames:,} frames"
    return Workload(name, setup, units=batches, target=0.8, quick=False)


WORKLOADS = [half_cheetah(2000, sync, batches=5) for sync in (True, False)]
GROUPS = [Group("Ray collector", 0.8, WORKLOADS, PEER, turns=5)] if LAUNCHER else []
