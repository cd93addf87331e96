import copy

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from canter.modules import MLP, QValueActor
from tests.objectives.cases import LOSSES, OFF_POLICY, batch_for, build, gradients, networks, terms

pytestmark = pytest.mark.slow


def assert_compiles_whole(name, loss, batch):
    torch.compiler.reset()
    twin = copy.deepcopy(loss)
    compiled, own = torch.compile(twin, fullgraph=True, backend="aot_eager"), batch.clone()
    for again in (False, True):
        with torch._dynamo.config.patch(error_on_recompile=again):
            expected, found = terms(loss, batch.clone()), terms(compiled, own.clone())
        assert_close(found, expected)
        assert_close(
            torch.autograd.grad(sum(found.values()), list(twin.parameters())),
            gradients(sum(expected.values()), loss.parameters()),
        )
    assert_close(twin.state_dict(), loss.state_dict())
    if name in OFF_POLICY:
        terms(compiled, own), terms(loss, batch)
        assert_close(own["td_error"], batch["td_error"])


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_one_graph(name):
    assert_compiles_whole(name, build(name), batch_for(name))


@pytest.mark.parametrize("name", ["ClipPPOLoss", "DDPGLoss", "CQLLoss"])
def test_so_it_is_with_trunks_norms_weights_and_padding(name):
    trunk = TensorDictModule(nn.Linear(4, 4), ["observation"], ["hidden"])
    parts = networks(name, trunk=trunk)
    parts[1][1].module.insert(1, nn.LayerNorm(8))
    batch = (
        batch_for(name)
        .set("priority_weight", torch.rand(5, 6))
        .set(("collector", "mask"), torch.rand(5, 6) < 0.8)
    )
    assert_compiles_whole(name, build(name, parts, separate_losses=True), batch)


def test_so_it_is_with_masks_and_n_step_returns():
    network = QValueActor(MLP(4, 3), action_space="one_hot", action_mask_key="action_mask")
    batch = batch_for("DQNLoss").set("steps_to_next_obs", torch.randint(1, 4, (5, 6)))
    batch["action_mask"], batch["next", "action_mask"] = batch["action"].bool(), torch.rand(5, 6, 3) < 0.5
    assert_compiles_whole("DQNLoss", build("DQNLoss", [network], double_dqn=True), batch)
