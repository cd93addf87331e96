"""Updates by autograd: the torch and compile backends."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.algorithms.common.settings import RunSettings
from canter.fused.adam import FusedAdam


class TorchAdam:
    """torch's Adam with clipping, under the interface of `FusedAdam`."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, settings: RunSettings) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.max_grad_norm = settings.max_grad_norm
        self.share: Callable[[list[Tensor]], None] | None = None
        device = self.parameters[0].device
        # As a tensor, the rate can change without a new compilation or a new CUDA graph.
        self._rate = torch.tensor(lr, device=device)
        self._lr = lr
        compiled = settings.backend == "compile"
        self._adam = torch.optim.Adam(
            self.parameters,
            self._rate,
            eps=settings.adam_eps,
            fused=not compiled,
            capturable=compiled and device.type == "cuda",
        )

    @property
    def lr(self) -> float:
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        if lr != self._lr:
            self._lr = lr
            self._rate.fill_(lr)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> Tensor:
        """Clip and step. Returns the norm of the gradient before clipping."""
        if self.share:  # Another process may have used a weight that this one did not.
            for parameter in self.parameters:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            self.share([parameter.grad for parameter in self.parameters if parameter.grad is not None])
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True if gradients[0].device.type != "mps" else None)
        if self.max_grad_norm is not None:
            torch._foreach_mul_(gradients, (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0))
        self._adam.step()
        return norm

    def state_dict(self) -> dict[str, Any]:
        state = self._adam.state_dict()
        return state | {"param_groups": [state["param_groups"][0] | {"lr": self._lr}]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The options stay ours, so that a state from another backend or device loads.
        self._adam.load_state_dict({**self._adam.state_dict(), "state": state["state"]})
        self._adam.param_groups[0]["lr"] = self._rate
        self.lr = float(state["param_groups"][0]["lr"])


def make_optimizer(parameters: Iterable[nn.Parameter], lr: float, settings: RunSettings) -> Any:
    if settings.backend == "fused":
        return FusedAdam(parameters, lr, settings.adam_eps, max_grad_norm=settings.max_grad_norm, pinned=True)
    return TorchAdam(parameters, lr, settings)


def total_loss(figures: Mapping[str, Tensor]) -> Tensor:
    """The sum of those named "loss...". Callers run `backward`, which would split a compiled graph here."""
    first, *others = (term for name, term in figures.items() if name.startswith("loss"))
    return sum(others, first)


def minimize(loss: nn.Module, optimizer: TorchAdam, batch: TensorDictBase) -> dict[str, Tensor]:
    """One step on the sum of the loss's terms. Returns its figures."""
    figures = dict(loss(batch).items())
    optimizer.zero_grad()
    total_loss(figures).backward()
    return {name: figure.detach() for name, figure in figures.items()} | {"grad_norm": optimizer.step()}


def compiled_if_asked(
    update: Callable[..., dict[str, Tensor]], settings: RunSettings
) -> Callable[..., dict[str, Tensor]]:
    """`update`, compiled on the compile backend, and there replayed as CUDA graphs on a GPU."""
    if settings.backend != "compile":
        return update
    if not settings.device.startswith("cuda"):
        return torch.compile(update)
    graphed = torch.compile(update, mode="reduce-overhead")

    def replay(*arguments: Any) -> dict[str, Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        return {
            name: figure.clone() for name, figure in graphed(*arguments).items()
        }  # The next replay reuses them.

    return replay
