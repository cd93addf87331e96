"""Fits the settings of a run to its env."""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from canter.algorithms.common.interface import Interface
from canter.algorithms.registry import algorithm_class, require_fit
from canter.core.ranks import rank_count
from canter.fused.threads import thread_count, usable_cores
from canter.runs.machine import placed, require_memory
from canter.runs.scaling import evenly_spread

if TYPE_CHECKING:
    from canter.runs.envs.sources import EnvSource

_COPIES_OF_WEIGHTS = 16  # Several networks, each with gradients, two moments and perhaps a target.


def plan_in_env(
    algorithm: str, source: "EnvSource", chosen: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    kind, interface = algorithm_class(algorithm), source.interface
    require_fit(algorithm, interface.actions.kind, source.offline)
    settings = kind.Settings(**kind.defaults_for(interface, chosen) | chosen)

    settings, notes = placed(settings, kind.why_not_fused(settings, interface))
    settings = kind.reconciled(evenly_spread(settings, source.rows_per_env), given)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if rank_count() > 1 else 1  # Ranks here.
    threads = min(_threads(kind, settings, interface), max(usable_cores() // neighbours, 1))
    settings = dataclasses.replace(settings, threads=settings.threads or threads)

    weights = sum(a * b for a, b in itertools.pairwise(_layer_sizes(settings, interface)))
    require_memory(4 * _COPIES_OF_WEIGHTS * weights, "--hidden")
    if getattr(settings, "recurrent", False):  # A square matrix for each of three gates.
        require_memory(4 * _COPIES_OF_WEIGHTS * 3 * settings.memory_size**2, "--memory-size")
    here = dataclasses.replace(settings, num_envs=settings.num_envs // rank_count() * neighbours)
    require_memory(*kind.memory_needed(here, interface))
    if ray := getattr(settings, "ray", None):  # An actor steps its envs itself, perhaps on another machine.
        here = dataclasses.replace(here, workers=0)
    if ray in (None, "local"):
        require_memory(source.least_memory(here), "--num-envs or --workers")
    if getattr(settings, "warmup_frames", 0) >= (settings.frames or 1):
        warnings.warn(
            "--warmup-frames is no less than --frames, so this run will learn nothing.", stacklevel=5
        )
    return settings, [note for note in (source.note(here), *notes) if note]


def _threads(kind: Any, settings: Any, interface: Interface) -> int:
    if interface.features.image_scales:
        return usable_cores()
    return thread_count(_layer_sizes(settings, interface), kind.rows_per_update(settings))


def _layer_sizes(settings: Any, interface: Interface) -> list[int]:
    return [interface.features.vector_size, *settings.hidden, interface.actions.size]
