import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from canter.core.errors import UsageError
from canter.modules.kernels.layers import why_not_fusable
from canter.modules.kernels.mlp import FusedMLP
from canter.modules.mlp import MLP

LAYERS = st.tuples(
    st.sampled_from([1, 2, 7, 32, 65]), st.sampled_from([nn.Tanh, nn.ReLU, nn.Identity]), st.booleans()
)


def assert_close(array, tensor):
    np.testing.assert_allclose(array, tensor.detach().numpy(), rtol=1e-4, atol=2e-5)


def assert_equals_torch(fused, rows):
    x = torch.randn(rows, fused.in_features)
    assert_close(fused.forward(x.numpy()), fused.module(x))


@given(st.integers(1, 20), st.lists(LAYERS, min_size=1, max_size=4), st.lists(st.integers(0, 70), max_size=3))
def test_the_forward_pass_equals_torchs(width, layers, row_counts):
    torch.manual_seed(0)
    module = nn.Sequential()
    for out, activation, bias in layers:
        module.append(nn.Sequential(nn.Linear(width, out, bias), activation()))
        width = out
    fused = FusedMLP(module)
    for rows in (1, *row_counts, 1):
        assert_equals_torch(fused, rows)


def test_many_row_counts():
    fused = FusedMLP(MLP(3, 2, num_cells=[8]))
    for rows in [*range(1, 20), 3]:
        assert_equals_torch(fused, rows)


def activation_alone(activation, width):
    layer = nn.Linear(1, width, bias=False)
    nn.init.ones_(layer.weight)
    return FusedMLP(nn.Sequential(layer, activation()))


@pytest.mark.parametrize("width", [1, 32])
def test_tanh_is_accurate_and_bounded(width):
    x = np.concatenate([np.linspace(-12, 12, 100_001), np.logspace(-30, 38, 500), [np.inf, -np.inf]])
    x = x.astype(np.float32)
    y = activation_alone(nn.Tanh, width).forward(x[:, None])[:, 0]
    np.testing.assert_allclose(y, np.tanh(x.astype(np.float64)), rtol=1e-6, atol=0)
    assert np.abs(y).max() <= 1


@pytest.mark.parametrize("width", [1, 67])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.Identity])
def test_nan_passes_through(activation, width):
    y = activation_alone(activation, width).forward(np.float32([[1], [np.nan], [-1]]))
    assert (np.isnan(y) == [[False], [True], [False]]).all()


def test_strided_and_read_only_inputs():
    module, x = MLP(3, 2, num_cells=[8]), torch.randn(10, 6)[::2, ::2]
    array = x.numpy()
    array.flags.writeable = False
    assert_close(FusedMLP(module).forward(array), module(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: nn.init.normal_(module[0].weight),
        lambda module: setattr(module[0].weight, "data", 2 * module[0].weight.data),
        lambda module: module.load_state_dict(MLP(3, 2, num_cells=[8]).state_dict(), assign=True),
        lambda module: module.share_memory()[0].bias.data.add_(1),
        lambda module: module.zero_grad(),
    ],
)
def test_changed_parameters_are_seen(change):
    fused = FusedMLP(MLP(3, 2, num_cells=[8]))
    assert_equals_torch(fused, 4)
    change(fused.module)
    assert_equals_torch(fused, 4)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_follows_its_own_module(clone):
    fused = clone(FusedMLP(MLP(3, 2, num_cells=[8])))
    nn.init.normal_(fused.module[0].weight)
    assert_equals_torch(fused, 4)


@pytest.mark.parametrize("x", [np.zeros((2, 3)), np.zeros((2, 4), "f"), np.zeros(3, "f"), torch.zeros(2, 3)])
def test_a_wrong_input_is_named(x):
    with pytest.raises(UsageError, match=r"float32 array of shape \[rows, 3\]"):
        FusedMLP(nn.Linear(3, 2)).forward(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def changed(change):
    module = MLP(3, 3, num_cells=[3])
    change(module)
    return module


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (MLP(3, 2, num_cells=[8], activation_class=nn.ELU), "ELU"),
        (MLP(3, 2, num_cells=[8], dropout=0.1), "Dropout"),
        (MLP(None, 2), "lazy"),
        (MLP(3, (2, 2)), "shape"),
        (MLP(3, 2).double(), "float64"),
        (MLP(3, 2, device="meta"), "meta"),
        (Residual(nn.Linear(3, 3)), "Residual"),
        (nn.Sequential(), "no Linear"),
        (nn.Sequential(nn.Tanh(), nn.Linear(3, 3)), "does not follow"),
        (nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Tanh()), "does not follow"),
        (nn.Sequential(nn.Linear(3, 4), nn.Linear(3, 3)), "do not fit"),
        (changed(lambda m: m.register_forward_pre_hook(print)), "hooks"),
        (changed(lambda m: m[1].register_forward_hook(print)), "hooks"),
        (changed(lambda m: m[0].register_full_backward_hook(print)), "hooks"),
        (changed(lambda m: setattr(m[0], "forward", abs)), "replaced forward"),
        (changed(lambda m: nn.utils.parametrizations.weight_norm(m[0])), "parametrised"),
    ],
)
def test_what_cannot_be_fused_says_why(module, reason):
    assert reason in why_not_fusable(module)
    with pytest.raises(UsageError, match=reason):
        FusedMLP(module)


def test_plain_networks_are_fusable():
    assert why_not_fusable(nn.Linear(3, 2)) is None
    assert why_not_fusable(MLP(3, 2, num_cells=[8, 8], activate_last_layer=True)) is None


def test_layers_may_share_weights():
    assert_equals_torch(FusedMLP(nn.Sequential(*[nn.Linear(3, 3)] * 2)), 4)
