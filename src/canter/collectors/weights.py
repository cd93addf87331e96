"""A policy's parameters and buffers as one flat mapping, to copy between policies."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase

from canter.core.errors import UsageError
from canter.core.record import key_parts

Weights: TypeAlias = dict[str, torch.Tensor]


def weights_of(policy: Any) -> Weights:
    """The tensors themselves, not copies. A policy that is no module has none."""
    if not isinstance(policy, torch.nn.Module):
        return {}
    return dict(itertools.chain(policy.named_parameters(), policy.named_buffers()))


def copy_weights(weights: Mapping[str, torch.Tensor]) -> Weights:
    """Copies of the weights that exist: those of a lazy module that has not run yet are left out."""
    return {
        name: tensor.detach().to("cpu", copy=True)
        for name, tensor in weights.items()
        if not torch.nn.parameter.is_lazy(tensor)
    }


def given_weights(given: Any, policy: Any) -> Weights:
    """A copy of all of `policy`'s weights, with the values of a module, a TensorDict or a `state_dict`."""
    if isinstance(given, TensorDictBase):
        given = {".".join(key_parts(key)): tensor for key, tensor in given.items(True, True)}
    elif not isinstance(given, torch.nn.Module | Mapping):
        raise TypeError(f"Weights are a module, a TensorDict or a state_dict, not a {type(given).__name__}.")
    given = given if isinstance(given, Mapping) else weights_of(given)
    own = weights_of(policy)
    stored = policy.state_dict() if own else {}
    # A state_dict lacks the buffers that are not persistent, and repeats tied weights.
    required = {name: tensor for name, tensor in own.items() if name in stored or name in given}
    if unknown := [name for name in given if name not in own and name not in stored]:
        raise UsageError(f"The policy has no {unknown[0]!r}. Its weights are {list(own)}.")
    _check_fit(given, required)
    return copy_weights(own | {name: given[name] for name in required})


@torch.no_grad()
def load_weights(policy: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """Copy `weights` into `policy`: all of them, or none if one does not fit."""
    own = weights_of(policy)
    for name, tensor in list(own.items()):
        if torch.nn.parameter.is_lazy(tensor):
            if name in weights:
                tensor.materialize(weights[name].shape)
            else:
                del own[name]
    _check_fit(weights, own)
    for name, tensor in own.items():
        tensor.copy_(weights[name])


def modes_of(policy: Any) -> list[bool]:
    """Whether each of the policy's modules is in training mode, on which dropout and batch norm depend."""
    return [module.training for module in policy.modules()] if isinstance(policy, torch.nn.Module) else []


def set_modes(policy: Any, modes: list[bool]) -> None:
    if modes and modes != modes_of(policy):
        for module, training in zip(policy.modules(), modes, strict=False):
            module.training = training


def require_initialised(policy: Any) -> None:
    """Copies of a lazy module would each draw weights of their own."""
    for name, tensor in weights_of(policy).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"The policy's {name!r} has no shape yet, so it cannot be copied. "
                "Run the policy once before you make the collector: policy(env.reset())."
            )


def _check_fit(weights: Mapping[str, torch.Tensor], own: Weights) -> None:
    for name, tensor in own.items():
        if name not in weights:
            raise UsageError(f"The weights lack the policy's {name!r}: they are {list(weights)}.")
        if weights[name].shape != tensor.shape:
            raise UsageError(
                f"{name!r} has shape {list(tensor.shape)} in the policy, but {list(weights[name].shape)} here."
            )
