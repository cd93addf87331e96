"""Several critics as one module: stacked weights for plain MLPs, and a list for anything else."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from canter.capturing import is_traced
from canter.core.errors import UsageError
from canter.core.record import Key
from canter.modules import MLP
from canter.modules.hooks import has_hooks
from canter.objectives.layers import IN_PLACE
from canter.objectives.stages import checked, sized, stages, with_trunk
from canter.objectives.step import Step

# These act on each element alone and keep no state, so they do not mind a first dimension of members.
_ELEMENTWISE = (nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Identity, nn.Dropout)
# From this many inputs on, a layer with one output is several times quicker as a sum than as torch's product.
_LEAST_FOR_SUM = 2**16


class Ensemble(nn.Module):
    """Critics with the same keys. Called on a TensorDict, it gives their values, [members, *batch, 1]."""

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        self.size = len(members)
        self.in_keys = list(members[0].in_keys)
        self.out_keys = list(members[0].out_keys)

    def forward(self, batch: TensorDictBase) -> Tensor:
        return self.values(Step(batch), self.out_keys[-1])

    def values(
        self,
        step: Step,
        key: Key,
        given: dict[Key, Tensor] | None = None,
        frozen: nn.Module | bool = False,
        members: slice | Tensor | None = None,
    ) -> Tensor:
        """`Step.output` of each of `members`, or of all, along a new first dimension."""
        raise NotImplementedError


class ListEnsemble(Ensemble):
    """The critics themselves, in `members`, run one by one."""

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__(members)
        self.members = nn.ModuleList(members)

    def values(
        self,
        step: Step,
        key: Key,
        given: dict[Key, Tensor] | None = None,
        frozen: nn.Module | bool = False,
        members: slice | Tensor | None = None,
    ) -> Tensor:
        critics = list(self.members)[members] if isinstance(members, slice) else self.members
        values = torch.stack([step.output(critic, key, given, frozen) for critic in critics])
        # Running only those that a tensor names would mean reading it back from its device.
        return values[members] if isinstance(members, Tensor) else values


class StackedEnsemble(Ensemble):
    """MLPs on one `trunk`, which may be empty. Layer i has `weights[i]` [members, in, out] and `biases[i]`."""

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__(members)
        *trunk, head = stages(members[0])
        layers = list(zip(*(stages(member)[-1].module for member in members), strict=True))
        linears = [same for same in layers if isinstance(same[0], nn.Linear)]
        self.trunk = nn.ModuleList(trunk)
        self.weights = nn.ParameterList(torch.stack([m.weight.detach().T for m in same]) for same in linears)
        self.biases = nn.ParameterList(torch.stack([m.bias.detach()[None] for m in same]) for same in linears)
        elementwise = [nn.Sequential() for _ in linears]
        depth = -1
        for layer, *_ in layers:
            if isinstance(layer, nn.Linear):
                depth += 1
            else:
                elementwise[depth].append(layer)
        self.elementwise: Any = nn.ModuleList(elementwise)
        self._head_keys = list(head.in_keys)

    def values(
        self,
        step: Step,
        key: Key,
        given: dict[Key, Tensor] | None = None,
        frozen: nn.Module | bool = False,
        members: slice | Tensor | None = None,
    ) -> Tensor:
        if key != self.out_keys[-1]:
            raise UsageError(f"The critic writes {self.out_keys[-1]!r}, not {key!r}. Say so with set_keys.")
        x = step.joined(self._head_keys, step.run(list(self.trunk), given, frozen))
        rows, x = x.shape[:-1], x.reshape(-1, x.shape[-1])
        for weight, bias, layers in zip(self.weights, self.biases, self.elementwise, strict=True):
            if frozen is True:
                weight, bias = weight.detach(), bias.detach()
            if members is not None:
                weight, bias = weight[members], bias[members]
            x = _linear(x if x.ndim == 3 else x.expand(weight.shape[0], -1, -1), weight, bias)
            for layer in layers:
                x = IN_PLACE[type(layer)](x) if len(layers) == 1 and type(layer) in IN_PLACE else layer(x)
        return x.reshape(x.shape[0], *rows, x.shape[-1])


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.shape[-1] == 1 and x.is_cpu and x.numel() >= _LEAST_FOR_SUM and not is_traced():
        return (x * weight.mT).sum(-1, keepdim=True) + bias
    return torch.baddbmm(bias, x, weight)


def ensemble_of(critics: Any, size: int | None, default_size: int, actor: nn.Module) -> Ensemble:
    """The ensemble of a list of critics, or of one critic and copies of it that share the actor's weights."""
    if isinstance(critics, Ensemble):
        return critics
    if isinstance(critics, list | tuple | nn.ModuleList):
        if not critics or size not in (None, len(critics)):
            raise UsageError(
                f"{len(critics)} critics were given, but num_qvalue_nets is {size or default_size}."
            )
        return ListEnsemble([sized(with_trunk(checked(each, "qvalue_network"), actor)) for each in critics])
    size = default_size if size is None else size
    if size < 1:
        raise UsageError(f"num_qvalue_nets must be 1 or more, not {size}.")
    critic = sized(with_trunk(checked(critics, "qvalue_network"), actor))
    shared = {id(each): each for each in (*actor.modules(), *actor.parameters(), *actor.buffers())}
    members = [critic, *(_shuffled(copy.deepcopy(critic, dict(shared)), shared) for _ in range(size - 1))]
    return StackedEnsemble(members) if size > 1 and _can_stack(critic, shared) else ListEnsemble(members)


@torch.no_grad()
def _shuffled(critic: nn.Module, shared: dict[int, Any]) -> nn.Module:
    """Members must start apart. Shuffling, unlike a reset, keeps the scale of the user's initialisation."""
    for weight in critic.parameters():
        if weight.requires_grad and id(weight) not in shared:
            weight.copy_(
                weight.flatten()[torch.randperm(weight.numel(), device=weight.device)].view_as(weight)
            )
    return critic


def _can_stack(critic: nn.Module, shared: dict[int, Any]) -> bool:
    *trunk, head = stages(critic)
    mlp = getattr(head, "module", None)
    return (
        all(id(stage) in shared for stage in trunk)
        and type(head).forward is TensorDictModule.forward
        and head.method is None
        and len(head.out_keys) == 1
        and type(mlp) is MLP
        and isinstance(mlp.out_features, int)
        and type(mlp[0]) is nn.Linear
        and all(type(m) in _ELEMENTWISE or (type(m) is nn.Linear and m.bias is not None) for m in mlp)
        and all(weight.requires_grad and id(weight) not in shared for weight in mlp.parameters())
        and not any(has_hooks(module) for module in head.modules())
    )
