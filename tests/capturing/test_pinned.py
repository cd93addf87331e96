"""Captured calls on arrays, and the short cuts behind every replay."""

import numpy as np
import pytest
import torch
from torch import nn

import canter
from canter.capturing.pinned import OnArrays
from canter.capturing.running import program, tensors


def test_a_call_on_arrays_follows_its_inputs_constants_and_weights():
    net, state = nn.Linear(3, 2), {"scale": 1.0}

    @torch.no_grad()
    def function(inputs, power):
        return {"y": net(inputs["x"]) ** power * state["scale"], "x": inputs["x"].t()}

    call, rng = OnArrays(function), np.random.default_rng(0)
    for turn in range(16):
        inputs, power = {"x": rng.random((4 + (turn == 9), 3), np.float32)}, 1 + (turn > 12)
        state["scale"] = 2.0 if turn in (5, 6) else 1.0
        if turn == 7:
            net.weight.data = net.weight.data + 1
        expected = function({"x": torch.from_numpy(inputs["x"])}, power)
        for key, result in call(inputs, power).items():
            np.testing.assert_allclose(result, expected[key], rtol=1e-5)
    assert call._last.ready()


def test_one_plan_serves_any_number_of_rows_up_to_its_size():
    call = OnArrays(lambda inputs: {"y": inputs["x"].sum(1)})
    for rows in 8, 3, 1, 8:
        x = np.arange(2.0 * rows).reshape(rows, 2)
        np.testing.assert_equal(call.padded({"x": x}, 8)["y"], x.sum(1))
    assert len(call._pinned) == 1


CHANGES = {
    "moved": lambda weight: setattr(weight, "data", weight.data.clone()),
    "shifted": lambda weight: setattr(weight, "data", weight.data.as_strided((2, 2), (2, 1), 1)),
    "turned": lambda weight: setattr(weight, "data", weight.data.t()),
    "cut": lambda weight: setattr(weight, "data", weight.data[:1]),
    "frozen": lambda weight: weight.requires_grad_(False),
    "freed": lambda weight: weight.untyped_storage().resize_(0),
    "swapped": lambda weight: torch.utils.swap_tensors(weight, nn.Parameter(torch.ones(2, 2))),
}


@pytest.mark.parametrize("is_quick", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_of_a_tensor_is_seen(change, is_quick, monkeypatch):
    if not is_quick:
        monkeypatch.setattr(tensors, "_offsets", lambda: None)
    weight = nn.Parameter(torch.zeros(8)[:4].view(2, 2))
    watch = tensors.Tensors([weight], [weight])
    for _ in range(3):
        weight.sum().backward()
        assert watch.stand()
    assert bool(watch._unchanged()) == is_quick
    weight.grad = None
    CHANGES[change](weight)
    assert not watch.stand()


def test_a_program_comes_from_the_cache_unless_that_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path))
    lowered, lay_out = [], program._lay_out
    monkeypatch.setattr(program, "_lay_out", lambda *given: lowered.append(1) or lay_out(*given))

    def function(x, index):
        return (x.sort().values * -0.0 + torch.randn(4, dtype=torch.float64) + x.tanh())[index]

    for turn, count in enumerate([1, 1, 2]):
        x, index = torch.rand(4), torch.tensor([3, 0])
        with torch.random.fork_rng():
            expected = function(x, index)
        torch.testing.assert_close((captured := canter.capture(function, strict=True))(x, index), expected)
        captured(x, index), captured(x, index)  # These two are recorded again, to compare.
        with pytest.raises(IndexError, match="test_pinned"):
            captured(x, index + 1)
        assert len(lowered) == count
        for file in (tmp_path / "programs").iterdir() if turn == 1 else ():
            file.write_bytes(file.read_bytes()[:-1])


@pytest.mark.parametrize(("depth", "columns"), [(5, 70), (64, 2), (300, 3), (700, 70)])
def test_maps_that_a_product_does_on_its_tiles(depth, columns):
    def function(x, w, bias, other):
        product = torch.addmm(bias, x, w)
        return (
            product,
            (product * other).relu(),
            (x @ w).relu_(),
            (x @ w > 0.5),
            x @ w + other.double(),
            x.t() @ other,
        )

    given = (
        torch.randn(33, depth),
        torch.randn(depth, columns),
        torch.randn(columns),
        torch.randn(33, columns),
    )
    torch.testing.assert_close(
        canter.capture(function, strict=True)(*given), function(*given), atol=2e-4, rtol=1e-4
    )
