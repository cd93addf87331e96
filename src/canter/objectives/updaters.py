"""Moving a loss's target networks towards the networks that it trains."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.objectives.base import LossModule


class TargetUpdater:
    """Call `step` after each step of the optimiser. Buffers, such as batch norm's, are always copied whole."""

    def __init__(self, loss_module: LossModule) -> None:
        if not isinstance(loss_module, LossModule):
            raise TypeError(f"{type(self).__name__} takes a loss, not a {type(loss_module).__name__}.")
        if not loss_module._target_pairs():
            raise UsageError(
                f"This {type(loss_module).__name__} has no target network to update. "
                "Leave out the updater, or use delay_value=True or delay_qvalue=True if the loss takes one."
            )
        self.loss_module = loss_module
        self.counter = 0

    def init_(self) -> None:
        """Make the targets equal to their networks, as after loading weights into those."""
        self._update(1.0)

    def state_dict(self) -> dict[str, Any]:
        """The count of steps. The targets themselves are in the loss's state."""
        return {"counter": self.counter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counter = int(state["counter"])

    @torch.no_grad()
    def _update(self, share: float) -> None:
        targets, sources = self._tensors(nn.Module.parameters)
        if share == 1:  # Copying, unlike interpolating, also replaces NaN.
            torch._foreach_copy_(targets, sources)
        else:
            torch._foreach_lerp_(targets, sources, share)
        for target, source in zip(*self._tensors(nn.Module.buffers), strict=True):
            target.copy_(source)

    def _tensors(self, of: Callable[[nn.Module], Iterable[Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
        """The targets' tensors and their sources. Those of a shared trunk come once."""
        pairs = {
            id(target): (target, source)
            for network, delayed in self.loss_module._target_pairs()
            for target, source in zip(of(delayed), of(network), strict=True)
        }
        return [target for target, _ in pairs.values()], [source for _, source in pairs.values()]


class SoftUpdate(TargetUpdater):
    """Moves a loss's targets towards its networks: target ← `eps` target + `tau` network.

    Call `step` after each step of the optimiser. Buffers, such as batch norm's, are copied whole.

    Args:
        loss_module: a loss with target networks.
        eps: 1 − `tau`. Give one of the two.
        tau: such as 0.005.
    """

    def __init__(
        self, loss_module: LossModule, *, eps: float | None = None, tau: float | None = None
    ) -> None:
        super().__init__(loss_module)
        if eps is None and tau is not None:
            eps = 1 - tau
        elif eps is None or tau is not None:
            raise UsageError("SoftUpdate needs either tau, such as 0.005, or eps, which is 1 − tau.")
        if not 0 <= eps <= 1:
            raise UsageError(f"eps and tau must be between 0 and 1, but are {eps:g} and {1 - eps:g}.")
        self.eps = eps

    def step(self) -> None:
        """Move every target once."""
        self._update(1 - self.eps)


class HardUpdate(TargetUpdater):
    """Copies a loss's networks into their targets, at intervals.

    Call `step` after each step of the optimiser. Buffers, such as batch norm's, are copied whole.

    Args:
        loss_module: a loss with target networks.
        value_network_update_interval: every so many calls of `step` make a copy.
    """

    def __init__(self, loss_module: LossModule, *, value_network_update_interval: int = 1000) -> None:
        super().__init__(loss_module)
        if not value_network_update_interval >= 1:
            raise UsageError(f"The update interval must be 1 or more, not {value_network_update_interval}.")
        self.value_network_update_interval = value_network_update_interval

    def step(self) -> None:
        """Count one step, and copy if that completes an interval."""
        self.counter += 1
        if self.counter >= self.value_network_update_interval:
            self.counter = 0
            self._update(1.0)
