"""What goes in and what comes out."""

import collections
import copy
import dataclasses
import math
import pickle
import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import canter
from tests.capturing.twins import assert_same, check, recordings, run_twins

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


def vector():
    return torch.randn(5)


def test_containers_go_in_and_come_out():
    def function(tree, pair, batch, data, *, extra):
        total = tree["a"][0] + tree["a"][1][0] * pair.x + pair.y + batch.x * batch.scale + extra
        return {"sum": total, "parts": [Pair(total, None), ("text", 3)], "data": data.apply(torch.neg)}

    captured = canter.capture(function, strict=True)
    for scale in 1.0, 2.0, 3.0, 4.0, 5.0, 6.0:
        data = TensorDict({"a": vector(), "b": {"c": vector()}}, [5], names=["time"])
        args = {"a": [vector(), (vector(),)]}, Pair(vector(), vector()), Batch(vector(), scale), data
        actual, expected = captured(*args, extra=data["a"]), function(*args, extra=data["a"])
        assert_same(actual, expected)
        assert type(actual["parts"][0]) is Pair
        assert (actual["data"].batch_size, actual["data"].names) == ((5,), ["time"])


def test_entries_written_into_a_batch_are_there_afterwards():
    def function(batch, figures):
        batch["next", "error"] = batch["x"] * 2
        batch["x"] += 1
        del batch["old"]
        figures["mean"] = batch["x"].mean()
        return batch

    def batch():
        return TensorDict({"x": vector(), "old": vector(), "next": {"y": vector()}}, [5])

    captured, given = check(function, batch, dict, calls=6), batch()
    assert captured(given, {}) is given


def test_a_result_is_never_overwritten():
    total = torch.zeros(5)
    captured = canter.capture(lambda x: (x * 2, total.add_(x)), strict=True)
    results = [captured(torch.full((5,), float(i))) for i in range(8)]
    assert [[each[0].item() for each in pair] for pair in results] == [
        [2 * i, i * (i + 1) / 2] for i in range(8)
    ]


def test_a_gradient_that_somebody_keeps_is_never_overwritten():
    weight = torch.ones(3, requires_grad=True)

    @canter.capture(strict=True)
    def gradient(x):
        weight.grad = None
        (weight * x).sum().backward()

    kept = []
    for i in range(12):
        gradient(torch.full((3,), float(i)))
        kept.append([weight.grad, weight.grad.detach(), weight.grad.numpy()][i % 3])
    assert [float(each[0]) for each in kept] == list(range(12))


@pytest.mark.parametrize(
    "convert",
    [torch.from_numpy, torch.tensor, lambda a: torch.as_tensor(a[::2].T, dtype=torch.float32)],
)
def test_arrays_go_in_and_come_out(convert):
    captured = check(lambda a: (convert(a) * 2).numpy(), lambda: np.random.randn(4, 3), calls=7)
    assert type(captured(np.ones((4, 3)))) is np.ndarray


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: a * 2,
        np.sort,
        lambda a: a.astype("f"),
        lambda a: np.asarray(a) + 1,
        lambda a: a[0],
        lambda a: a[[0]],
    ],
)
def test_what_numpy_computes_from_an_argument_is_not_frozen(compute):
    check(lambda a: torch.as_tensor(compute(a)) + 1, lambda: np.random.randn(4), calls=7, warns="NumPy")


def test_a_float_is_an_input():
    def function(x, eps):
        kept = x.clamp(1 - eps, 1 + eps) * eps + torch.tensor(eps) - x.sum() / (eps + 1) + eps**2 * x
        return kept.add(x, alpha=eps).lerp(x, eps), torch.where(x > eps, x, -eps), max(eps, 0.5) * x, eps * 2

    captured = check(function, vector, lambda: float(np.random.rand()), calls=16)
    assert recordings(captured) <= 5


def test_a_float_whose_value_is_needed_is_not_frozen():
    def make(wrap):
        function = wrap(lambda x, rate: x * math.exp(rate))
        return function, lambda i: function(vector(), i / 100)

    assert recordings(run_twins(make, 70, warns="the very value of a number")) < 50


def test_each_shape_dtype_flag_int_and_string_has_its_own_plan():
    def function(x, twice, dim, name):
        return getattr(x * 2 if twice else x, name)(dim)

    captured = canter.capture(function, strict=True)
    forms = [(torch.ones(2, 3), True, 0, "sum")]
    for place, other in enumerate([torch.ones(4, 3), False, 1, "amax"]):
        forms.append((*forms[0][:place], other, *forms[0][place + 1 :]))
    forms += [(x, *forms[0][1:]) for x in (torch.ones(2, 3).long(), torch.arange(6.0).view(3, 2).T)]
    for args in forms * 2:
        assert_same(captured(*args), function(*args))
    assert recordings(captured) == len(forms)


