import copy
import pickle

import pytest
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.modules import MLP, ConvNet
from tests.modules.oracle import torchrl

MLP_OPTIONS = [
    {"out_features": 2},
    {"out_features": 2, "depth": 2},
    {"out_features": (2, 3), "depth": 1, "num_cells": 7, "bias_last_layer": False},
    {"out_features": 2, "num_cells": [4, 6], "activation_class": nn.ReLU, "activate_last_layer": True},
    {"out_features": 2, "num_cells": [4, 4], "dropout": 0.5, "norm_class": nn.LayerNorm}
    | {"norm_kwargs": {"normalized_shape": 4}},
    {"out_features": 2, "depth": 1, "activation_class": nn.LeakyReLU}
    | {"activation_kwargs": {"negative_slope": 0.3}},
]
CONVNET_OPTIONS = [
    {},
    {"num_cells": [4, 5], "kernel_sizes": [(3, 2), 2], "strides": 2, "paddings": [1, 0]},
    {"depth": 2, "num_cells": 4, "norm_class": nn.BatchNorm2d, "norm_kwargs": {"num_features": 4}},
    {"num_cells": [4], "aggregator_class": nn.AdaptiveAvgPool2d, "aggregator_kwargs": {"output_size": 1}}
    | {"squeeze_output": True},
    {"num_cells": [4], "aggregator_class": None},
]


def seeded_call(network, *inputs):
    torch.manual_seed(1)
    return network(*inputs)


@pytest.mark.parametrize("options", MLP_OPTIONS)
def test_mlp_takes_torchrls_weights_and_gives_its_output(options):
    ours, theirs = MLP(5, **options), torchrl().MLP(5, **options)
    ours.load_state_dict(theirs.state_dict())
    inputs = torch.randn(4, 3, 2), torch.randn(4, 3, 3)
    torch.testing.assert_close(seeded_call(ours, *inputs), seeded_call(theirs, *inputs))


@pytest.mark.parametrize("options", CONVNET_OPTIONS)
def test_convnet_takes_torchrls_weights_and_gives_its_output(options):
    ours, theirs = ConvNet(3, **options), torchrl().ConvNet(3, **options)
    ours.load_state_dict(theirs.state_dict())
    for batch in (2,), (2, 3):
        images = torch.randn(*batch, 3, 9, 8)
        torch.testing.assert_close(ours(images), theirs(images))


def test_convnet_takes_one_image_and_an_empty_batch():
    network, image = ConvNet(3), torch.randn(3, 9, 9)
    torch.testing.assert_close(network(image), network(image[None])[0])
    assert network(torch.zeros(0, 3, 9, 9)).shape == (0, 288)


def test_lazy_first_layers_become_plain():
    mlp, convnet = MLP(out_features=2, num_cells=[3]), ConvNet(num_cells=[2])
    mlp(torch.zeros(1, 4), torch.zeros(1, 2))
    convnet(torch.zeros(5, 4, 4))
    assert (type(mlp[0]), mlp[0].in_features) == (nn.Linear, 6)
    assert (type(convnet[0]), convnet[0].in_channels) == (nn.Conv2d, 5)


def test_slices_copies_and_pickles():
    mlp, x = MLP(3, 2, num_cells=[4]), torch.randn(5, 3)
    torch.testing.assert_close(mlp[-1](mlp[:-1](x)), mlp(x))
    torch.testing.assert_close(copy.deepcopy(mlp)(x), mlp(x))
    torch.testing.assert_close(pickle.loads(pickle.dumps(mlp))(x), mlp(x))


def test_device_reaches_every_layer():
    options = {"norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": 32}}
    mlp = MLP(3, 2, 1, activation_class=nn.PReLU, device="meta", **options)
    assert all(parameter.is_meta for parameter in mlp.parameters())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MLP(3), "out_features"),
        (lambda: MLP(3, 2, num_cells=8), "Add depth="),
        (lambda: MLP(3, 2, 3, [8]), "1 entries for 3 layers"),
        (lambda: MLP(3, 2, -1), "0 or more"),
        (lambda: ConvNet(3, num_cells=8), "Add depth="),
        (lambda: ConvNet(3, num_cells=[8, 8], strides=[1]), "strides has 1 entries"),
        (lambda: ConvNet(3)(torch.zeros(3, 9, 9, dtype=torch.uint8)), "ToTensorImage"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()
