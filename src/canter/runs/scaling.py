"""Spreads a run over Ray actors or over the ranks of `torchrun`, or keeps it on its env's device."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from canter.core.errors import UsageError
from canter.core.options import flag
from canter.core.ranks import Ranks, joined_ranks, rank_count
from canter.core.seeding import derive_seed
from canter.runs.catalogue import algorithm_class, built_in_ancestor
from canter.runs.isolation import plain_torch
from canter.sources.envs.tensors import tensor_experience, through_the_host
from canter.training import Dataset, Envs, OfflineSettings, SelfPlay
from canter.training.algorithm import Algorithm
from canter.training.experience.rank_envs import RankEnvs
from canter.training.experience.ray_envs import RayEnvs

_DEFAULT_ACTORS = 2
_OF_EACH_RANK = "experience", "parts", "attributes"


def ranks_for(algorithm: str, ray: str | None) -> Ranks:
    """The ranks that train together. A run that cannot be spread as asked is refused."""
    if ray is not None and not ray.strip():
        raise UsageError("--ray takes local, auto or the HOST:PORT of a running cluster.")
    if ray and rank_count() > 1:
        raise UsageError("--ray has one learner, so it cannot run under torchrun. Use one of the two.")
    experience = algorithm_class(algorithm).Experience
    if ray and experience not in (Envs, SelfPlay):
        raise UsageError(
            f"{algorithm} cannot train with --ray, which is for a single agent's envs and for self-play."
        )
    if rank_count() > 1 and experience not in (Envs, Dataset):
        raise UsageError(
            f"{algorithm} cannot train under torchrun, which is for a single agent's envs and for datasets."
        )
    return joined_ranks()


def evenly_spread(settings: Any, rows_per_env: int) -> Any:
    """`settings` with enough envs for each actor or rank to have as many whole ones."""
    if isinstance(settings, OfflineSettings):
        return settings
    parts = rank_count()
    if settings.ray:
        settings = replace(settings, workers=settings.workers or _DEFAULT_ACTORS)
        parts = settings.workers
    if parts * rows_per_env == 1:
        return settings
    return replace(settings, num_envs=-(-settings.num_envs // (parts * rows_per_env)) * parts * rows_per_env)


def own_settings(settings: Any, ranks: Ranks) -> Any:
    """The settings of this rank: its share of the envs, of each batch and of the buffer, its seed and its GPU."""
    if ranks.size == 1:
        return settings
    names = ["batch_size"] if isinstance(settings, OfflineSettings) else ["num_envs", "batch_size"]
    totals = {name: getattr(settings, name) for name in names if hasattr(settings, name)}
    for name in (name for name, total in totals.items() if total % ranks.size):
        raise UsageError(
            f"This run's {flag(name)} {totals[name]} cannot be shared evenly by {ranks.size} ranks."
        )
    shares = {name: total // ranks.size for name, total in totals.items()}
    if hasattr(settings, "buffer_size"):
        shares["buffer_size"] = -(-settings.buffer_size // ranks.size)
    if settings.backend == "compile" or settings.device not in ("cpu", "cuda"):
        raise UsageError(
            "Under torchrun, --backend is fused or torch, and --device is cpu or cuda without a number."
        )
    if settings.device == "cuda":
        if (gpu := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise UsageError("Each rank needs a GPU of its own. Lower --nproc-per-node, or use --device cpu.")
        torch.cuda.set_device(gpu)
    seed = derive_seed(settings.seed, f"rank {ranks.rank}") if ranks.rank else settings.seed
    return replace(settings, seed=seed, **shares)


@contextlib.contextmanager
def made_algorithm(name: str, settings: Any, source: Any, ranks: Ranks) -> Iterator[Algorithm]:
    """The algorithm on its experience, which is closed after the block."""
    experience: Any
    if (steps_envs := algorithm_class(name).Experience is Envs) and settings.ray:
        share = replace(settings, workers=0, num_envs=settings.num_envs // settings.workers)
        make_share = functools.partial(source.make_training_batch, share)
        experience = source.with_goals(RayEnvs(make_share, source.interface, settings), settings)
    elif steps_envs and ranks.size > 1:
        batch = source.make_training_batch(settings)
        experience = source.with_goals(RankEnvs(batch, source.interface, settings, ranks), settings, batch)
    elif steps_envs and source.device is not None:
        own = None if built_in_ancestor(algorithm_class(name)) else f"{name}, which is given NumPy's arrays"
        experience = tensor_experience(source, settings, own)
    else:
        experience = source.make_experience(settings)
        experience._ranks = ranks
    if isinstance(experience, RayEnvs | RankEnvs) and source.device is not None:
        experience._notes.append(through_the_host("--ray" if settings.ray else "torchrun"))
    try:
        with plain_torch():  # Again, since a simulator may have changed a default as it started.
            algorithm = algorithm_class(name)(settings, experience)
            algorithm._begin()
            yield algorithm
    finally:
        experience._close()


def with_other_ranks(checkpoint: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """The checkpoint, with the envs, buffers and random streams of all ranks."""
    if ranks.size == 1:
        return checkpoint
    own = {name: checkpoint["algorithm"][name] for name in _OF_EACH_RANK} | {"streams": checkpoint["streams"]}
    return checkpoint | {"other_ranks": ranks.gather(own if ranks.rank else None)[1:]}


def own_part(checkpoint: Mapping[str, Any], ranks: Ranks) -> tuple[Any, Any]:
    """This rank's state of the algorithm, and its random streams.

    With another number of ranks, its envs and streams are new, and it takes the buffer of one that was saved.
    """
    saved = [{"streams": checkpoint["streams"]}, *checkpoint.get("other_ranks", [])]
    own = saved[ranks.rank % len(saved)]
    state = checkpoint["algorithm"] | {name: own[name] for name in _OF_EACH_RANK if name in own}
    if len(saved) == ranks.size:
        return state, own["streams"]
    lasting = {
        key: each for key, each in state["experience"].items() if key in ("frames", "changes", "fingerprint")
    }
    return state | {"experience": lasting}, None
