"""Chooses every setting of a new run, and refuses a run that cannot work before anything is built."""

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


def plan_run(algorithm: str, source: Source, given: Mapping[str, Any]) -> tuple[RunConfig, list[str]]:
    """The run's whole config, and notes on what was chosen. `given` beats the preset, which beats defaults."""
    if isinstance(source, EnvSource):
        require_fit(algorithm, source.interface.actions.kind, source.offline)
    kind = algorithm_class(algorithm).Settings
    preset = presets(algorithm).get(source.preset_name, {}) if given.get("preset", True) else {}
    settings = kind(**source.defaults(kind) | preset | dict(given))
    settings = source.fitted(
        replace(settings, device=choose_device(settings.device, source.wants_gpu(settings)))
    )
    settings = evenly_spread(settings, source.rows_per_env).reconciled(given)

    here, neighbours = settings, 1
    if rank_count() > 1:  # The ranks on this machine share its cores and its memory.
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        here = replace(settings, num_envs=settings.num_envs // rank_count() * neighbours)
    threads, memory = source.needs(here)
    for size, flags in memory:
        require_memory(size, flags)
    threads = settings.threads or min(threads, max(usable_cores() // neighbours, 1))
    settings = replace(settings, threads=threads, backend=_backend(settings.backend))

    _require_extras(settings)
    config = RunConfig(algorithm, source.name, settings)
    config.to_toml()  # Refuses what it could not store.
    notes = [source.note(here), preset and f"Using the preset for {source.preset_name}."]
    return config, [note for note in notes if isinstance(note, str)]


def fit_to_this_machine(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """A stored run's config, on the CPU if its device is not here."""
    _require_extras(config.settings)
    if is_available(torch.device(device := config.settings.device)):
        return config, []
    return config.changed(device="cpu"), [f"There is no {device} here: going on with the CPU."]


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
