"""What this machine offers a run: memory, a device and a backend."""

import dataclasses
import shutil
import sys
from typing import Any

import torch

from canter.core.atomic import describe_bytes
from canter.core.errors import UsageError
from canter.data.storages.memory import memory_limit

_LEAST_BYTES_PER_ENV = 10_000  # Of one that is a Python object of its own.
_LEAST_BYTES_PER_WORKER = 30_000_000


def require_memory(size: int, flags: str) -> None:
    if size > (limit := memory_limit()):
        raise UsageError(
            f"The run would need about {describe_bytes(size)} of memory, "
            f"and there are {describe_bytes(limit)}. Lower {flags}."
        )


def least_env_memory(objects: int, settings: Any) -> int:
    """The bytes that so many env objects and the run's workers take at the very least."""
    return objects * _LEAST_BYTES_PER_ENV + min(settings.workers, settings.num_envs) * _LEAST_BYTES_PER_WORKER


def placed(settings: Any, obstacle: str | None) -> tuple[Any, list[str]]:
    """`settings` with a device and a backend, and any note on why that is not the fused one."""
    device = choose_device(settings.device, needs_torch=obstacle is not None)
    backend, reason = choose_backend(settings.backend, device, obstacle)
    return dataclasses.replace(settings, device=device, backend=backend), [reason] if reason else []


def choose_device(name: str, needs_torch: bool) -> str:
    if name == "auto":  # A small MLP is quicker on the CPU.
        return "cuda" if needs_torch and torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device must be auto, cpu, cuda, cuda:N or mps: got {name}.") from None
    if not is_available(device):
        raise UsageError(f"--device {name} is not available to torch on this machine. Use --device cpu.")
    return "cpu" if device.type == "cpu" else name


def is_available(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count()
    return device.type == "cpu" or (device.type == "mps" and torch.backends.mps.is_available())


def choose_backend(name: str, device: str, obstacle: str | None) -> tuple[str, str | None]:
    """The backend, and why it is not the fused one. `obstacle` is what keeps that from the networks."""
    obstacle = obstacle or (None if device == "cpu" else "it runs on the CPU alone")
    if name == "fused" and obstacle:
        raise UsageError(f"--backend fused does not fit this run: {obstacle}. Use --backend auto.")
    compilers = ("cl",) if sys.platform == "win32" else ("c++", "g++", "clang++")
    if name == "compile" and not any(map(shutil.which, compilers)):
        raise UsageError(
            "--backend compile needs a C++ compiler on the PATH. Install one, or use --backend auto."
        )
    if name != "auto":
        return name, None
    return ("torch", f"The fused backend does not fit: {obstacle}.") if obstacle else ("fused", None)
