"""A captured function gives eager's results, or says why it cannot. Here Python changes between the replays."""

import collections
import functools
import itertools
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import canter
from tests.capturing.twins import assert_same, check, recordings, run_twins

CALLS = 16  # The first three are recorded whatever happens, and then none for a while.
SETTINGS = types.ModuleType("settings")
factor = 1.0


def vector():
    return torch.randn(5)


class Slotted:
    __slots__ = ("factor",)


class Shared:
    factor = 1.0

    @property
    def doubled(self):
        return 2 * self.factor


def by_global(x):
    return x * factor


def ways_to_reach_a_number():
    """Pairs of a function that reads a number, and one that sets it."""
    box, slotted, local, table, items = types.SimpleNamespace(), Slotted(), threading.local(), {}, [0, [0]]
    module, array, shared, cell = nn.Identity(), np.zeros(1), Shared(), None
    net, name = nn.Sequential(nn.Sequential(nn.LeakyReLU())), "".join(["fac", "tor"])

    def set_cell(value):
        nonlocal cell
        cell = value

    def setter(owner, name="factor"):
        return functools.partial(setattr, owner, name)

    def find():
        return box

    return {
        "global": (lambda x: by_global(x), setter(sys.modules[__name__])),
        "closure": (lambda x: x * cell, set_cell),
        "attribute": (lambda x: x * box.factor, setter(box)),
        "through a call": (lambda x: x * find().factor, setter(box)),
        "by a computed name": (lambda x: x * getattr(box, name), setter(box)),
        "slots": (lambda x: x * slotted.factor, setter(slotted)),
        "class": (lambda x: x * shared.doubled, setter(Shared)),
        "shadowed class": (lambda x: x * shared.doubled, lambda value: value != 1 and setter(shared)(value)),
        "module": (lambda x: x * SETTINGS.factor, setter(SETTINGS)),
        "thread-local": (lambda x: x * local.factor, setter(local)),
        "dict": (lambda x: x * table["a"], functools.partial(table.__setitem__, "a")),
        "list": (lambda x: x * items[1][0], functools.partial(items[1].__setitem__, 0)),
        "comprehension": (lambda x: sum([x * each.factor for each in (box, box)]), setter(box)),
        "partial": (functools.partial(lambda it, x: x * it.factor, module), setter(module)),
        "torch's layer": (lambda x: net(x), setter(net[0][0], "negative_slope")),
        "array": (lambda x: x * float(np.exp(array)[0]), array.fill),
        "tensor": (lambda x: x * box.factor, lambda value: setter(box)(torch.tensor(value))),
        "function": (lambda x: box.factor(x), lambda value: value != 1 and setter(box)(lambda x: x * value)),
    }, box


@pytest.mark.parametrize("way", ways_to_reach_a_number()[0])
def test_a_number_that_changes_late_is_seen(way):
    def make(wrap):
        Shared.factor = 1.0
        ways, box = ways_to_reach_a_number()
        function, set_to = wrap(ways[way][0]), ways[way][1]
        box.factor = torch.neg

        def call(i):
            set_to(float(max(1, i - 8)))
            return function(vector())

        return function, call

    run_twins(make, CALLS)


def test_an_annealed_float_and_a_counter_cost_few_recordings():
    def make(wrap):
        state = types.SimpleNamespace(beta=1.0, step=0, unread=0)

        @wrap
        def function(x):
            state.step += 1
            return x * state.beta / state.step if state.step % 3 and state.step < 50 else -x

        def call(i):
            state.beta, state.unread = state.beta * 0.9, [i]
            return function(vector()), state.step, type(state.step) is int, type(state.beta) is float

        return function, call

    assert recordings(run_twins(make, 80)) <= 9


def test_tensors_and_flags_that_the_function_assigns_are_assigned_by_replays():
    def make(wrap):
        state = types.SimpleNamespace(
            mean=torch.zeros(()), is_odd=False, figures=None, recent=collections.deque([0, 0], 2)
        )

        @wrap
        def function(x):
            state.mean = 0.9 * state.mean + 0.1 * x.mean()
            state.is_odd, state.last = not state.is_odd, x
            state.figures = {"largest": x.max()}
            state.recent.append(x.sum())
            return x - state.mean * state.is_odd

        return function, lambda _: (function(vector()), vars(state) | {"recent": list(state.recent)})

    assert recordings(run_twins(make, CALLS)) <= 8


