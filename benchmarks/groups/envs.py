"""Random rollouts of a light env and of a physics env: plain, with a transform, serial and parallel."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.harness import Group, Workload, part

FORMS = ("plain", "StepCounter(50)", "SerialEnv(3)", "ParallelEnv(3)")


def pendulum(library: str) -> Any:
    return part(library, "envs").GymEnv("Pendulum-v1")


def cheetah(library: str) -> Any:
    return part(library, "envs").DMControlEnv("cheetah", "run")


def rollout(make: Callable[[str], Any], form: str, steps: int, stops: bool = False) -> Workload:
    def setup(library: str) -> Iterator[Callable[[], object]]:
        envs, make_one = part(library, "envs"), functools.partial(make, library)
        match form:
            case "plain":
                env = make_one()
            case "StepCounter(50)":
                env = envs.TransformedEnv(make_one(), envs.StepCounter(50))
            case "SerialEnv(3)":
                env = envs.SerialEnv(3, make_one)
            case "ParallelEnv(3)":
                env = envs.ParallelEnv(3, make_one)
        try:
            env.set_seed(0)
            yield lambda: env.rollout(steps, break_when_any_done=stops)
        finally:
            env.close()

    quick = form == "plain" or (make is pendulum and form != "ParallelEnv(3)")
    return Workload(
        f"{make.__name__}, {form}, a step{', watching for the end' * stops}", setup, units=steps, quick=quick
    )


GROUPS = [
    Group("light envs", target=10, workloads=[rollout(pendulum, form, 200) for form in FORMS]),
    # Random actions let workers run ahead. Here they may not, as under a policy. An episode has 200 steps.
    Group("light envs, a round trip a step", None, [rollout(pendulum, "ParallelEnv(3)", 200, stops=True)]),
    Group("physics envs", target=4, workloads=[rollout(cheetah, form, 1000) for form in FORMS], turns=5),
]
