"""Spreads a run over Ray actors or over the ranks of `torchrun`."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from canter.algorithms.common.algorithm import Algorithm
from canter.algorithms.registry import algorithm_class
from canter.core.errors import UsageError
from canter.core.ranks import Ranks, joined_ranks, rank_count
from canter.core.seeding import derive_seed

_SCALABLE = ("ppo", "a2c", "reinforce")
_DEFAULT_ACTORS = 2


def ranks_for(algorithm: str, ray: str | None) -> Ranks:
    """The ranks that train together. A run that cannot be spread as asked is refused."""
    if ray is not None and not ray.strip():
        raise UsageError("--ray takes local, auto or the HOST:PORT of a running cluster.")
    if ray and rank_count() > 1:
        raise UsageError("--ray has one learner, so it cannot run under torchrun. Use one of the two.")
    if (ray or rank_count() > 1) and algorithm not in _SCALABLE:
        how = "with --ray" if ray else "under torchrun"
        raise UsageError(f"{algorithm} cannot train {how}. These can: {', '.join(_SCALABLE)}.")
    return joined_ranks()


def evenly_spread(settings: Any, rows_per_env: int) -> Any:
    """`settings` with enough envs for each actor or rank to have as many whole ones."""
    parts = rank_count()
    if getattr(settings, "ray", None):
        settings = replace(settings, workers=settings.workers or _DEFAULT_ACTORS)
        parts = settings.workers
    return replace(settings, num_envs=-(-settings.num_envs // (parts * rows_per_env)) * parts * rows_per_env)


def own_settings(settings: Any, ranks: Ranks) -> Any:
    """The settings of this rank: its share of the envs, its seed and its GPU."""
    if ranks.size == 1:
        return settings
    if settings.num_envs % ranks.size:
        raise UsageError(
            f"This run's {settings.num_envs} envs cannot be shared evenly by {ranks.size} ranks."
        )
    if settings.backend == "compile" or settings.device not in ("cpu", "cuda"):
        raise UsageError(
            "Under torchrun, --backend is fused or torch, and --device is cpu or cuda without a number."
        )
    if settings.device == "cuda":
        if (gpu := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise UsageError("Each rank needs a GPU of its own. Lower --nproc-per-node, or use --device cpu.")
        torch.cuda.set_device(gpu)
    seed = derive_seed(settings.seed, f"rank {ranks.rank}") if ranks.rank else settings.seed
    return replace(settings, seed=seed, num_envs=settings.num_envs // ranks.size)


@contextlib.contextmanager
def made_algorithm(name: str, settings: Any, source: Any, torso: Any, ranks: Ranks) -> Iterator[Algorithm]:
    """The algorithm on its task, which is closed after the block."""
    kind, ray = algorithm_class(name), getattr(settings, "ray", None)
    if ray:
        task = _ray_task(kind, settings, source, torso)
    elif ranks.size > 1:
        from canter.algorithms.common.spread import RankTask

        task = RankTask(source.make_training_batch(settings), source.interface, settings, ranks)
    else:
        task = source.make_task(settings)
    with contextlib.closing(task):
        algorithm = kind(settings, task, torso)
        if ray:
            task.actor = algorithm.actor
        elif ranks.size > 1:
            algorithm.share_updates(ranks)
        yield algorithm


def _ray_task(kind: Any, settings: Any, source: Any, torso: Any) -> Any:
    from canter.algorithms.common.spread import RayTask

    if not settings.workers or settings.num_envs % settings.workers:  # Only in a config that was edited.
        raise UsageError(
            "With ray, workers must be at least 1 and divide num_envs. Mend the run's config.toml."
        )
    share = replace(settings, ray=None, workers=0, num_envs=settings.num_envs // settings.workers)
    share = replace(share, device="cpu", backend="fused" if settings.backend == "fused" else "torch")
    idle_env = source.make_training_batch(replace(share, num_envs=source.rows_per_env))
    make_algorithm = functools.partial(_actors_algorithm, kind, share, source, torso)
    return RayTask(idle_env, source.interface, settings, make_algorithm)


def _actors_algorithm(kind: Any, settings: Any, source: Any, torso: Any, seed: int) -> Algorithm:
    settings = replace(settings, seed=seed)
    return kind(settings, source.make_task(settings), torso)


def with_other_ranks(checkpoint: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """The checkpoint, with the envs and random streams of all ranks."""
    if ranks.size == 1:
        return checkpoint
    state = checkpoint["algorithm"]
    own = {"rng": state["rng"], "task": state["task"], "streams": checkpoint["streams"]}
    return checkpoint | {"other_ranks": ranks.gather(own)[1:]}


def own_part(checkpoint: Mapping[str, Any], algorithm: Algorithm, ranks: Ranks) -> tuple[Any, Any]:
    """This rank's state of the algorithm, and its random streams. With another number of ranks, both are new."""
    state, others = checkpoint["algorithm"], checkpoint.get("other_ranks", [])
    if len(others) + 1 != ranks.size:
        frames = state["task"]["frames"]
        rng = np.random.default_rng(derive_seed(algorithm.settings.seed, f"algorithm at {frames}"))
        return state | {"rng": rng.bit_generator.state, "task": {"frames": frames}}, None
    if not ranks.rank:
        return state, checkpoint["streams"]
    own = others[ranks.rank - 1]
    return state | {"rng": own["rng"], "task": own["task"]}, own["streams"]
