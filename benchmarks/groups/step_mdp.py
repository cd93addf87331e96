"""`step_mdp` over flat and nested keys, in every setting."""

import itertools
from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDict

from benchmarks.harness import Group, Workload, part

SETTINGS = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")


def stepping(nested: bool, values: tuple[bool, ...], batch: tuple[int, ...] = ()) -> Workload:
    settings = dict(zip(SETTINGS, values, strict=True))

    def key(name: str) -> str | tuple[str, str]:
        return ("agent", name) if nested else name

    def setup(library: str) -> Iterator[Callable[[], object]]:
        step_mdp = part(library, "envs").step_mdp
        flags = ("done", "terminated", "truncated")
        before = {key(name): torch.zeros(*batch, 1) for name in ("observation", "action", "other", *flags)}
        after = {key(name): torch.ones(*batch, 1) for name in ("observation", "reward", *flags)}
        step = TensorDict(before, batch).set("next", TensorDict(after, batch))
        keys = {f"{name}_keys": key(name) for name in ("reward", "done", "action")}
        arguments = settings | keys
        yield lambda: step_mdp(step, **arguments)

    chosen = ", ".join(name for name, value in settings.items() if value) or "none"
    return Workload(f"{'nested' if nested else 'flat'} {list(batch)}: {chosen}", setup)


GROUPS = [
    Group(
        "step_mdp",
        target=1.5,
        workloads=[
            stepping(nested, values, batch)
            for batch in ((), (8,))
            for nested in (False, True)
            for values in itertools.product((True, False), repeat=len(SETTINGS))
        ],
        turn_seconds=0.01,
    )
]
