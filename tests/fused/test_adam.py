import copy
import pickle

import pytest
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.fused.adam import FusedAdam


def make_parameters():
    return nn.ParameterList([torch.randn(7, 13), torch.randn(5), torch.randn(())])


def step_both(ours, theirs, max_grad_norm=None, scale=1.0):
    """Step two optimisers on the same random gradient, and compare."""
    sides = [getattr(side, "parameters", None) or side.param_groups[0]["params"] for side in (ours, theirs)]
    for a, b in zip(*sides, strict=True):
        a.grad = torch.randn_like(a) * scale
        b.grad = a.grad.clone()
    norm = nn.utils.clip_grad_norm_(sides[1], max_grad_norm or float("inf"))
    theirs.step()
    assert ours.step() == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(*sides, rtol=0, atol=2e-6)


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_steps_equal_torch(max_grad_norm):
    parameters = make_parameters()
    options = {"lr": 0.01, "eps": 1e-5, "betas": (0.8, 0.99)}
    theirs = torch.optim.Adam(copy.deepcopy(parameters), **options)
    ours = FusedAdam(parameters, **options, max_grad_norm=max_grad_norm)
    for scale in (1, 1e-3, 100, 0, 1e-6, 1):
        step_both(ours, theirs, max_grad_norm, scale)
        ours.lr = theirs.param_groups[0]["lr"] = ours.lr * 0.7


def test_moments_survive_saving():
    weight = nn.Parameter(torch.zeros(1))
    first = FusedAdam([weight], lr=0.1)
    weight.grad.fill_(1)
    first.step()
    second = FusedAdam([weight], lr=0.1)
    second.load_state_dict(first.state_dict())
    weight.grad.fill_(-1)
    second.step()
    assert weight.item() == pytest.approx(-0.09474, abs=1e-5)


@pytest.mark.parametrize("steps", [0, 3])
def test_state_moves_between_backends(steps, tmp_path):
    parameters = make_parameters()
    twins = copy.deepcopy(parameters)
    ours, theirs = FusedAdam(parameters, lr=0.01), torch.optim.Adam(twins, lr=0.01)
    for _ in range(steps):
        step_both(ours, theirs)
    torch.save([ours.state_dict(), theirs.state_dict()], tmp_path / "states.pt")
    from_ours, from_theirs = torch.load(tmp_path / "states.pt", weights_only=True)
    ours, theirs = FusedAdam(parameters, lr=5), torch.optim.Adam(twins, lr=7)
    ours.load_state_dict(from_theirs)
    theirs.load_state_dict(from_ours)
    assert (ours.lr, ours.steps) == (0.01, steps)
    step_both(ours, theirs)


def test_a_state_that_does_not_fit_is_refused_whole():
    parameters = make_parameters()
    ours = FusedAdam(parameters, lr=0.01)
    other = FusedAdam([nn.Parameter(torch.ones(shape)) for shape in [(13, 7), (5,), ()]], lr=1)
    other.step()
    with pytest.raises(UsageError, match="does not fit"):
        ours.load_state_dict(other.state_dict())
    with pytest.raises(UsageError, match="weight_decay"):
        ours.load_state_dict(torch.optim.AdamW(parameters).state_dict())
    assert (ours.lr, ours.steps) == (0.01, 0)


def test_autograd_fills_the_flat_gradient():
    layer = nn.Linear(2, 1)
    optimizer = FusedAdam(layer.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.tensor([3.0, 4.0])).sum().backward()
    assert optimizer.gradients[optimizer.gradients != 0].tolist() == [3, 4, 1]


@pytest.mark.parametrize("move", ["share_memory", "new_data", "deepcopy", "pickle"])
def test_parameters_that_moved_are_still_trained(move):
    parameters = make_parameters()
    ours, theirs = FusedAdam(parameters, lr=0.01), torch.optim.Adam(copy.deepcopy(parameters), lr=0.01)
    step_both(ours, theirs)
    if move == "share_memory":
        parameters.share_memory()
    elif move == "new_data":
        parameters.double().float()
    else:
        ours = copy.deepcopy(ours) if move == "deepcopy" else pickle.loads(pickle.dumps(ours))
    step_both(ours, theirs)
    assert parameters[0].is_shared() == (move == "share_memory")


def test_moments_never_become_denormal():
    weight = nn.Parameter(torch.zeros(40))
    optimizer = FusedAdam([weight], lr=0.1, betas=(0.5, 0.5))
    weight.grad.copy_(torch.logspace(-25, 0, 40))
    for _ in range(160):
        optimizer.step()
        optimizer.zero_grad()
        state = optimizer.state_dict()["state"][0]
        moments = torch.cat([state["exp_avg"], state["exp_avg_sq"]])
        assert ((moments == 0) | (moments.abs() >= torch.finfo().tiny)).all()


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ([], {}),
        ([nn.Parameter(torch.ones(1))] * 2, {}),
        ([nn.Parameter(torch.ones(1).double())], {}),
        ([torch.ones(1)], {}),
        ([nn.Parameter(torch.ones(1))], {"lr": -1}),
        ([nn.Parameter(torch.ones(1))], {"betas": (0.9, 1)}),
        ([nn.Parameter(torch.ones(1))], {"max_grad_norm": 0}),
    ],
)
def test_bad_arguments_are_refused(parameters, options):
    with pytest.raises(UsageError):
        FusedAdam(parameters, **{"lr": 0.1} | options)
