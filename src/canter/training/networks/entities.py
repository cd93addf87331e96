"""A network for a set of entities, to which neither their order nor their number matters."""

import math

import torch
from torch import Tensor, nn

_WIDTH = 64


class SetEncoder(nn.Module):
    """Deep Sets (Zaheer et al., 2017): one MLP reads each entity, and its outputs are pooled by mean and maximum.

    Each entity is read beside the `context`, the env's other numbers, so that it can be judged from where the
    agent stands. An entity's last number is 1, and the rest of the capacity is zeros.
    """

    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(width + context, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()
        )
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)

    def forward(self, entities: Tensor, context: Tensor | None) -> Tensor:
        present = entities[..., -1:]
        if context is not None:
            entities = torch.cat([entities, context[:, None].expand(-1, entities.shape[1], -1)], -1)
        encoded, count = self.layers(entities) * present, present.sum(1)
        return torch.cat([encoded.sum(1) / count.clamp(min=1), encoded.amax(1), count.log1p()], -1)
