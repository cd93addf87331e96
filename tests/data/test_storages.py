import collections
import errno
import os
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

from canter import data
from canter.core.atomic import DiskFullError
from canter.core.errors import UsageError
from tests.data.steps import SAMPLERS, STORAGES, assert_same, assert_same_state, make_buffer, steps

Transition = collections.namedtuple("Transition", "state reward note")


@pytest.mark.parametrize("storage", STORAGES)
def test_every_dtype_shape_and_container_comes_back(storage, tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.complex64]
    rows = {
        "dtypes": [(torch.rand(3, 70) * 2).floor().to(dtype) for dtype in dtypes],
        "shapes": (torch.rand(3), torch.zeros(3, 0), torch.rand(5, 3).T, torch.ones(1, 2).expand(3, 2)),
        "nested": {"nan": torch.full((3,), torch.nan), "graph": torch.ones(3, requires_grad=True) * 2},
    }
    buffer, loaded = (data.ReplayBuffer(storage=STORAGES[storage](5)) for _ in range(2))
    buffer.extend(rows)
    buffer.add(buffer[0])
    buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    found = loaded[[3, 1, 2]]
    torch.testing.assert_close(found, rows, rtol=0, atol=0, equal_nan=True)
    assert (type(found["dtypes"]), type(found["shapes"])) == (list, tuple)
    assert not found["nested"]["graph"].requires_grad


def test_a_tensor_storage_takes_numbers_arrays_and_lists_of_items():
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(1e1))
    buffer.extend([5, 6])
    buffer.add(7)
    buffer.extend(np.array([8], np.int32))
    buffer.extend([])
    assert buffer[:].tolist() == [5, 6, 7, 8]
    buffer = make_buffer()
    buffer.extend(steps([1, 2]).unbind(0))
    buffer.extend(lazy_stack([steps(3), steps(4)]))
    assert buffer["number"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("storage", ["tensor", "memmap"])
@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda td: td.set(("next", "reward"), torch.ones(4, 2)), r"'reward'.*\[2\].*\[1\]"),
        (lambda td: td.set("observation", torch.ones(4)), "'observation'"),
        (lambda td: td.exclude(("next", "truncated")), "lacks .*'truncated'"),
        (lambda td: td.set("extra", torch.ones(4)), "has 'extra'"),
        (lambda td: td.set("number", torch.rand(4)), "'number' is float32.*int64"),
        (lambda td: td.set("note", "text"), "'note' is a NonTensor"),
        (lambda td: td.set("note", list("abcd")), "'note' is a NonTensor"),
        (lambda td: td.set("group", lazy_stack([td[0], td[1], td[2], td[3].exclude("number")])), "'group'"),
        (lambda td: [td[0], td[1].exclude("number")], "'number'"),
        (lambda td: lazy_stack([td[0], td[1].set("extra", torch.ones(1))]), "'extra'"),
    ],
)
def test_a_refused_write_names_the_key_and_changes_nothing(storage, spoil, named):
    buffer = make_buffer(storage, "prioritized slices", size=6)
    buffer.extend(steps(range(5)))
    before = buffer.state_dict()
    with pytest.raises(UsageError, match=named):
        buffer.extend(spoil(steps(range(5, 9))))
    assert_same_state(buffer.state_dict(), before)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_integers_go_into_a_column_of_floats_unless_they_would_be_rounded(dtype):
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(4, device=None))
    largest = 2 ** (np.finfo(dtype).nmant + 1)
    buffer.add(dtype(0.5))
    buffer.extend([1, -largest])
    for rounded in (largest + 1, -largest - 1):
        with pytest.raises(UsageError, match="would change its values"):
            buffer.add(rounded)
    assert buffer[:].tolist() == [0.5, 1, -largest]


def test_a_refused_first_write_fixes_no_layout():
    buffer = make_buffer(sampler="slices")
    with pytest.raises(UsageError, match="'done'"):
        buffer.extend(steps(range(4)).exclude("next"))
    with pytest.raises(UsageError, match="'b' has shape"):
        buffer.extend_flat({"a": np.ones(3), "b": np.ones(4)})
    assert len(buffer.extend(steps(range(4)))) == 4


@pytest.mark.parametrize("storage", ["list", "compressed"])
def test_a_list_holds_any_object(storage):
    buffer = data.ReplayBuffer(storage=STORAGES[storage](10))
    buffer.extend([5, 6, 7])
    assert (buffer[1:], buffer[-1]) == ([6, 7], 7)
    items = ["text", None, {1, 2}, [], {3: "x"}]
    buffer.extend(items)
    assert buffer[3:] == items
    buffer.extend([torch.ones(2), torch.ones(3)])
    assert [len(tensor) for tensor in buffer[-2:]] == [2, 3]
    assert len(buffer.sample(4)) == 4


def test_a_list_stacks_the_tensors_inside_its_items():
    buffer, state = data.ReplayBuffer(), torch.zeros(2)
    for number in range(3):
        buffer.add(Transition({"x": state.fill_(number), "y": np.full(1, number)}, number / 2, str(number)))
    found = buffer[:]
    assert found.state["x"].tolist() == [[0, 0], [1, 1], [2, 2]]
    assert found.state["y"].tolist() == [[0], [1], [2]]
    assert (found.reward.tolist(), found.note) == ([0, 0.5, 1], ["0", "1", "2"])


