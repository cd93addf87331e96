import itertools

import pytest
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.modules import MultiAgentMLP
from tests.modules.oracle import torchrl

KINDS = pytest.mark.parametrize(
    ("centralized", "share_params"), list(itertools.product([False, True], repeat=2))
)


@KINDS
def test_each_agent_gets_its_own_networks_result(centralized, share_params):
    network = MultiAgentMLP(4, 2, 3, centralized=centralized, share_params=share_params, num_cells=[5])
    x = torch.randn(6, 7, 3, 4)
    y = network(x[..., :1], x[..., 1:])
    for agent in range(3):
        w1, b1, w2, b2 = (weight if share_params else weight[agent] for weight in network.parameters())
        own = x.flatten(-2) if centralized else x[..., agent, :]
        torch.testing.assert_close(y[..., agent, :], (own @ w1.T + b1).tanh() @ w2.T + b2)
    torch.testing.assert_close(network(x[0, 0]), y[0, 0])


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("depth", [None, 2])
def test_it_is_torchrls(centralized, share_params, depth):
    ours, theirs = (
        kind(4, 2, 3, centralized=centralized, share_params=share_params, depth=depth)
        for kind in (MultiAgentMLP, torchrl().MultiAgentMLP)
    )
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.parameters(), strict=True)))
    x = torch.randn(5, 3, 4)
    torch.testing.assert_close(ours(x), theirs(x))


def test_lazy_inputs_and_norms_are_each_agents_own():
    norm = {"norm_class": nn.BatchNorm1d, "norm_kwargs": {"num_features": 32}}
    network = MultiAgentMLP(None, 2, 3, centralized=False, share_params=False, depth=1, **norm)
    network(torch.randn(8, 3, 4))[:, 0].square().sum().backward()
    assert [bool(layer.weight.grad.any()) for layer in network.network[1]] == [True, False, False]


def test_a_wrong_count_of_agents_is_named():
    with pytest.raises(UsageError, match=r"\[\.\.\., 3, 4\]"):
        MultiAgentMLP(4, 2, 3, centralized=False, share_params=True)(torch.zeros(2, 4))


def test_an_unknown_keyword_names_this_class():
    with pytest.raises(TypeError, match=r"MultiAgentMLP .* 'dropuot'.*dropout"):
        MultiAgentMLP(4, 2, 3, centralized=False, share_params=True, dropuot=0.1)
