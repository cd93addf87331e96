import math
import pickle

import pytest
import torch
import torchrl.data
from hypothesis import given
from hypothesis import strategies as st

from canter.core import specs
from canter.core.specs import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded

LEAVES = [
    ("Bounded", (-1, 2, (3,)), {}),
    ("Bounded", (0, 255, (2, 2)), {"dtype": torch.uint8}),
    ("Bounded", (torch.zeros(3), torch.arange(3.0)), {}),
    ("Unbounded", (), {}),
    ("Unbounded", ((2, 3),), {"dtype": torch.int64}),
    ("Categorical", (3,), {}),
    ("Categorical", (2, (1,)), {"dtype": torch.bool}),
    ("OneHot", (4,), {}),
    ("OneHot", (4, (2, 4)), {"dtype": torch.int64}),
    ("MultiCategorical", ([2, 5],), {}),
    ("Binary", (3,), {}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), LEAVES)
def test_leaves_agree_with_torchrl(name, args, kwargs):
    ours, theirs = (getattr(library, name)(*args, **kwargs) for library in (specs, torchrl.data))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert torch.equal(ours.zero((2,)), theirs.zero((2,)))
    assert ours.rand((5,)).shape == theirs.rand((5,)).shape
    for _ in range(10):
        assert theirs.is_in(ours.rand())
        assert ours.is_in(theirs.rand())


@given(st.sampled_from(LEAVES), st.lists(st.integers(1, 3), min_size=1, max_size=2))
def test_expanding_then_indexing_gives_the_spec_back(leaf, batch):
    spec = getattr(specs, leaf[0])(*leaf[1], **leaf[2])
    expanded = spec.expand(*batch, *spec.shape)
    assert expanded.is_in(spec.rand(batch))
    assert expanded[(0,) * len(batch)] == spec == spec.clone() == pickle.loads(pickle.dumps(spec))
    assert expanded != spec


@pytest.mark.parametrize(
    ("low", "high"), [(0, math.inf), (-math.inf, 0), (-math.inf, math.inf), (-3e38, 3e38)]
)
def test_draws_from_open_bounds_are_finite_and_inside(low, high):
    draws = Bounded(low, high, (1,)).rand((1000,))
    assert draws.isfinite().all()
    assert ((draws >= low) & (draws <= high)).all()
    assert draws.unique().numel() > 900


def test_draws_cover_every_option_and_follow_torchs_seed():
    assert Bounded(0, 3, (), dtype=torch.int64).rand((200,)).unique().tolist() == [0, 1, 2, 3]
    assert OneHot(3).rand((200,)).any(0).all()
    draws = []
    for _ in range(2):
        torch.manual_seed(1)
        draws.append(Unbounded(4).rand())
    assert torch.equal(*draws)


def test_projection_lands_on_the_nearest_allowed_value():
    assert Bounded(-1, 1, (2,)).project(torch.tensor([-3.0, 0.5])).tolist() == [-1, 0.5]
    assert Categorical(3, (3,)).project(torch.tensor([-1.0, 1.4, 7.0])).tolist() == [0, 1, 2]
    assert OneHot(3).project(torch.tensor([0.1, 0.5, 0.2])).tolist() == [False, True, False]
    assert MultiCategorical([2, 5]).project(torch.tensor([4, 4])).tolist() == [1, 4]
    assert Binary(2).project(torch.tensor([0.2, 3.0])).tolist() == [0, 1]


def test_a_violation_names_the_index_and_value():
    spec = Bounded(-1, 1, (2,))
    assert spec._violation(torch.tensor([0.0, 1.5])) == "holds 1.5 at index [1]"
    assert "float64" in spec._violation(torch.zeros(2, dtype=torch.float64))
    assert "shape [3]" in spec._violation(torch.zeros(3))
    assert not Unbounded().is_in(torch.tensor([math.nan]))
    assert not OneHot(2).is_in(torch.tensor([True, True]))
    assert not Categorical(2).is_in(torch.tensor(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Bounded(1, 0, (1,)),
        lambda: Bounded(torch.zeros(2), 1, (3,)),
        lambda: Categorical(0),
        lambda: OneHot(3, (2,)),
        lambda: OneHot(3)[0],
        lambda: Composite(a=Unbounded(2), shape=(3,)),
        lambda: Composite(shape=(3,), names=["a", "b"]),
    ],
)
def test_impossible_specs_are_refused(make):
    with pytest.raises(ValueError, match=r"\w+"):
        make()


def nested():
    agents = Composite(position=Unbounded((4, 2, 3)), shape=(4, 2))
    return Composite({("info", "level"): Categorical(5, (4,))}, agents=agents, shape=(4,), names=["env"])


def test_composite_fills_named_nested_tensordicts():
    data = nested().rand((7,))
    assert data.names == [None, "env"]
    assert data["agents"].batch_size == (7, 4, 2)
    assert nested().zero().names == ["env"]
    assert nested().is_in(data)
    assert not nested().is_in(data.exclude("agents"))
    data["info", "level"] += 5
    assert not nested().is_in(data)
    assert nested().is_in(nested().project(data))


def test_composite_indexes_expands_and_moves():
    spec = nested()
    assert spec[0]["agents", "position"].shape == spec[..., 0]["agents", "position"].shape == (2, 3)
    assert spec[1:3].names == ["env"]
    assert spec.expand(6, 4).names == [None, "env"]
    assert spec.expand(6, 4)[0] == spec
    assert spec.to("meta").zero()["agents", "position"].is_meta
    copy = spec.clone()
    del copy["info", "level"]
    assert copy.keys() == ["agents"]
    assert ("info", "level") in spec
