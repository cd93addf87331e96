"""The losses under `torch.compile`. The first run compiles for ten minutes; then inductor's cache serves it."""

from benchmarks.groups.losses import workloads
from benchmarks.harness import Group, devices

# All that `reduce-overhead` adds is CUDA graphs, so on a CPU it would time the same code again.
MODES = {"cpu": ["default"], "cuda": ["default", "reduce-overhead"]}

GROUPS = [
    Group("losses, compiled", 1, workloads(device, *MODES[device]), threads=1, device=device)
    for device in devices()
]
