import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from canter.core.errors import UsageError
from canter.modules import MLP
from canter.objectives import DQNLoss, HardUpdate, SoftUpdate
from tests.objectives.cases import OFF_POLICY, batch_for, build, networks, perturb


def loss_with_batch_norm():
    """The network has weights of 1 and a running mean of 3, and its target has 0 for both."""
    network = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    nn.init.zeros_(network[0].weight)
    loss = DQNLoss(network)
    nn.init.ones_(network[0].weight)
    network[0].running_mean.fill_(3)
    return loss, loss.target_value_network[0].module[0]


@pytest.mark.parametrize(
    ("updater", "options", "weight"),
    [
        (HardUpdate, {"value_network_update_interval": 1}, 1),
        (SoftUpdate, {"tau": 0.1}, 0.1),
        (SoftUpdate, {"eps": 0.9}, 0.1),
    ],
)
def test_weights_move_and_buffers_are_copied(updater, options, weight):
    loss, target = loss_with_batch_norm()
    updater(loss, **options).step()
    assert_close(
        (target.weight, target.running_mean), (torch.full((4,), float(weight)), torch.full((4,), 3.0))
    )


def test_only_an_updater_changes_a_target():
    loss, target = loss_with_batch_norm()
    optimizer = torch.optim.AdamW(loss.train().parameters())
    loss(batch_for("DQNLoss", (9,)))["loss"].backward()
    optimizer.step()
    assert not target.weight.any()
    assert not target.running_mean.any()


def test_the_hard_update_keeps_its_rhythm_when_resumed():
    loss, target = loss_with_batch_norm()
    first, second = (HardUpdate(loss, value_network_update_interval=3) for _ in range(2))
    first.step(), first.step()
    second.load_state_dict(first.state_dict())
    assert not target.weight.any()
    second.step()
    assert target.weight.all()


@pytest.mark.parametrize("name", OFF_POLICY)
def test_every_target_moves_once_even_with_a_shared_trunk(name):
    trunk = TensorDictModule(nn.Linear(4, 4), ["observation"], ["hidden"])
    loss = build(name, networks(name, trunk=trunk))
    perturb(loss)
    pairs = [
        pair for a, b in loss._target_pairs() for pair in zip(a.parameters(), b.parameters(), strict=True)
    ]
    expected = [0.25 * weight + 0.75 * target for weight, target in pairs]
    SoftUpdate(loss, tau=0.25).step()
    assert pairs
    assert_close([target for _, target in pairs], expected)


@pytest.mark.parametrize("options", [{}, {"eps": 0.9, "tau": 0.1}, {"tau": 2}])
def test_a_soft_update_needs_one_rate_in_range(options):
    with pytest.raises(UsageError, match="tau"):
        SoftUpdate(build("DQNLoss"), **options)


def test_a_loss_without_targets_is_refused():
    with pytest.raises(UsageError, match="delay_value"):
        HardUpdate(build("DQNLoss", delay_value=False))


def test_the_target_of_a_lazy_network_takes_its_first_weights():
    loss, resumed = (DQNLoss(MLP(out_features=3, num_cells=[8])) for _ in range(2))
    optimizer, updater = torch.optim.SGD(loss.parameters(), 0.1), SoftUpdate(loss, tau=0.5)
    batch = batch_for("DQNLoss")
    loss(batch)["loss"].backward()
    assert_close(loss.target_value_network.state_dict(), loss.value_network.state_dict())
    assert not any(weight.requires_grad for weight in loss.target_value_network.parameters())
    optimizer.step()
    updater.step()
    resumed.load_state_dict(loss.state_dict())
    assert_close(resumed(batch)["loss"], loss(batch)["loss"])
