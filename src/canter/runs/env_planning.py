"""Fits the settings of a run to its env."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from canter.algorithms.common.interface import Interface
from canter.algorithms.registry import algorithm_class, require_fit
from canter.fused.threads import thread_count, usable_cores
from canter.runs.machine import choose_backend, choose_device, require_memory

if TYPE_CHECKING:
    from canter.runs.sources import EnvSource

_COPIES_OF_WEIGHTS = 16  # Several networks, each with gradients, two moments and perhaps a target.


def plan_in_env(
    algorithm: str, source: "EnvSource", chosen: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    kind, interface = algorithm_class(algorithm), source.interface
    require_fit(algorithm, interface.actions.kind, source.offline)
    settings = kind.Settings(**kind.defaults_for(interface, chosen) | chosen)

    obstacle = kind.why_not_fused(settings, interface)
    device = choose_device(settings.device, needs_torch=obstacle is not None)
    backend, reason = choose_backend(settings.backend, device, obstacle)
    whole_envs = -(-settings.num_envs // source.rows_per_env) * source.rows_per_env
    settings = dataclasses.replace(settings, device=device, backend=backend, num_envs=whole_envs)
    settings = kind.reconciled(settings, given)
    settings = dataclasses.replace(settings, threads=settings.threads or _threads(kind, settings, interface))

    weights = sum(a * b for a, b in itertools.pairwise(_layer_sizes(settings, interface)))
    require_memory(4 * _COPIES_OF_WEIGHTS * weights, "--hidden")
    if getattr(settings, "recurrent", False):  # A square matrix for each of three gates.
        require_memory(4 * _COPIES_OF_WEIGHTS * 3 * settings.memory_size**2, "--memory-size")
    require_memory(*kind.memory_needed(settings, interface))
    require_memory(source.least_memory(settings), "--num-envs or --workers")
    if getattr(settings, "warmup_frames", 0) >= (settings.frames or 1):
        warnings.warn(
            "--warmup-frames is no less than --frames, so this run will learn nothing.", stacklevel=5
        )
    return settings, [note for note in (source.note(settings), reason) if note]


def _threads(kind: Any, settings: Any, interface: Interface) -> int:
    if interface.features.image_scales:
        return usable_cores()
    return thread_count(_layer_sizes(settings, interface), kind.rows_per_update(settings))


def _layer_sizes(settings: Any, interface: Interface) -> list[int]:
    return [interface.features.vector_size, *settings.hidden, interface.actions.size]
