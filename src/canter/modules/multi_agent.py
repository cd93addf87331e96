"""One MLP for each of several agents, computed together."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError, suggest
from canter.modules.mlp import MLP, LayerClass


class MultiAgentMLP(nn.Module):
    """`[..., n_agents, n_agent_inputs]` to `[..., n_agents, n_agent_outputs]`. Several inputs are joined.

    Args:
        n_agent_inputs: None is taken from the first input.
        centralized: each agent's network reads the inputs of all agents, not only its own.
        share_params: all agents have one network. Otherwise each weight has a first dimension of agents.
        kwargs: further arguments of `MLP`.
    """

    def __init__(
        self,
        n_agent_inputs: int | None,
        n_agent_outputs: int,
        n_agents: int,
        *,
        centralized: bool,
        share_params: bool,
        device: torch.device | str | int | None = None,
        depth: int | None = None,
        num_cells: Sequence[int] | int | None = None,
        activation_class: LayerClass = nn.Tanh,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        known = inspect.getfullargspec(MLP.__init__).kwonlyargs
        for name in (name for name in kwargs if name not in known):
            raise TypeError(
                f"MultiAgentMLP got an unexpected keyword argument {name!r}.{suggest(name, known)}"
            )
        if n_agents < 1:
            raise UsageError(f"n_agents must be at least 1: got {n_agents}.")
        self.n_agent_inputs, self.n_agent_outputs, self.n_agents = n_agent_inputs, n_agent_outputs, n_agents
        self.centralized, self.share_params = centralized, share_params
        inputs = n_agent_inputs and n_agent_inputs * (n_agents if centralized else 1)
        networks = [
            MLP(inputs, n_agent_outputs, depth, num_cells, activation_class, device=device, **kwargs)
            for _ in range(1 if share_params else n_agents)
        ]
        layers = zip(*networks, strict=True)
        self.network = networks[0] if share_params else nn.Sequential(*map(_stacked, layers))

    def forward(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        if x.ndim < 2 or x.shape[-2] != self.n_agents or self.n_agent_inputs not in (None, x.shape[-1]):
            raise UsageError(
                f"MultiAgentMLP takes [..., {self.n_agents}, {self.n_agent_inputs or 'inputs'}], "
                f"with a row for each agent, not {list(x.shape)}."
            )
        rows = x.reshape(-1, *x.shape[-2:])
        if self.centralized:
            rows = rows.flatten(1)[:, None]
        if self.share_params:
            y = self.network(rows.flatten(0, 1)).unflatten(0, rows.shape[:2]).expand(-1, self.n_agents, -1)
        else:
            y = self.network(rows.transpose(0, 1).expand(self.n_agents, -1, -1)).transpose(0, 1)
        return y.contiguous().view(*x.shape[:-1], self.n_agent_outputs)


def _stacked(layers: Sequence[nn.Module]) -> nn.Module:
    """One layer on `[agents, rows, features]` that does what each agent's own does."""
    if type(layers[0]) is nn.Linear and layers[0].bias is not None:
        return _StackedLinear(layers)
    return _PerAgent(layers) if layers[0].state_dict() else layers[0]


class _StackedLinear(nn.Module):
    def __init__(self, linears: Sequence[Any]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([linear.weight.detach() for linear in linears]))
        self.bias = nn.Parameter(torch.stack([linear.bias.detach() for linear in linears]))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias[:, None], x, self.weight.mT)


class _PerAgent(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([layer(rows) for layer, rows in zip(self, x, strict=True)])
