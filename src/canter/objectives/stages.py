"""Takes networks apart into the TensorDict modules that they run in turn, to find what they share."""

from typing import Any, TypeVar

from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictSequential
from torch import nn

from canter.core.errors import UsageError
from canter.modules.hooks import has_hooks

Network = TypeVar("Network", bound=nn.Module)

_PLAIN_FORWARDS = (TensorDictSequential.forward, ProbabilisticTensorDictSequential.forward)


def stages(network: Any) -> list[Any]:
    """`flattened(network)`, or `network` whole if a module, such as a lambda, does not say what it writes."""
    parts = flattened(network)
    return parts if all(len(part.out_keys) for part in parts) else [network]


def flattened(network: Any) -> list[Any]:
    """The modules of a sequence, nested ones too. A sequence that does more than run them stays whole."""
    if (
        type(network).forward not in _PLAIN_FORWARDS
        or has_hooks(network)
        or network.partial_tolerant
        or getattr(network, "return_composite", False)
    ):
        return [network]
    children = network.module.values() if isinstance(network.module, nn.ModuleDict) else network.module
    return [stage for child in children for stage in flattened(child)]


def checked(network: Network, name: str) -> Network:
    """`network`, which must read from and write to a TensorDict."""
    if not isinstance(network, nn.Module) or not hasattr(network, "in_keys"):
        raise TypeError(
            f"{name} must be a TensorDict module, with in_keys and out_keys, not a {type(network).__name__}. "
            "Wrap it in an Actor, a ValueOperator or a TensorDictModule."
        )
    return network


def with_trunk(critic: Any, actor: Any) -> Any:
    """`critic`, after those stages of `actor` whose outputs it reads, if it is only a head.

    Such features are often in the batch too, where they are stale and carry no gradient.
    """
    *body, last = stages(actor)
    wanted = set(critic.in_keys) - set(actor.in_keys) - set(last.out_keys)
    depth = max((i + 1 for i, stage in enumerate(body) if wanted & set(stage.out_keys)), default=0)
    return TensorDictSequential(*body[:depth], critic) if depth else critic


def is_lazy(network: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(weight) for weight in network.parameters())


def sized(network: Network) -> Network:
    """`network`, whose weights must exist by now."""
    if is_lazy(network):
        raise UsageError(
            "A network with lazy layers cannot be copied into a target or an ensemble. "
            "Call it once before you build the loss, or give it in_features."
        )
    return network
