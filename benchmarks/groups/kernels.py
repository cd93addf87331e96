"""The shared kernels by themselves, for comparisons: in a whole workload, other work waters their changes down."""

import functools

import numpy as np

from benchmarks.harness import Group, Workload
from canter.core.scan import backward_scan
from canter.data.samplers.tree import SumTree


def scan(library, shape):
    rng = np.random.default_rng(0)
    yield functools.partial(backward_scan, rng.random(shape, np.float32), 0.95, rng.random(shape) < 0.1, 1)


def sum_tree(library, writes):
    rng = np.random.default_rng(0)
    tree, rows, uniform = SumTree(rng.random(100_000)), rng.integers(100_000, size=1024), rng.random(1024)
    yield functools.partial(tree.set, rows, uniform) if writes else functools.partial(tree.find, uniform)


WORKLOADS = [
    Workload("backward scan [64,512]", functools.partial(scan, shape=(64, 512))),
    Workload("backward scan [16,128,16]", functools.partial(scan, shape=(16, 128, 16))),
    Workload("sum tree, find 1,024", functools.partial(sum_tree, writes=False)),
    Workload("sum tree, set 1,024", functools.partial(sum_tree, writes=True)),
]
GROUPS = [Group("kernels", None, WORKLOADS, peer=None)]
