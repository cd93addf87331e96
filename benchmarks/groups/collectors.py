"""Batches of 200 frames from one process, two synchronous workers and two asynchronous ones."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.harness import Group, Workload, part

FRAMES = 200
KINDS = {"single": "Collector", "two sync": "MultiSyncCollector", "two async": "MultiAsyncCollector"}
PONG = "ALE/Pong-v5"


def gym_env(library: str, name: str, **options: Any) -> Any:
    return part(library, "envs").GymEnv(name, **options)


@contextlib.contextmanager
def running(library: str, kind: str, env: str, policy: Any, **options: Any) -> Iterator[Any]:
    make = functools.partial(gym_env, library, env, **options)
    collector_class = getattr(part(library, "collectors"), KINDS[kind])
    collector = collector_class(make if kind == "single" else [make] * 2, policy, frames_per_batch=FRAMES)
    try:
        collector.set_seed(0)
        yield collector
    finally:
        collector.shutdown()


def plain_mlp(library: str) -> Any:
    from tensordict.nn import TensorDictModule

    network = part(library, "modules").MLP(in_features=3, out_features=1, num_cells=[64, 64])
    return TensorDictModule(network, in_keys=["observation"], out_keys=["action"])


def own_actor(library: str) -> Any:
    """Layers that canter has no special path for, and a draw with its log-probability."""
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torch import nn

    modules = part(library, "modules")
    layers = [layer for n in (3, 64) for layer in (nn.Linear(n, 64), nn.LayerNorm(64), nn.SiLU())]
    network = nn.Sequential(*layers, nn.Linear(64, 2), NormalParamExtractor())
    return modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )


def pendulum(kind: str, make_policy: Callable[[str], Any] = plain_mlp) -> Workload:
    # Workers need many batches in a call, since asynchronous ones have one each ready when it begins.
    batches = 1 if kind == "single" else 20

    def setup(library: str) -> Iterator[Callable[[], object]]:
        with running(library, kind, "Pendulum-v1", make_policy(library)) as collector:
            stream = iter(collector)
            yield lambda: [next(stream).numel() for _ in range(batches)]

    name = f"Pendulum, {kind}{', with own layers' * (make_policy is own_actor)}, a batch"
    return Workload(name, setup, units=batches, quick=kind == "single")


def pong(kind: str, frameskip: int, batches: int = 8) -> Workload:
    def ours() -> Iterator[Callable[[], object]]:
        with running("canter", kind, PONG, None, frameskip=frameskip) as collector:

            def call() -> object:
                # With a limit, no worker collects ahead while the clock is stopped.
                collector.total_frames = collector.frames + batches * FRAMES
                return [batch.numel() for batch in collector]

            yield call

    def bare() -> Iterator[Callable[[], object]]:
        """The processes emulate their whole share without waiting for each other, and keep nothing."""
        if kind == "single":
            yield functools.partial(emulator(0, frameskip), batches * FRAMES)
            return
        context = multiprocessing.get_context("spawn")
        pipes = [context.Pipe() for _ in range(2)]
        processes = [
            context.Process(target=emulate_on_request, args=(end, seed, frameskip), daemon=True)
            for seed, (_, end) in enumerate(pipes)
        ]
        for process in processes:
            process.start()

        def ask(frames: int) -> object:
            for pipe, _ in pipes:
                pipe.send(frames)
            return [pipe.recv() for pipe, _ in pipes]

        yield functools.partial(ask, batches * FRAMES // 2)
        ask(0)
        for process in processes:
            process.join()

    return Workload(
        f"Pong, frameskip {frameskip}, {kind}, a batch",
        lambda library: bare() if library == "bare" else ours(),
        batches,
        quick=False,
    )


def emulator(seed: int, frameskip: int) -> Callable[[int], None]:
    """Plays so many frames at random, on ALE's own env without any wrapper."""
    import ale_py
    import gymnasium
    import numpy as np

    gymnasium.register_envs(ale_py)
    env, rng = gymnasium.make(PONG, frameskip=frameskip).unwrapped, np.random.default_rng(seed)
    env.reset(seed=seed)

    def play(frames: int) -> None:
        for action in rng.integers(env.action_space.n, size=frames).tolist():
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return play


def emulate_on_request(pipe: Connection, seed: int, frameskip: int) -> None:
    play, frames = emulator(seed, frameskip), -1
    while frames:
        play(frames := pipe.recv())
        pipe.send(None)


GROUPS = [
    Group("collectors", target=4, workloads=[pendulum(kind) for kind in KINDS], turns=5, turn_seconds=0.5),
    Group(
        "collectors, a layer-norm Gaussian policy",
        target=4,
        workloads=[pendulum(kind, own_actor) for kind in KINDS],
        turns=5,
        turn_seconds=0.5,
    ),
    # The id stands for four frames a step. GymEnv asks ALE for one unless it is told, as TorchRL's does.
    *(
        Group(
            f"pixel collectors, frameskip {skip}",
            1 / 1.15,
            [pong(kind, skip) for kind in KINDS],
            "bare",
            turns=5,
        )
        for skip in (4, 1)
    ),
]