def test_tensordicts_with_text_and_unlike_shapes_are_sampled_and_saved_without_pickle(tmp_path):
    buffer, loaded = (make_buffer("list", "prioritized slices") for _ in range(2))
    buffer.extend([steps(n).update({"text": f"step {n}", "tokens": torch.ones(n)}) for n in range(4)])
    buffer.extend(steps(range(4, 8)).set("text", ["step 4", "step 5", "step 6", "step 7"]))
    buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    sample = loaded.sample(20)
    assert [step["text"] for step in sample] == [f"step {n}" for n in sample["index"][:, 0].tolist()]
    assert sample["next", "truncated"][:, 0].tolist() == [False, True] * 10
    assert loaded[3]["tokens"].shape == (3,)


def test_a_trajectory_with_text_is_read_by_its_index():
    buffer = make_buffer("list")
    buffer.add(steps(range(3)).set("text", "go"))
    assert_same(buffer[0].exclude("text"), steps(range(3)))


def test_a_list_keeps_its_order_after_a_dict_with_the_same_keys():
    buffer = data.ReplayBuffer()
    buffer.extend([{"1": torch.ones(()), "0": torch.zeros(())}, [torch.zeros(()), torch.ones(())]])
    assert buffer[1] == [0, 1]


@pytest.mark.parametrize(
    "item",
    [np.zeros(200), {"pixels": torch.zeros(200), "action": 1}, TensorDict(x=torch.zeros(200), y="text")],
)
def test_an_item_that_is_not_compressed_gives_a_warning(item):
    with pytest.warns(UserWarning, match="uncompressed"):
        data.ReplayBuffer(storage=data.CompressedListStorage(8)).add(item)


def test_compression_saves_space():
    buffer = data.ReplayBuffer(storage=data.CompressedListStorage(8, compression_level=5))
    frames = torch.arange(8, dtype=torch.uint8).view(8, 1, 1).expand(8, 84, 84)
    buffer.extend(frames)
    assert len(buffer.state_dict()["storage"]["bytes"]) < frames.numel() / 100
    assert torch.equal(buffer[:], frames)


def test_a_used_memmap_folder_is_refused_or_never_read(tmp_path):
    first, late = (
        data.ReplayBuffer(storage=data.LazyMemmapStorage(4, scratch_dir=tmp_path)) for _ in range(2)
    )
    first.extend(torch.arange(4))
    with pytest.raises(UsageError, match="existsok"):
        data.LazyMemmapStorage(4, scratch_dir=tmp_path)
    with pytest.raises(UsageError, match="existsok"):
        late.extend(torch.arange(4))
    if os.name == "nt":
        del first  # Windows does not replace a file that is mapped.
    second = data.ReplayBuffer(storage=data.LazyMemmapStorage(4, scratch_dir=tmp_path, existsok=True))
    assert len(second) == 0
    second.add(9)
    assert second.sample(20).tolist() == [9] * 20
    assert os.name == "nt" or first[:].tolist() == [0, 1, 2, 3]


def test_a_memmap_may_be_larger_than_memory(monkeypatch, tmp_path):
    monkeypatch.setattr("canter.core.memory.memory_limit", lambda: 1000)
    with pytest.raises(MemoryError, match="more than the 1 kB of memory"):
        make_buffer("tensor", size=1000).extend(steps(range(4)))
    buffer = make_buffer("memmap", size=1000)
    buffer.extend(steps(range(1000)))
    assert_same(buffer[:].exclude("index"), steps(range(1000)))


@pytest.mark.parametrize(("storage", "message"), [("tensor", "of memory"), ("memmap", "disk is too full")])
@pytest.mark.parametrize("sampler", ["random", "prioritized slices"])
def test_a_capacity_that_cannot_be_held_is_refused_at_once(storage, sampler, message):
    buffer = make_buffer(storage, sampler, size=10**15)
    with pytest.raises(UsageError, match=message) as caught:
        buffer.extend(steps(range(4)))
    assert "23,000.0 TB" in str(pickle.loads(pickle.dumps(caught.value)))  # As from a worker.
    assert len(buffer) == 0


def test_a_disk_that_cannot_give_the_space_leaves_no_file(monkeypatch, tmp_path):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    buffer = data.ReplayBuffer(storage=data.LazyMemmapStorage(4, scratch_dir=tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", fail, raising=False)
        with pytest.raises(DiskFullError, match="too full"):
            buffer.add(1)
    assert not list(tmp_path.iterdir())
    assert buffer.add(1) == 0


@pytest.mark.parametrize("device", ["meta", "cuda"])
@pytest.mark.parametrize("sampler", ["random", "prioritized", "slices"])
def test_samples_are_wholly_on_the_storages_device(device, sampler):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    storage = data.LazyTensorStorage(10, device=device)
    buffer = data.TensorDictReplayBuffer(storage=storage, sampler=SAMPLERS[sampler](10))
    buffer.extend(steps(range(13)))
    assert {value.device.type for value in buffer.sample(4).values(True, True)} == {device}
    flat = buffer.sample_flat(4)
    assert {flat[key].device.type for key in flat if key != "index"} == {device}
    assert isinstance(buffer[0], TensorDict)
