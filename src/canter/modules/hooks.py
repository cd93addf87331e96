"""Whether a module may be computed from its weights, in place of being called."""

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    """Whether this very module was given anything to run beside, or in place of, its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )
