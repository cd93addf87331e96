"""Optimisers, schedulers, gradients and generators end as eager torch leaves them."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import canter
from tests.capturing.twins import left_to_torch, recordings, run_twins


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def trainer(build, schedule=None, is_inside=False):
    def make(wrap):
        net = network()
        optimizer = build(
            [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.02}], lr=0.01
        )
        scheduler = schedule and schedule(optimizer)

        @wrap
        def update(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            norm = nn.utils.clip_grad_norm_(net.parameters(), 0.3)
            optimizer.step()
            if is_inside:
                scheduler.step()
            return norm

        def call(_):
            norm = update(torch.randn(6, 3))
            if scheduler and not is_inside:
                scheduler.step()
            assert all(type(group["lr"]) in (float, torch.Tensor) for group in optimizer.param_groups)
            return norm, net.state_dict(), [w.grad for w in net.parameters()], optimizer.state_dict()

        return update, call

    return make


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {}),
        (
            optim.Adam,
            {"betas": (0.3, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True, "maximize": True},
        ),
        (optim.Adam, {"foreach": True}),
        (optim.Adam, {"fused": True}),
        (optim.AdamW, {"weight_decay": 0.5}),
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
        (optim.RMSprop, {}),
        (optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ],
)
def test_a_stock_optimizer_becomes_machine_code(kind, options):
    assert not left_to_torch(run_twins(trainer(functools.partial(kind, **options))))


def test_a_rate_may_be_a_tensor():
    run_twins(trainer(lambda groups, lr: optim.Adam(groups, torch.tensor(lr)), lr_scheduler.LinearLR))


class Counting(optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for weight in group["params"]:
                weight.data -= group["lr"] * weight.grad / group["count"]


@pytest.mark.parametrize("kind", [optim.NAdam, optim.Adagrad, optim.RAdam, Counting])
def test_any_other_optimizer_runs_in_torch(kind):
    captured = run_twins(trainer(kind, lr_scheduler.LinearLR, is_inside=True), 12)
    assert [name.split()[0] for name in left_to_torch(captured)] == ["step_in_torch"]
    assert recordings(captured) <= 5


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda it: lr_scheduler.StepLR(it, 7, 0.1),
        lambda it: lr_scheduler.OneCycleLR(it, 0.05, 20),
        lambda it: lr_scheduler.SequentialLR(
            it, [lr_scheduler.LinearLR(it), lr_scheduler.CosineAnnealingLR(it, 9)], [6]
        ),
    ],
)
def test_schedulers_work_without_new_recordings(schedule, is_inside):
    assert recordings(run_twins(trainer(optim.Adam, schedule, is_inside), 16)) <= 5


def test_a_rate_that_is_an_argument_is_used_at_once():
    def make(wrap):
        weight = torch.ones(2, requires_grad=True)
        optimizer = optim.SGD([weight], 0.5)

        @wrap
        def update(lr):
            optimizer.param_groups[0]["lr"] = lr
            weight.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return update, lambda i: (update(i / 50), weight, weight.grad, optimizer.param_groups[0]["lr"])

    assert recordings(run_twins(make, 12)) <= 5


def test_a_step_after_the_schedulers_is_not_given_a_stale_rate():
    def make(wrap):
        weight = torch.ones(2, requires_grad=True)
        optimizer = optim.SGD([weight], 0.1)
        scheduler = lr_scheduler.StepLR(optimizer, 15)

        @wrap
        def update():
            for _ in range(2):
                weight.sum().backward()
                optimizer.step()
                scheduler.step()

        return update, lambda _: (update(), weight)

    run_twins(make, 10, warns="Step the scheduler last")


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_add_up_over_calls(set_to_none):
    def make(wrap):
        net = network()
        backward = wrap(lambda x: net(x).sum().backward())

        def call(i):
            if i % 3 == 0:
                net.zero_grad(set_to_none)
            return backward(torch.randn(6, 3)), [weight.grad for weight in net.parameters()]

        return backward, call

    assert recordings(run_twins(make, 16)) <= 5


def test_gradients_in_one_flat_tensor_and_a_step_in_a_second_function():
    def make(wrap):
        net, flat = network(), torch.zeros(41)
        optimizer = optim.Adam(net.parameters(), 0.1)
        for weight, part in zip(net.parameters(), flat.split([24, 8, 8, 1]), strict=True):
            weight.grad = part.view_as(weight)
        backward, step = wrap(lambda x: (flat.zero_(), net(x).sum().backward())[1]), wrap(optimizer.step)
        return backward, lambda _: (backward(torch.randn(6, 3)), flat.mul_(0.5), step(), net.state_dict())

    run_twins(make, 9)


def test_random_numbers_are_eagers_from_either_generator():
    def make(wrap):
        generator = torch.Generator().manual_seed(3)

        @wrap
        def draw(p):
            own = torch.randn(40, generator=generator), torch.randint(9, (3,), generator=generator)
            return (
                *own,
                torch.rand(3),
                torch.randn_like(p),
                torch.randperm(5),
                p.multinomial(2),
                p.bernoulli(),
            )

        return draw, lambda _: (draw(torch.rand(20)), torch.get_rng_state(), generator.get_state())

    run_twins(make, rtol=0, atol=0)


def test_a_run_that_starts_again_on_any_call_goes_on_bit_for_bit():
    def start(saved=None):
        torch.manual_seed(0)
        net = nn.Sequential(network(), nn.BatchNorm1d(1), nn.Dropout(0.2))
        optimizer = optim.Adam(net.parameters(), 0.01)
        parts = net, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9)

        @canter.capture(strict=True)
        def update():
            optimizer.zero_grad()
            (net(torch.randn(32, 3)) - 1).exp().mean().backward()
            optimizer.step()
            parts[2].step()

        if saved:
            for part, state in zip(parts, saved[0], strict=True):
                part.load_state_dict(state)
            torch.set_rng_state(saved[1])
        while True:
            update()
            yield copy.deepcopy([part.state_dict() for part in parts]), torch.get_rng_state()

    unbroken = start()
    states = [next(unbroken) for _ in range(20)]
    for stop in 0, 9:
        resumed = start(states[stop])
        last = [next(resumed) for _ in range(19 - stop)][-1]
        torch.testing.assert_close(last, states[-1], rtol=0, atol=0)
