"""The residual networks that judge positions, and the policy that searches with one."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter.search import PUCT, Game, Gumbel, SearchResult, search


@dataclass(frozen=True)
class Board:
    """All that a network must know of a game."""

    observation_shape: tuple[int, ...]
    num_actions: int

    @classmethod
    def of(cls, game: Game) -> "Board":
        return cls(tuple(map(int, game.observation_shape)), int(game.num_actions))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class BoardPolicy(nn.Module):
    """From observations to the logits of the moves and the value of the player to move.

    A stem widens the observation to `hidden[0]`, and each entry of `hidden` adds a residual block of that width.
    """

    def __init__(self, settings: Any, interface: Board) -> None:
        super().__init__()
        self.interface, self.settings = interface, settings
        shape, width, outputs = interface.observation_shape, settings.hidden[0], interface.num_actions + 1
        self._is_dense = settings.architecture == "mlp"
        layer: Any = nn.Linear if self._is_dense else _convolution
        self.stem = nn.Sequential(layer(math.prod(shape) if self._is_dense else shape[0], width), nn.ReLU())
        self.blocks = nn.ModuleList(
            nn.Sequential(layer(width, inner), nn.ReLU(), _zeroed(layer(inner, width)))
            for inner in settings.hidden
        )
        self.head: nn.Module = _zeroed(nn.Linear(width, outputs))
        if not self._is_dense:
            planes = max(4, math.ceil(outputs / math.prod(shape[1:])))
            last = _zeroed(nn.Linear(planes * math.prod(shape[1:]), outputs))
            self.head = nn.Sequential(nn.Conv2d(width, planes, 1), nn.LeakyReLU(), nn.Flatten(), last)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        observation = observation.to(self.stem[0].weight.dtype)  # type: ignore[arg-type]
        stream = self.stem(observation.flatten(1) if self._is_dense else observation)
        for block in self.blocks:
            stream = stream + block(stream)
        output = self.head(stream).float()
        return output[:, :-1], output[:, -1].tanh()

    def search(
        self,
        game: Game,
        states: np.ndarray,
        simulations: int | None = None,
        explore: np.random.Generator | None = None,
    ) -> SearchResult:
        """By the run's rule, and by default with its number of simulations."""
        settings = self.settings
        rule = (
            Gumbel(settings.considered_moves, settings.q_scale if explore else Gumbel.scale)
            if settings.rule == "gumbel"
            else PUCT(settings.c_puct, settings.root_noise, temperature=settings.temperature)
        )
        count = settings.simulations if simulations is None else simulations
        return search(game, states, self, count, rule, explore=explore, discount=settings.gamma)


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


@torch.no_grad()
def _zeroed(layer: Any) -> Any:
    """Blocks start as the identity, which keeps a deep network steady without normalisation."""
    layer.weight.zero_()
    layer.bias.zero_()
    return layer
