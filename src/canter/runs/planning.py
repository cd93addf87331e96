"""Chooses every setting of a new run, and refuses a run that cannot work before anything is built."""

import contextlib
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from canter.core.errors import UsageError, import_extra
from canter.core.ranks import rank_count
from canter.core.threads import usable_cores
from canter.runs.catalogue import algorithm_class, require_fit
from canter.runs.config import RunConfig, presets
from canter.runs.scaling import evenly_spread
from canter.sources.base import Source
from canter.sources.envs.source import EnvSource
from canter.sources.machine import choose_device, is_available, require_memory


def plan_run(
    algorithm: str,
    source: Source,
    given: Mapping[str, Any],
    chosen: Mapping[str, Any] | None = None,
    inherited: Mapping[str, Any] | None = None,
) -> tuple[RunConfig, list[str]]:
    """The run's whole config, and notes on it.

    `given` beats what is `inherited` from another run, then what auto has `chosen`, the preset, and the defaults.
    """
    if isinstance(source, EnvSource):
        require_fit(algorithm, source.interface.actions.kind, source.offline)
    kind = algorithm_class(algorithm).Settings
    preset = presets(algorithm).get(source.preset_name, {}) if given.get("preset", chosen is None) else {}
    defaults = source.defaults(kind) | preset | dict(chosen or {}) | dict(inherited or {})
    defaults |= kind(**defaults | dict(given))._implied()
    settings = kind(**defaults | dict(given))._with_one_length(given)
    if settings.init_from is None and hasattr(settings, "handover_frames"):
        settings.refuse_changed(["handover_frames"], "{} needs --init-from.")
    settings = source.fitted(
        replace(settings, device=choose_device(settings.device, source.wants_gpu(settings)))
    )
    settings = evenly_spread(settings, source.rows_per_env).reconciled(given)

    config = RunConfig(algorithm, source.name, _with_resources(settings, source))
    config.to_toml()  # Refuses what it could not store.
    notes = [
        source.note(_share_of_this_machine(settings)),
        preset and f"Using the preset for {source.preset_name}.",
    ]
    return config, [note for note in notes if isinstance(note, str)]


def fit_to_this_machine(config: RunConfig, source: Source, cores: int | None) -> tuple[RunConfig, list[str]]:
    """A stored run's config, which may have been edited, or come from a machine with a GPU or other `cores`."""
    settings, notes = config.settings, []
    if settings.ray:  # It may have been given another number of actors.
        settings = evenly_spread(settings, source.rows_per_env)
    with contextlib.suppress(RuntimeError):  # `choose_device` reads what torch does not.
        if not is_available(torch.device(settings.device)):
            notes.append(f"There is no {settings.device} here: going on with the CPU.")
            settings = replace(settings, device="cpu")
    if cores != usable_cores() < (settings.threads or 0):
        notes.append(
            f"This machine has fewer cores: going on with {usable_cores()} of {settings.threads} threads."
        )
        settings = replace(settings, threads=usable_cores())
    settings = replace(settings, device=choose_device(settings.device, source.wants_gpu(settings)))
    return replace(config, settings=_with_resources(settings, source)), notes


def _with_resources(settings: Any, source: Source) -> Any:
    """`settings` with their threads and backend. What this machine cannot hold is refused."""
    threads, memory = source.needs(_share_of_this_machine(settings))
    if memory:
        require_memory(sum(size for size, _ in memory), max(memory)[1])
    _require_extras(settings)
    threads = settings.threads or min(threads, max(usable_cores() // _neighbours(), 1))
    return replace(settings, threads=threads, backend=_backend(settings.backend))


def _neighbours() -> int:
    """The ranks on this machine, which share its cores and its memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if rank_count() > 1 else 1


def _share_of_this_machine(settings: Any) -> Any:
    if rank_count() == 1:
        return settings
    return replace(settings, num_envs=max(settings.num_envs // rank_count(), 1) * _neighbours())


def _backend(name: str) -> str:
    compilers = ("cl",) if sys.platform == "win32" else ("c++", "g++", "clang++")
    if name == "compile" and not any(map(shutil.which, compilers)):
        raise UsageError(
            "--backend compile needs a C++ compiler on the PATH. Install one, or use --backend auto."
        )
    return "fused" if name == "auto" else name


def _require_extras(settings: Any) -> None:
    if settings.tensorboard:
        import_extra("tensorboard", "tensorboard")
    for tracker in settings.track:
        import_extra(tracker, tracker)