def test_train_and_eval_hooks_and_frozen_weights_are_seen():
    def make(wrap):
        net = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        changes = {
            6: net.eval,
            8: net.train,
            9: net[1].eval,
            10: lambda: net[0].register_forward_hook(lambda _, __, y: y * 2),
            12: lambda: net[0].requires_grad_(False),
            13: lambda: net.append(nn.Tanh()),
            14: lambda: net.__setitem__(2, nn.ReLU()),
        }

        @wrap
        def update(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        def call(i):
            changes.get(i, int)()
            return update(torch.randn(6, 5)), net.state_dict()

        return update, call

    run_twins(make, CALLS)


def replace_data(net, optimizer):
    for weight in net.parameters():
        weight.data = weight.data * 2


def transpose(net, optimizer):
    net.weight.data = net.weight.data.T


def move_storage(net, optimizer):
    storage = net.weight.untyped_storage()
    storage.resize_(storage.nbytes() * 1000)


@pytest.mark.parametrize(
    "change",
    [
        replace_data,
        transpose,
        move_storage,
        lambda net, _: net.load_state_dict(nn.Linear(5, 5).state_dict()),
        lambda net, _: net.load_state_dict(nn.Linear(5, 5).state_dict(), assign=True),
        lambda net, _: net.double().float(),
        lambda net, _: net.share_memory(),
        lambda net, _: nn.utils.vector_to_parameters(torch.randn(30), net.parameters()),
        lambda _, optimizer: optimizer.load_state_dict(
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.ones_like, optimizer.state_dict())
        ),
        lambda _, optimizer: optimizer.state.clear(),
        lambda net, optimizer: optimizer.add_param_group(
            {"params": [optimizer.param_groups[0]["params"].pop()], "lr": 1.0}
        ),
    ],
)
def test_weights_and_moments_that_are_replaced_are_seen(change):
    def make(wrap):
        net = nn.Linear(5, 5)
        optimizer = torch.optim.Adam(net.parameters(), 0.1)

        @wrap
        def update(x):
            net.zero_grad()
            net(x).square().sum().backward()
            optimizer.step()

        def call(i):
            if i in (7, 10):
                change(net, optimizer) if i == 7 or len(optimizer.param_groups) == 1 else None
            return update(vector()), net.state_dict(), optimizer.state_dict()["state"]

        return update, call

    run_twins(make, 13)


def hook_that_reads(x):
    y = x.detach().requires_grad_()
    y.register_hook(lambda gradient: torch.from_numpy(gradient.numpy() * 2))
    return torch.autograd.grad(y.square().sum(), y)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * x.sum().item(), "reads a tensor's value"),
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda x: x * max(x.tolist()), "reads a tensor's value"),
        (lambda x: x * float(x.numpy().sum()), "NumPy"),
        (lambda x: x * np.asarray(x)[0], "reads a tensor's value"),
        (lambda x: len(f"{x}") * x, "reads a tensor's value"),
        (lambda x: x * torch.equal(x, x.abs()), "reads a tensor's value"),
        (lambda x: torch.tensor([x[0], x[1]]), "list of tensors"),
        (lambda x: x[x > 0].sum(), "shape depends on data"),
        (lambda x: x.nonzero().sum(), "shape depends on data"),
        (lambda x: x.to_sparse().to_dense(), "not a plain dense tensor"),
        (lambda x: print(end="") or x, "calls print"),
        (lambda x: x * (time.time() > 0), "calls time"),
        (lambda x: x * torch.rand(1, generator=torch.Generator().manual_seed(1)), "manual_seed"),
    ],
)
def test_a_read_on_the_host_is_never_frozen_and_its_line_is_named(function, cause):
    check(
        function, vector, calls=7, warns=f"({__file__}:{function.__code__.co_firstlineno}) cannot be captured"
    )
    with pytest.raises(canter.UsageError, match=cause):
        canter.capture(function, strict=True)(vector())