def test_the_number_of_plans_is_bounded():
    def make(wrap):
        function = wrap(lambda x, step: x + step)
        return function, lambda i: function(vector(), i)

    assert recordings(run_twins(make, 200, warns="new shapes, ints or strings")) <= 50


def test_arguments_that_share_memory_on_one_call_need_not_on_the_next():
    captured, x = canter.capture(lambda a, b: a - 2 * b, strict=True), torch.arange(10.0)
    for a, b in [(x[:5], x[:5])] * 5 + [(x[:5], x[5:]), (vector(), vector())]:
        assert_same(captured(a, b), a - 2 * b)


def test_a_write_to_an_argument_that_another_one_shares_is_seen_by_both():
    def make(wrap):
        function = wrap(lambda a, b: (a.add_(1) * b).sum())

        def call(i):
            x = vector()
            return function(x, x if i > 4 else vector()), x

        return function, call

    run_twins(make, warns="shares memory")


def test_a_forward_pass_whose_backward_comes_later_keeps_its_graph():
    def make(wrap):
        net = nn.Linear(5, 1)
        forward = wrap(lambda x: net(x))
        return forward, lambda _: torch.autograd.grad(forward(vector()), net.weight)

    run_twins(make, warns="backward pass could still go through")


def test_a_module_is_captured_without_gradients_and_as_an_argument():
    nets, x = [nn.Linear(5, 2), nn.Linear(5, 2)], vector()
    direct, indirect = (
        canter.capture(nets[0], strict=True),
        canter.capture(lambda net, x: net(x), strict=True),
    )
    for mode in torch.no_grad, torch.inference_mode, torch.no_grad:
        with mode():
            for net in nets * 3:
                assert_same([direct(x), indirect(net, x)], [nets[0](x), net(x)])


class Scaler:
    def __init__(self, factor):
        self.factor = torch.tensor(factor)

    @canter.capture(strict=True)
    def scale(self, x):
        return x * self.factor


@canter.capture
def doubled(x):
    """Twice x."""
    return 2 * x


def test_it_decorates_methods_and_survives_copying():
    two, three, x = Scaler(2.0), Scaler(3.0), vector()
    for _ in range(6):
        assert_same([two.scale(x), three.scale(x), doubled(x)], [2 * x, 3 * x, 2 * x])
    other = copy.deepcopy(two)
    other.factor.fill_(5)
    assert_same([other.scale(x), two.scale(x)], [5 * x, 2 * x])
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")


def test_one_captured_function_may_call_another():
    factor = 1.0
    inner = canter.capture(lambda x: x * factor)
    outer = canter.capture(lambda x: inner(x) + 1, strict=True)
    for factor in [1.0] * 6 + [2.0, 3.0]:
        assert_same(outer(torch.ones(2)), torch.full((2,), factor + 1))


def test_threads_may_share_a_captured_function():
    captured, results = canter.capture(lambda x: (x @ x).sum(), strict=True), {}

    def work(number):
        results[number] = {captured(torch.full((32, 32), float(number))).item() for _ in range(200)}

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: {32**3 * number**2} for number in range(3)}


def test_an_error_in_the_function_is_its_own_and_leaves_it_usable():
    captured = canter.capture(lambda a, b: a + b, strict=True)
    with pytest.raises(RuntimeError, match="must match the size"):
        captured(torch.ones(2), torch.ones(3))
    assert_same(captured(torch.ones(2), torch.ones(2)), torch.full((2,), 2.0))
    with pytest.raises(TypeError, match=r"Pass `update`, not `update\(batch\)`"):
        canter.capture(torch.ones(2))


def test_on_another_device_it_calls_the_function(recwarn):
    captured = canter.capture(lambda x: x * 2, strict=True)
    assert captured(torch.ones(2, device="meta")).is_meta
    assert not recwarn


def test_the_switch_turns_it_off(monkeypatch):
    monkeypatch.setenv("CANTER_CAPTURE", "0")
    calls = []
    captured = canter.capture(lambda x: calls.append(x.item()), strict=True)
    for i in range(6):
        captured(torch.tensor(i))
    assert calls == list(range(6))


def test_explain_lists_the_pieces_their_reasons_and_their_times():
    captured = canter.capture(lambda x: (x + 1).sort().values * torch.randn(5))
    captured(vector())
    pieces = [line.split(" µs  ") for line in captured.explain().splitlines() if "µs" in line]
    assert all(float(time) > 0 for time, _ in pieces)
    assert [text.split(":")[0] for _, text in pieces] == ["machine code", "torch", "torch", "machine code"]
    assert "sort is not in the table" in pieces[1][1]
    assert f"(a random draw), at {__file__}:" in pieces[2][1]
