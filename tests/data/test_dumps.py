import errno
import fractions
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from canter import data
from canter.core.archive import DamagedArchiveError
from canter.core.atomic import DiskFullError
from canter.core.errors import UsageError
from tests.data.steps import SAMPLERS, STORAGES, assert_same, assert_same_state, make_buffer, steps
from tests.peaks import result_and_peak

FIXTURES = Path(__file__).parent / "fixtures" / "version-1"


def filled(*kinds, **arguments):
    buffer = make_buffer(*kinds, **arguments)
    buffer.extend(steps(range(13)))
    return buffer


def train(buffer, start):
    """A few rounds of sampling, reprioritizing and writing, and what they drew."""
    drawn = []
    for number in range(start, start + 4):
        drawn.append(buffer.sample(4))
        buffer.update_priority(drawn[-1]["index"], drawn[-1]["observation"])
        buffer.add(steps(number))
    return torch.cat(drawn)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("way", ["dump", "torch.save"])
def test_a_loaded_buffer_goes_on_bit_for_bit(storage, sampler, way, tmp_path):
    arguments = {"batch_size": 4, "prefetch": 2} if way == "dump" else {"generator": torch.Generator()}
    buffer = filled(storage, sampler, **arguments)
    train(buffer, 13)
    buffer.dumps(tmp_path)
    state = buffer.state_dict()
    expected = train(buffer, 17)
    loaded = make_buffer(storage, sampler, **arguments)
    if way == "dump":
        loaded.loads(tmp_path)
    else:
        torch.save(state, file := io.BytesIO())
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(train(loaded, 17), expected)
    assert loaded.write_count == 21


def test_a_state_dict_outlives_the_buffer_that_loaded_it():
    state = filled("tensor", "prioritized slices", generator=0).state_dict()
    loaded = make_buffer("memmap", "prioritized slices")
    torch.save(state, file := io.BytesIO())  # With a seed's stream, whose state has 128-bit integers.
    assert_same_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True), state)
    loaded.load_state_dict(state)
    train(loaded, 13)
    assert_same_state(state, filled("tensor", "prioritized slices", generator=0).state_dict())


def test_beta_and_the_state_of_transforms_are_saved(tmp_path):
    buffer, loaded = (make_buffer(sampler="prioritized", transform=torch.nn.Linear(1, 1)) for _ in range(2))
    buffer.sampler.beta = 0.25
    buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert loaded.sampler.beta == 0.25
    assert_same_state(loaded.state_dict(), buffer.state_dict())
    with pytest.raises(UsageError, match="transforms"):
        make_buffer(sampler="prioritized").loads(tmp_path)


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (("list", "prioritized", 10), "storage is 'tensors'"),
        (("tensor", "random", 10), "sampler is 'PrioritizedSampler'"),
        (("tensor", "prioritized", 20), "max_size is 10"),
    ],
)
def test_a_dump_of_another_kind_of_buffer_is_refused(kinds, message, tmp_path):
    filled("tensor", "prioritized").dumps(tmp_path)
    with pytest.raises(UsageError, match=message):
        make_buffer(*kinds).loads(tmp_path)


def test_a_missing_or_damaged_dump_changes_nothing(tmp_path):
    buffer = make_buffer()
    buffer.add(steps(99))
    before = buffer.state_dict()
    with pytest.raises(FileNotFoundError, match="no dump"):
        buffer.loads(tmp_path)
    filled().dumps(tmp_path)
    whole = (tmp_path / "buffer.canter").read_bytes()
    for damaged in (whole[:-1], whole[: len(whole) // 2], b"", whole[:70] + b"?" + whole[71:]):
        (tmp_path / "buffer.canter").write_bytes(damaged)
        with pytest.raises(DamagedArchiveError, match="damaged"):
            buffer.loads(tmp_path)
    with pytest.raises(UsageError, match="not the state_dict"):
        buffer.load_state_dict({"_storage": {}})
    assert_same_state(buffer.state_dict(), before)


def test_a_full_disk_keeps_the_earlier_dump(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    buffer = filled()
    buffer.dumps(tmp_path)
    buffer.add(steps(13))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(DiskFullError, match="disk is full"):
        buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert buffer.write_count == 13


def test_objects_are_unpickled_only_on_request(tmp_path):
    buffer, loaded = data.ReplayBuffer(), data.ReplayBuffer()
    buffer.extend([{"plain": [1, 2.5, "x", None, (b"y",)]}])
    buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    buffer.add(fractions.Fraction(1, 3))
    buffer.dumps(tmp_path)
    with pytest.raises(UsageError, match="allow_pickle=True"):
        loaded.loads(tmp_path)
    assert (len(loaded), loaded[0]) == (1, buffer[0])
    loaded.loads(tmp_path, allow_pickle=True)
    assert loaded[:] == buffer[:]


def test_a_memmap_is_dumped_and_loaded_without_a_copy_in_memory(tmp_path):
    buffer, loaded = (data.ReplayBuffer(storage=data.LazyMemmapStorage(2000)) for _ in range(2))
    buffer.extend(rows := torch.rand(2000, 2000))
    _, peak = result_and_peak(lambda: (buffer.dumps(tmp_path), loaded.loads(tmp_path)))
    assert peak < rows.nbytes / 4
    assert torch.equal(loaded[:], rows)


ENDLESS_DUMPS = """
import itertools, sys, torch
from canter import data
buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(1000))
for number in itertools.count():
    buffer.extend(torch.full((1000, 1000), number))
    buffer.dumps(sys.argv[1])
    print(flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.004, 0.011, 0.03])
def test_a_process_killed_while_dumping_leaves_one_whole_dump(tmp_path, delay):
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS_DUMPS, str(tmp_path)], stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        time.sleep(delay)
        writer.kill()
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(1000))
    buffer.loads(tmp_path)
    assert buffer[:].unique().tolist() == [buffer.write_count // 1000 - 1]
    buffer.dumps(tmp_path)
    assert os.listdir(tmp_path) == ["buffer.canter"]


def fixture_buffer(name):
    """How the stored dumps were built. Each then got `fixture_steps` and drew one sample of 4."""
    if name == "tensors":
        storage = data.LazyTensorStorage(10, ndim=2, store_once={"observation": 1})
        sampler = SAMPLERS["prioritized slices"](10)
    else:
        storage, sampler = data.CompressedListStorage(10), data.SamplerWithoutReplacement()
    return data.TensorDictReplayBuffer(storage=storage, sampler=sampler, generator=0)


def fixture_steps(name):
    numbers = torch.arange(14).view(2, 7) if name == "tensors" else torch.arange(14)
    return steps(numbers).update({"td_error": numbers.float(), "wide": numbers[..., None] + torch.zeros(40)})


@pytest.mark.parametrize(
    ("name", "order", "next_sample"),
    [
        ("tensors", [5, 6, 2, 3, 4], [5, 6, 5, 6, 10, 11]),
        ("compressed", [10, 11, 12, 13, 4, 5, 6, 7, 8, 9], [8, 9, 4, 5, 7, 10]),
    ],
)
def test_dumps_of_format_version_1_still_open(name, order, next_sample):
    buffer = fixture_buffer(name)
    buffer.loads(FIXTURES / name)
    assert_same(buffer[:].exclude("index"), fixture_steps(name)[..., order])
    assert buffer.sample(6)["number"].tolist() == next_sample
