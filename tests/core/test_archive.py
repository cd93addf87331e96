import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tensordict import TensorDict

from canter.core.archive import DamagedArchiveError, read_archive, write_archive
from canter.core.errors import UsageError
from tests.peaks import result_and_peak

FORMAT = {"kind": "test", "version": 1}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert repr(found) == repr(expected)


keys = st.text(max_size=3) | st.integers() | st.tuples(st.text(max_size=2), st.integers())
arrays = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | arrays
trees = st.recursive(leaves, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(keys, x), max_leaves=8)


@given(trees, st.booleans())
def test_any_tree_comes_back(tmp_path_factory, tree, mapped):
    path = tmp_path_factory.mktemp("archive") / "tree"
    write_archive(path, tree, **FORMAT)
    assert_same(read_archive(path, mapped=mapped, **FORMAT), tree)


@pytest.mark.parametrize("mapped", [False, True])
def test_tensors_and_training_state_come_back(tmp_path, mapped):
    net = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    tree = {
        "optimizer": optimizer.state_dict(),
        "numpy stream": np.random.default_rng(0).bit_generator.state,
        "torch stream": torch.get_rng_state(),
        "scalars": [np.float64(0.1), np.int8(3), np.bool_(True), math.nan, -math.inf, 2**200],
        "tensors": [
            torch.rand(3).bfloat16(),
            torch.tensor(True),
            torch.zeros(0, 2),
            torch.ones(1).expand(3),
            torch.rand(2, dtype=torch.complex64).conj(),
            torch.rand(700, 900).T,
        ],
        "strided": np.random.rand(2, 400_000)[:, ::2],
    }
    write_archive(tmp_path / "new" / "state", tree, **FORMAT)
    assert_same(read_archive(tmp_path / "new" / "state", mapped=mapped, **FORMAT), tree)


@pytest.mark.parametrize("mapped", [False, True])
def test_every_changed_byte_and_every_truncation_is_noticed(tmp_path, mapped):
    path = tmp_path / "state"
    write_archive(path, {"a": np.arange(5), "b": torch.ones(2), "c": b"xyz"}, **FORMAT)
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for number, damaged in enumerate([*flipped, *(whole[:i] for i in range(len(whole))), whole + b"\0"]):
        (path := tmp_path / str(number)).write_bytes(damaged)
        with pytest.raises(DamagedArchiveError, match="damaged"):
            read_archive(path, mapped=mapped, **FORMAT)


def test_another_kind_or_a_newer_version_is_refused_but_is_not_damage(tmp_path):
    write_archive(tmp_path / "state", 7, kind="test", version=2)
    assert read_archive(tmp_path / "state", kind="test", version=3) == 7
    with pytest.raises(UsageError, match=r"version 2.*Upgrade") as caught:
        read_archive(tmp_path / "state", **FORMAT)
    assert not isinstance(caught.value, DamagedArchiveError)
    with pytest.raises(UsageError, match="holds a test, not a checkpoint"):
        read_archive(tmp_path / "state", kind="checkpoint", version=2)


@pytest.mark.parametrize("value", [{1}, np.array([None]), torch.eye(2).to_sparse(), TensorDict(a=1)])
def test_what_would_need_pickle_is_refused_by_name(tmp_path, value):
    with pytest.raises(TypeError, match=r"tree\['a'\]\[1\]"):
        write_archive(tmp_path / "state", {"a": [0, value]}, **FORMAT)
    assert not list(tmp_path.iterdir())


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="is a folder"):
        write_archive(tmp_path, 1, **FORMAT)
    with pytest.raises(UsageError, match="is a folder"):
        read_archive(tmp_path, **FORMAT)


def test_large_arrays_are_streamed_both_ways(tmp_path):
    strided = np.arange(4_000_000).reshape(2, -1)[:, ::2]

    def there_and_back():
        write_archive(tmp_path / "state", strided, **FORMAT)
        return read_archive(tmp_path / "state", mapped=True, **FORMAT)

    found, peak = result_and_peak(there_and_back)
    assert peak < strided.nbytes / 4
    assert np.array_equal(found, strided)
    assert not found.flags.writeable
