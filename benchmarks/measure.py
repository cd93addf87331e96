"""Measures one module of `benchmarks/groups/`: `python -m benchmarks.measure MODULE FILE ONLY TURNS`."""

import dataclasses
import datetime
import importlib
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import traceback
from pathlib import Path

import psutil
import torch

from benchmarks.groups.training import Race

_LIBRARIES = (
    "canter torch tensordict numpy numba gymnasium torchrl stable-baselines3 sbx-rl rejax jax mctx pgx ray"
)


def measure(groups: list, only: str, turns: int) -> dict:
    """A table for each group that ran, and the error of each that did not."""
    tables, failures = [], []
    for group in groups:
        if turns and isinstance(group, Race):
            group = dataclasses.replace(group, turns=turns)
        try:
            tables.append(group.measure(only))
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{group.name}: {error!r}")
    return {**environment(), "tables": [table for table in tables if table["rows"]], "failures": failures}


def environment() -> dict:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    hardware = [
        f"{os.cpu_count()} cores of {model[1] if model else platform.processor() or platform.machine()}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU",
        platform.system(),
    ]
    versions = {"Python": platform.python_version()}
    for library in _LIBRARIES.split():
        for installed in importlib.metadata.distributions(name=library):
            versions.setdefault(library, installed.version)
    return {"date": datetime.date.today().isoformat(), "hardware": ", ".join(hardware), "versions": versions}


def main(name: str, file: str, only: str, turns: str, *launched: str) -> int:
    module = importlib.import_module(f"benchmarks.groups.{name}")
    if hasattr(module, "LAUNCHER") and not launched:
        command = [sys.executable, "-m", "benchmarks.measure", name, file, only, turns, "launched"]
        return subprocess.call([*module.LAUNCHER, *command])
    Path(file).write_text(json.dumps(measure(module.GROUPS, only, int(turns))))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
