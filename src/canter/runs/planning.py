"""Chooses every setting of a new run, and refuses a run that cannot work before anything is built."""

import dataclasses
import itertools
import shutil
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from canter.algorithms.common.algorithm import Algorithm
from canter.algorithms.common.interface import Interface
from canter.algorithms.registry import algorithm_class, require_fit
from canter.core.atomic import describe_bytes
from canter.core.errors import UsageError, import_extra
from canter.data.storages.memory import memory_limit
from canter.fused.threads import thread_count, usable_cores
from canter.runs.config import RunConfig, presets
from canter.runs.sources import EnvSource

_COPIES_OF_WEIGHTS = 16  # Several networks, each with gradients, two moments and perhaps a target.


def plan_run(algorithm: str, source: EnvSource, given: Mapping[str, Any]) -> tuple[RunConfig, list[str]]:
    """The run's whole config, and notes on what was chosen. `given` beats the preset, which beats defaults."""
    kind, interface = algorithm_class(algorithm), source.interface
    require_fit(algorithm, interface.actions.kind, source.offline)
    preset = presets(algorithm).get(source.preset_name, {}) if given.get("preset", True) else {}
    chosen = preset | dict(given)
    settings: Any = kind.Settings(**kind.defaults_for(interface, chosen) | chosen)

    device = _device(settings.device, needs_torch=kind.why_not_fused(settings, interface) is not None)
    backend, reason = _backend(kind, settings, interface, device)
    whole_envs = -(-settings.num_envs // source.rows_per_env) * source.rows_per_env
    settings = dataclasses.replace(settings, device=device, backend=backend, num_envs=whole_envs)
    settings = kind.reconciled(settings, given)
    settings = dataclasses.replace(settings, threads=settings.threads or _threads(kind, settings, interface))

    weights = sum(a * b for a, b in itertools.pairwise(_layer_sizes(settings, interface)))
    _require_memory(4 * _COPIES_OF_WEIGHTS * weights, "--hidden")
    if getattr(settings, "recurrent", False):  # A square matrix for each of three gates.
        _require_memory(4 * _COPIES_OF_WEIGHTS * 3 * settings.memory_size**2, "--memory-size")
    _require_memory(*kind.memory_needed(settings, interface))
    _require_memory(source.least_memory(settings), "--num-envs or --workers")
    _require_extras(settings)
    if getattr(settings, "warmup_frames", 0) >= (settings.frames or 1):
        warnings.warn(
            "--warmup-frames is no less than --frames, so this run will learn nothing.", stacklevel=3
        )
    config = RunConfig(algorithm, source.name, settings)
    config.to_toml()  # Refuses what it could not store.
    notes = [source.note(settings), preset and f"Using the preset for {source.preset_name}.", reason]
    return config, [note for note in notes if note]


def fit_to_this_machine(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """A stored run's config, on the CPU if its device is not here."""
    _require_extras(config.settings)
    if _is_available(torch.device(config.settings.device)):
        return config, []
    return config.changed(device="cpu"), [
        f"There is no {config.settings.device} here: going on with the CPU."
    ]


def _require_extras(settings: Any) -> None:
    if settings.tensorboard:
        import_extra("tensorboard", "tensorboard")


def _require_memory(size: int, flags: str) -> None:
    if size > (limit := memory_limit()):
        raise UsageError(
            f"The run would need about {describe_bytes(size)} of memory, "
            f"and there are {describe_bytes(limit)}. Lower {flags}."
        )


def _device(name: str, needs_torch: bool) -> str:
    if name == "auto":  # A small MLP is quicker on the CPU.
        return "cuda" if needs_torch and torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device must be auto, cpu, cuda, cuda:N or mps: got {name}.") from None
    if not _is_available(device):
        raise UsageError(f"--device {name} is not available to torch on this machine. Use --device cpu.")
    return "cpu" if device.type == "cpu" else name


def _is_available(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()
    return device.type == "cpu" or (device.type == "mps" and torch.backends.mps.is_available())


def _backend(
    kind: type[Algorithm], settings: Any, interface: Interface, device: str
) -> tuple[str, str | None]:
    obstacle = kind.why_not_fused(settings, interface) or (
        None if device == "cpu" else "it runs on the CPU alone"
    )
    if settings.backend == "fused" and obstacle:
        raise UsageError(f"--backend fused does not fit this run: {obstacle}. Use --backend auto.")
    compilers = ("cl",) if sys.platform == "win32" else ("c++", "g++", "clang++")
    if settings.backend == "compile" and not any(map(shutil.which, compilers)):
        raise UsageError(
            "--backend compile needs a C++ compiler on the PATH. Install one, or use --backend auto."
        )
    if settings.backend != "auto":
        return settings.backend, None
    return ("torch", f"The fused backend does not fit: {obstacle}.") if obstacle else ("fused", None)


def _threads(kind: type[Algorithm], settings: Any, interface: Interface) -> int:
    if interface.features.image_scales:
        return usable_cores()
    return thread_count(_layer_sizes(settings, interface), kind.rows_per_update(settings))


def _layer_sizes(settings: Any, interface: Interface) -> list[int]:
    return [interface.features.vector_size, *settings.hidden, interface.actions.size]
