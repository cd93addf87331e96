"""Replay buffers against TorchRL's, the tensor codec against NumPy, and the cost of ten times the rows."""

import functools
import io
import itertools
import pickle
import warnings

import numpy as np
import safetensors.torch
import torch
from tensordict import TensorDict

from benchmarks.harness import Group, Workload, devices, part
from canter.data.arrays import Column, from_bytes, to_bytes, to_host

STORAGES = {"list": "ListStorage", "tensor": "LazyTensorStorage", "memmap": "LazyMemmapStorage"}
SAMPLERS = {
    "random": lambda data, size: data.RandomSampler(),
    "without replacement": lambda data, size: data.SamplerWithoutReplacement(),
    "prioritized": lambda data, size: data.PrioritizedSampler(size, 0.7, 0.5),
    "slices": lambda data, size: data.SliceSampler(slice_len=8),
    "prioritized slices": lambda data, size: data.PrioritizedSliceSampler(size, 0.7, 0.5, slice_len=8),
}
BATCH, CHUNK = 256, 100_000


def episode_ends(count):
    return (torch.arange(count) % 100 == 99)[:, None]


def images(count):
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return TensorDict({"state": torch.randn(count, 5), "pixels": pixels}, [count])


def image_episodes(count):
    return images(count).set(("next", "done"), episode_ends(count))


def transitions(count):
    following = {
        "observation": torch.randn(count, 17),
        "reward": torch.randn(count, 1),
        "done": episode_ends(count),
        "terminated": episode_ends(count),
    }
    step = {"observation": torch.randn(count, 17), "action": torch.randn(count, 6), "next": following}
    return TensorDict(step, [count])


@functools.cache
def _drawn(rows, count):
    return rows(count)


def chunk(rows, count):
    """Drawn once, since drawing takes longer than filling. A buffer may add keys to its copy."""
    return _drawn(rows, count).copy()


