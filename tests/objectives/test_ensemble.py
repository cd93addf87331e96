import pytest
import torch
from torch import nn
from torch.testing import assert_close

from canter.core.errors import UsageError
from canter.modules import MLP, ValueOperator
from canter.objectives.ensemble import ListEnsemble, StackedEnsemble
from tests.objectives.cases import batch_for, build, gradients, networks, terms


def sac_with(critic, **options):
    critic = ValueOperator(critic, ["observation", "action"])
    return build("SACLoss", [networks("SACLoss")[0], critic], **options)


@pytest.mark.parametrize("name", ["TD3Loss", "SACLoss", "DiscreteSACLoss", "REDQLoss", "CQLLoss", "IQLLoss"])
def test_stacked_weights_give_what_the_list_gives(name):
    parts, batch = networks(name, critics=3), batch_for(name)
    listed, stacked = build(name, parts), build(name, parts)
    stacked.qvalue_network, stacked.target_qvalue_network = (
        StackedEnsemble(parts[1]),
        StackedEnsemble(parts[1]),
    )
    expected, found = terms(listed, batch), terms(stacked, batch)
    assert_close(found, expected)
    of_members = gradients(sum(expected.values()), [critic.module[0].weight for critic in parts[1]])
    (of_stack,) = gradients(sum(found.values()), [stacked.qvalue_network.weights[0]])
    assert_close(of_stack.mT, torch.stack(of_members))


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"activation_class": nn.ReLU}, StackedEnsemble),
        ({"dropout": 0.1}, StackedEnsemble),
        ({"norm_class": nn.BatchNorm1d, "norm_kwargs": {"num_features": 8}}, ListEnsemble),
        ({"activation_class": nn.PReLU}, ListEnsemble),
        ({"bias_last_layer": False}, ListEnsemble),
    ],
)
def test_the_first_member_is_the_given_critic_and_the_others_differ(options, kind):
    critic, batch = MLP(7, 1, num_cells=[8], **options), batch_for("SACLoss", (9,))
    loss = sac_with(critic, num_qvalue_nets=3)
    sum(terms(loss, batch).values()).backward()
    values = loss.eval().qvalue_network(batch)
    assert type(loss.qvalue_network) is kind
    assert_close(values[0], critic.eval()(batch["observation"], batch["action"]))
    assert len(values.unique(dim=0)) == 3
    assert all(weight.grad is not None for weight in loss.parameters())


def test_a_layer_put_before_the_first_linear_one_stays_there():
    critic, batch = MLP(7, 1, num_cells=[8]).insert(0, nn.Tanh()), batch_for("SACLoss")
    assert_close(sac_with(critic).qvalue_network(batch)[0], critic(batch["observation"], batch["action"]))


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="lazy"):
        sac_with(MLP(out_features=1))
    with pytest.raises(UsageError, match="2 critics"):
        build("SACLoss", networks("SACLoss", critics=2), num_qvalue_nets=3)
    with pytest.raises(UsageError, match="ignore the action"):
        sac_with(MLP(7, 1)).set_keys(action="torque")(batch_for("SACLoss"))
    with pytest.raises(UsageError, match="shape"):
        sac_with(MLP(7, 2))(batch_for("SACLoss"))
    with pytest.raises(TypeError, match="ValueOperator"):
        build("SACLoss", [networks("SACLoss")[0], MLP(7, 1)])
