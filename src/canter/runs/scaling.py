"""Spreads a run over Ray actors or over the ranks of `torchrun`."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from canter.core.errors import UsageError
from canter.core.ranks import Ranks, joined_ranks, rank_count
from canter.core.seeding import derive_seed
from canter.runs.catalogue import algorithm_class
from canter.runs.isolation import plain_torch
from canter.training import OnPolicySettings
from canter.training.algorithm import Algorithm
from canter.training.experience.spread import RankEnvs, RayEnvs

_DEFAULT_ACTORS = 2


def ranks_for(algorithm: str, ray: str | None) -> Ranks:
    """The ranks that train together. A run that cannot be spread as asked is refused."""
    if ray is not None and not ray.strip():
        raise UsageError("--ray takes local, auto or the HOST:PORT of a running cluster.")
    if ray and rank_count() > 1:
        raise UsageError("--ray has one learner, so it cannot run under torchrun. Use one of the two.")
    if (ray or rank_count() > 1) and not issubclass(algorithm_class(algorithm).Settings, OnPolicySettings):
        how = "with --ray" if ray else "under torchrun"
        raise UsageError(
            f"{algorithm} cannot train {how}. These can: ppo, a2c, reinforce, and others with OnPolicySettings."
        )
    return joined_ranks()


def evenly_spread(settings: Any, rows_per_env: int) -> Any:
    """`settings` with enough envs for each actor or rank to have as many whole ones."""
    parts = rank_count()
    if getattr(settings, "ray", None):
        settings = replace(settings, workers=settings.workers or _DEFAULT_ACTORS)
        parts = settings.workers
    if parts * rows_per_env == 1:
        return settings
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
def made_algorithm(name: str, settings: Any, source: Any, ranks: Ranks) -> Iterator[Algorithm]:
    """The algorithm on its experience, which is closed after the block."""
    if getattr(settings, "ray", None):
        if not settings.workers or settings.num_envs % settings.workers:  # Only in a config that was edited.
            raise UsageError(
                "With ray, workers must be at least 1 and divide num_envs. Mend the run's config.toml."
            )
        share = replace(settings, workers=0, num_envs=settings.num_envs // settings.workers)
        experience: Any = RayEnvs(
            functools.partial(source.make_training_batch, share), source.interface, settings
        )
    elif ranks.size > 1:
        experience = RankEnvs(source.make_training_batch(settings), source.interface, settings, ranks)
    else:
        experience = source.make_experience(settings)
    try:
        with plain_torch():  # Again, since a simulator may have changed a default as it started.
            algorithm = algorithm_class(name)(settings, experience)
            algorithm._begin()
            yield algorithm
    finally:
        experience._close()


def with_other_ranks(checkpoint: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """The checkpoint, with the envs and random streams of all ranks."""
    if ranks.size == 1:
        return checkpoint
    own = {"experience": checkpoint["algorithm"]["experience"], "streams": checkpoint["streams"]}
    return checkpoint | {"other_ranks": ranks.gather(own)[1:]}


def own_part(checkpoint: Mapping[str, Any], ranks: Ranks) -> tuple[Any, Any]:
    """This rank's state of the algorithm, and its random streams. With another number of ranks, both are new."""
    state, others = checkpoint["algorithm"], checkpoint.get("other_ranks", [])
    if len(others) + 1 != ranks.size:
        shared = {key: value for key, value in state["experience"].items() if key in ("frames", "changes")}
        return state | {"experience": shared}, None
    if not ranks.rank:
        return state, checkpoint["streams"]
    return state | {"experience": others[ranks.rank - 1]["experience"]}, others[ranks.rank - 1]["streams"]
