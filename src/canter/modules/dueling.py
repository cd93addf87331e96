"""The dueling Q-network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from canter.modules.convnet import ConvNet
from canter.modules.mlp import MLP

NATURE_CNN: dict[str, Any] = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}


class DuelingCnnDQNet(nn.Module):
    """A dueling Q-network on images (Wang et al., 2016): Q = V + A − mean A.

    Args:
        out_features: the number of actions.
        out_features_value: the size of V.
        cnn_kwargs: go to the `ConvNet`, which by default has the three layers of Mnih et al. (2015).
        mlp_kwargs: go to the `MLP`s of A and V, which by default have one hidden layer of 512 with ELU.
    """

    def __init__(
        self,
        out_features: int | Sequence[int],
        out_features_value: int | Sequence[int] = 1,
        cnn_kwargs: dict[str, Any] | None = None,
        mlp_kwargs: dict[str, Any] | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        self.features = ConvNet(**NATURE_CNN | (cnn_kwargs or {}), device=device)
        head: dict[str, Any] = {
            "depth": 1,
            "num_cells": 512,
            "activation_class": nn.ELU,
            **(mlp_kwargs or {}),
        }
        self.advantage = MLP(out_features=out_features, device=device, **head)
        self.value = MLP(out_features=out_features_value, device=device, **head)
        for layer in self.modules():
            bias = getattr(layer, "bias", None)
            if (
                isinstance(layer, nn.Linear | nn.Conv2d)
                and bias is not None
                and not nn.parameter.is_lazy(bias)
            ):
                nn.init.zeros_(bias)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.features(images)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)