def make_buffer(library, storage, sampler, size, rows, device="cpu"):
    data = part(library, "data")
    place = {} if device == "cpu" else {"device": device}
    buffer = data.TensorDictReplayBuffer(
        storage=getattr(data, STORAGES[storage])(size, **place),
        sampler=SAMPLERS[sampler](data, size),
        batch_size=BATCH,
    )
    for _ in range(max(size // CHUNK, 1)):
        buffer.extend(chunk(rows, min(size, CHUNK)))
    return buffer


def sample(library, **setting):
    yield make_buffer(library, **setting).sample


def iterate(library, **setting):
    buffer = make_buffer(library, **setting)
    batches = itertools.chain.from_iterable(itertools.repeat(buffer))
    yield lambda: next(batches)


def populate(library, rows, **setting):
    buffer, batch = make_buffer(library, rows=rows, **setting), rows(400)
    yield lambda: buffer.extend(batch)


def reprioritize(library, **setting):
    buffer, errors = make_buffer(library, **setting), torch.rand(BATCH)
    yield lambda: buffer.update_tensordict_priority(buffer.sample().set("td_error", errors))


def extend_and_sample(library, size, compiled):
    data = part(library, "data")
    # TorchRL must be told that a buffer will be compiled; ours needs no telling.
    hint = {"compilable": True} if compiled and library == "torchrl" else {}
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(size, **hint), batch_size=3, **hint)
    batch = torch.randn(10_000, 1)

    def step(batch):
        buffer.extend(batch)
        return buffer.sample()

    if compiled:
        torch.compiler.reset()
        step = torch.compile(step)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(
            size // len(batch) + 3
        ):  # Until it is full, so that nothing compiles while it is timed.
            step(batch)
    yield lambda: step(batch)


def workload(name, setup, quick=True, **setting):
    return Workload(name, functools.partial(setup, **setting), quick=quick)


def sampler_workloads(*samplers, device="cpu"):
    for storage, sampler in itertools.product(STORAGES if device == "cpu" else ["tensor"], samplers):
        if storage == "list" and "slices" in sampler:  # TorchRL has no slices of a list.
            continue
        rows = image_episodes if "slices" in sampler else images
        settings = {"images": {"rows": rows, "size": 4000 if storage == "list" else 10_000}}
        if storage != "list":  # A million TensorDicts take TorchRL minutes to write.
            settings["transitions"] = {"rows": transitions, "size": 1_000_000}
        for kind, setting in settings.items():
            for work in (sample, iterate, populate, *[reprioritize] * sampler.startswith("prioritized")):
                name = f"{work.__name__} {kind}, {storage}, {sampler}"
                quick = (storage, kind) != ("memmap", "transitions")
                yield workload(name, work, quick, storage=storage, sampler=sampler, device=device, **setting)


def capacity_workloads():
    for compiled, size in itertools.product((False, True), (10**4, 10**5, 10**6)):
        name = f"extend and sample, {'compiled' if compiled else 'eager'}, capacity {size:,}"
        yield workload(name, extend_and_sample, quick=not compiled, size=size, compiled=compiled)


def through_canter(tensor):
    rows = to_host(tensor)[None]
    return torch.from_numpy(from_bytes(to_bytes(rows), Column.of(rows))[0])


def through_numpy(tensor):
    array = tensor.numpy()
    # The bytearray makes the result writable, as every other way's is.
    return torch.from_numpy(np.frombuffer(bytearray(array.tobytes()), array.dtype).reshape(array.shape))


def through_torch_save(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


ROUND_TRIPS = {
    "canter": through_canter,
    "NumPy": through_numpy,
    "pickle": lambda tensor: pickle.loads(pickle.dumps(tensor)),
    "torch.save": through_torch_save,
    "safetensors": lambda tensor: safetensors.torch.load(safetensors.torch.save({"data": tensor}))["data"],
}


def round_trip(way, shape, dtype):
    tensor = torch.randint(256, shape).to(dtype)
    assert torch.equal(ROUND_TRIPS[way](tensor), tensor)
    yield functools.partial(ROUND_TRIPS[way], tensor)


BYTES = [
    Workload(
        f"{list(shape)} {dtype} to bytes and back", functools.partial(round_trip, shape=shape, dtype=dtype)
    )
    for shape, dtype in [((17,), torch.float32), ((4, 84, 84), torch.uint8), ((1000, 1000), torch.float32)]
]


def sample_at_scale(side, sampler):
    size = 10_000_000 if side == "canter" else 1_000_000
    buffer = make_buffer("canter", "tensor", sampler, size, transitions)
    if sampler.startswith("prioritized"):
        buffer.update_priority(torch.arange(size), torch.rand(size))
    yield buffer.sample


SCALING = [
    Workload(f"ten million rows, {sampler}", functools.partial(sample_at_scale, sampler=sampler), quick=False)
    for sampler in SAMPLERS
]

COMMON = ("random", "without replacement", "prioritized", "slices")
BRIEFLY = {"turns": 5, "turn_seconds": 0.04, "threads": 1}

GROUPS = [
    Group("replay", 6, [*sampler_workloads(*COMMON), *capacity_workloads()], **BRIEFLY),
    *(
        Group("replay", 6, list(sampler_workloads(*COMMON, device=device)), device=device, **BRIEFLY)
        for device in devices()[1:]
    ),
    # Apart, since TorchRL scans every row for these, and ratios in the hundreds would flatter the mean.
    Group("prioritized slices", 6, list(sampler_workloads("prioritized slices")), **BRIEFLY),
    Group("bytes", 1 / 1.5, BYTES, peer="NumPy", turn_seconds=0.02),
    *(
        Group("bytes", None, BYTES, peer=way, turn_seconds=0.02)
        for way in ("pickle", "torch.save", "safetensors")
    ),
    Group("ten times the rows", 1 / 2, SCALING, peer="one million rows", **BRIEFLY),
]
