"""What this machine offers a run: memory and a device."""

import itertools
from typing import Any

import torch

from canter.core.atomic import describe_bytes
from canter.core.errors import UsageError
from canter.core.memory import memory_limit
from canter.core.threads import thread_count, usable_cores
from canter.sources.base import Needs

_BYTES_PER_WEIGHT = 64  # Several networks, each with gradients, two moments and perhaps a target.
_LEAST_BYTES_PER_ENV = 10_000  # Of one that is a Python object of its own.
_LEAST_BYTES_PER_WORKER = 30_000_000


def require_memory(size: int, flags: str) -> None:
    if size > (limit := memory_limit()):
        raise UsageError(
            f"The run would need about {describe_bytes(size)} of memory, "
            f"and there are {describe_bytes(limit)}. Lower {flags}."
        )


def needs_of_envs(settings: Any, widths: list[int], has_images: bool, objects: int) -> Needs:
    """For MLPs of those `widths`, from the input's to the output's, and for so many env objects."""
    weights = sum(a * b for a, b in itertools.pairwise(widths)) * max(
        getattr(settings, "num_critics", 0) // 2, 1
    )
    workers = 0 if getattr(settings, "ray", None) else min(settings.workers, settings.num_envs)
    memory = [(_BYTES_PER_WEIGHT * weights, "--hidden")]
    if getattr(settings, "recurrent", False):  # A square matrix for each of three gates.
        memory.append((_BYTES_PER_WEIGHT * 3 * settings.memory_size**2, "--memory-size"))
    if getattr(settings, "ray", None) in (None, "local"):  # Otherwise the envs may be on other machines.
        memory.append(
            (objects * _LEAST_BYTES_PER_ENV + workers * _LEAST_BYTES_PER_WORKER, "--num-envs or --workers")
        )
    return Needs(usable_cores() if has_images else thread_count(widths, settings._rows_per_update()), memory)


def choose_device(name: str, wants_gpu: bool) -> str:
    if name.lower() == "auto":
        return "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name := name.strip().lower())
    except RuntimeError:
        raise UsageError(f"--device must be auto, cpu, cuda, cuda:N or mps: got {name}.") from None
    if not is_available(device):
        raise UsageError(f"--device {name} is not available to torch on this machine. Use --device cpu.")
    return "cpu" if device.type == "cpu" else name


def is_available(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    if not hasattr(module := getattr(torch, device.type, torch), "is_available"):
        return False
    return module.is_available() and (device.index or 0) < module.device_count()