def test_a_read_during_the_backward_pass_is_seen():
    check(hook_that_reads, vector, calls=7, warns="reads a tensor's value")


def test_a_read_on_some_calls_leaves_the_others_captured():
    def make(wrap):
        state = types.SimpleNamespace(step=0)

        @wrap
        def function(x):
            state.step += 1
            return x * x.sum().item() if state.step % 8 == 0 else x + 1

        return function, lambda _: function(vector())

    assert recordings(run_twins(make, 60, warns="reads a tensor's value")) <= 7


class Note:
    def __init__(self, value):
        self.value = value


def side_effects():
    losses, table, box, array = [], {}, types.SimpleNamespace(note=Note(0)), np.zeros(5, "f")
    generator, python, counter = np.random.default_rng(0), random.Random(0), itertools.count()
    weight = torch.zeros(5)
    return {
        "appends to a list": (lambda x: losses.append(x.sum()), lambda: losses[:]),
        "appends to a l": (lambda x: losses.append(1), lambda: losses[:]),
        "adds to a dict": (lambda x: table.update({len(table): 1}), lambda: dict(table)),
        "keeps a tensor": (lambda x: setattr(box, "note", Note(x * 2)), lambda: box.note.value),
        "random numbers": (lambda x: x * np.random.rand(), int),
        "NumPy's random": (lambda x: x * generator.random(), int),
        "Python's or": (lambda x: x * python.random(), int),
        "iterator": (lambda x: x * next(counter), int),
        "changes a ndarray": (lambda x: np.add(array, 1, out=array).size, array.copy),
        "`.data`": (lambda x: setattr(weight, "data", weight + x), weight.clone),
        "returns a Note": (lambda x: Note(x), int),
        "require a gradient": (lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x), int),
    }


@pytest.mark.parametrize("cause", side_effects())
def test_what_a_replay_could_not_do_runs_as_plain_torch_exactly_once_a_call(cause):
    def make(wrap):
        function, state = side_effects()[cause]
        function = wrap(function)
        return function, lambda _: (getattr(result := function(vector()), "value", result), state())

    run_twins(make, 8, warns=cause)


def test_a_hook_on_every_optimizer_is_called_on_every_step():
    weight, steps = torch.ones(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], 0.1)
    update = canter.capture(lambda: (weight.sum().backward(), optimizer.step()))
    for _ in range(6):
        update()
    with (
        register_optimizer_step_post_hook(lambda *_: steps.append(1)),
        pytest.warns(match="appends to a list"),
    ):
        [update() for _ in range(6)]
    assert len(steps) == 6


def test_what_is_set_up_on_the_first_call_does_not_stand_in_the_way():
    def make(wrap):
        net, cache = nn.LazyLinear(3), {}

        @wrap
        def function(x):
            with torch.no_grad():
                if "mask" not in cache:
                    cache["mask"] = torch.rand(3)
                return net(x) * cache["mask"]

        return function, lambda _: function(vector())

    assert recordings(run_twins(make, CALLS)) <= 5


def test_state_beyond_the_watch_is_found_by_recording_again(monkeypatch):
    captured = canter.capture(lambda x: x * float(__import__("os").environ["FACTOR"]))
    monkeypatch.setenv("FACTOR", "1")
    for _ in range(10):
        captured(torch.ones(1))
    monkeypatch.setenv("FACTOR", "2")
    with pytest.warns(UserWarning, match="may have been stale"):
        results = [captured(torch.ones(1)).item() for _ in range(60)]
    assert results[52:] == [2] * 8


def test_a_strict_refusal_leaves_the_weights_and_the_generator_alone():
    weight, state = torch.ones(3), torch.get_rng_state()
    with pytest.raises(canter.UsageError, match="Return the tensor and read it outside"):
        canter.capture(lambda: weight.add_(torch.rand(3)).mul_(weight.sum().item()), strict=True)()
    assert_same([weight, torch.get_rng_state()], [torch.ones(3), state])


def test_autograd_notices_that_a_replay_changed_a_weight():
    weight = torch.ones(3, requires_grad=True)
    captured = canter.capture(lambda: weight.detach().mul_(2), strict=True)
    for _ in range(6):
        pending = weight.square().sum()
        captured()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()
