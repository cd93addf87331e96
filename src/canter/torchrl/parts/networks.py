"""The ready-made networks of two papers."""

from typing import Any

import torch
from torch import nn

from canter import modules
from canter.modules.convnet import SquashDims
from canter.modules.dueling import NATURE_CNN

__all__ = ["ConvNet", "DdpgMlpActor", "DdpgMlpQNet", "SquashDims"]

_LAST_LAYER_LIMIT = 3e-3


class ConvNet(modules.ConvNet):
    @classmethod
    def default_atari_dqn(cls, num_actions: int) -> nn.Sequential:
        """The Q-network of Mnih et al. (2015)."""
        head = modules.MLP(out_features=num_actions, num_cells=[512], activation_class=nn.ReLU)
        return nn.Sequential(cls(**NATURE_CNN, activation_class=nn.ReLU), head)


class DdpgMlpActor(nn.Module):
    """The actor of Lillicrap et al. (2016), with ELU."""

    def __init__(self, action_dim: int, mlp_net_kwargs: Any = None, device: Any = None) -> None:
        super().__init__()
        self.mlp = _starting_small(
            _mlp(mlp_net_kwargs, device, out_features=action_dim, num_cells=[400, 300])
        )

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return self.mlp(observation)


class DdpgMlpQNet(nn.Module):
    """The critic of Lillicrap et al. (2016), with ELU. The action joins at its second layer."""

    def __init__(
        self, mlp_net_kwargs_net1: Any = None, mlp_net_kwargs_net2: Any = None, device: Any = None
    ) -> None:
        super().__init__()
        self.mlp1 = _mlp(mlp_net_kwargs_net1, device, out_features=400, activate_last_layer=True)
        self.mlp2 = _starting_small(_mlp(mlp_net_kwargs_net2, device, out_features=1, num_cells=[300]))

    def forward(self, observation: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return self.mlp2(self.mlp1(observation), action)


def _mlp(given: Any, device: Any, **defaults: Any) -> modules.MLP:
    return modules.MLP(**{"activation_class": nn.ELU, "device": device, **defaults, **(given or {})})


def _starting_small(mlp: modules.MLP) -> modules.MLP:
    for weight in mlp[-1].parameters():
        if not nn.parameter.is_lazy(weight):
            nn.init.uniform_(weight, -_LAST_LAYER_LIMIT, _LAST_LAYER_LIMIT)
    return mlp
