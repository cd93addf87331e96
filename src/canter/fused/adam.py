"""Adam with gradient clipping, on flat buffers."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.jit import vector_kernel

# Moments that decay below this become 0. They would go on into denormals, which are many times slower.
_NEGLIGIBLE = np.float32(1e-34)
_ZERO = np.float32(0)
_CACHE_LINE = 16  # float32 values
_UNSUPPORTED_OPTIONS = ("weight_decay", "amsgrad", "maximize")


class FusedAdam:
    """`clip_grad_norm_` and then `torch.optim.Adam.step` (Kingma and Ba, 2015), in one kernel.

    The parameters become views of the flat, padded tensor `weights`, and their `.grad`s of `gradients`, which
    `FusedMLP` or autograd fills. `step` leaves the gradients unclipped, and takes a missing one as zero.
    `pinned` is as for `FusedMLP`.
    """

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        lr: float,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        max_grad_norm: float | None = None,
        pinned: bool = False,
    ) -> None:
        self.parameters = list(parameters)
        _check_parameters(self.parameters)
        if not (lr >= 0 and eps >= 0 and all(0 <= beta < 1 for beta in betas)):
            raise UsageError(f"Adam needs lr ≥ 0, eps ≥ 0 and betas in [0, 1), not {lr}, {eps} and {betas}.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise UsageError(f"max_grad_norm must be positive, or None for no clipping, not {max_grad_norm}.")
        self.lr, self.eps, self.betas, self.max_grad_norm = lr, eps, betas, max_grad_norm
        self.steps, self._pinned = 0, pinned
        self.share: Callable[[list[torch.Tensor]], None] | None = None  # Averages gradients over processes.
        self._shapes = [parameter.shape for parameter in self.parameters]
        # Each parameter starts on a cache line, which BLAS reads and writes faster.
        lengths = [-(-shape.numel() // _CACHE_LINE) * _CACHE_LINE for shape in self._shapes]
        *self._starts, size = itertools.accumulate(lengths, initial=0)
        self.weights, self.gradients, self._exp_avg, self._exp_avg_sq = (
            torch.zeros(size, dtype=torch.float32, device="cpu") for _ in range(4)
        )
        self._adopt()

    def step(self) -> float:
        """Clip and step. Returns the norm of the gradient before clipping."""
        if not self._pinned and self._current_addresses() != self._addresses:
            self._adopt()
        if self.share:
            self.share([self.gradients])
        self.steps += 1
        beta1, beta2 = self.betas
        return _clip_and_step(
            *self._arrays,
            math.inf if self.max_grad_norm is None else float(self.max_grad_norm),
            float(self.lr) / (1 - beta1**self.steps),
            (1 - beta2**self.steps) ** -0.5,
            float(beta1),
            float(beta2),
            float(self.eps),
        )

    def zero_grad(self) -> None:
        """Needed before autograd, which adds to gradients. `FusedMLP` overwrites them."""
        if self._current_addresses() != self._addresses:
            self._adopt()
        self.gradients.zero_()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, in the form that `torch.optim.Adam` saves and loads."""
        moments = zip(self._split(self._exp_avg), self._split(self._exp_avg_sq), strict=True)
        state = {
            index: {"step": torch.tensor(float(self.steps)), "exp_avg": m.clone(), "exp_avg_sq": v.clone()}
            for index, (m, v) in enumerate(moments)
        }
        group = {
            "lr": float(self.lr),
            "betas": tuple(self.betas),
            "eps": self.eps,
            "weight_decay": 0,
            "amsgrad": False,
            "maximize": False,
            "params": list(state),
        }
        return {"state": state if self.steps else {}, "param_groups": [group]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the moments, step count, `lr`, `betas` and `eps` of a `FusedAdam` or `torch.optim.Adam`."""
        group, *other_groups = state_dict["param_groups"]
        if other_groups or any(group.get(option) for option in _UNSUPPORTED_OPTIONS):
            raise UsageError(
                f"FusedAdam has one parameter group and none of {', '.join(_UNSUPPORTED_OPTIONS)}. "
                "Load this state into torch.optim.Adam."
            )
        states = [state_dict["state"][index] for index in group["params"] if index in state_dict["state"]]
        if len(group["params"]) != len(self._shapes) or any(
            states and [state[name].shape for state in states] != self._shapes
            for name in ("exp_avg", "exp_avg_sq")
        ):
            raise UsageError(
                "The optimiser's saved state does not fit its parameters, whose shapes are "
                f"{[list(shape) for shape in self._shapes]}. Build the networks as they were saved."
            )
        steps = {int(state["step"]) for state in states} or {0}
        if len(steps) > 1:
            raise UsageError("The saved parameters differ in step count. Load them into torch.optim.Adam.")
        self.lr, self.eps, self.betas = float(group["lr"]), group["eps"], tuple(group["betas"])
        self.steps = steps.pop()
        for name, flat in (("exp_avg", self._exp_avg), ("exp_avg_sq", self._exp_avg_sq)):
            flat.zero_()
            for view, state in zip(self._split(flat), states, strict=False):
                view.copy_(state[name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt()

    def _split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        places = zip(self._starts, self._shapes, strict=True)
        return [flat[start : start + shape.numel()].view(shape) for start, shape in places]

    def _current_addresses(self) -> list[int | None]:
        grads = [parameter.grad for parameter in self.parameters]
        return [None if t is None else t.data_ptr() for t in itertools.chain(self.parameters, grads)]

    def _adopt(self) -> None:
        """Move the parameters and gradients into the flat buffers: at the start, and after any left them."""
        _check_parameters(self.parameters)
        views = zip(self.parameters, self._split(self.weights), self._split(self.gradients), strict=True)
        for parameter, weight, gradient in views:
            parameter.data = weight.copy_(parameter.detach())
            parameter.grad = (
                gradient.zero_() if parameter.grad is None else gradient.copy_(parameter.grad.data)
            )
        self._addresses = self._current_addresses()
        self._arrays = [
            flat.numpy() for flat in (self.weights, self.gradients, self._exp_avg, self._exp_avg_sq)
        ]


def _check_parameters(parameters: list[torch.Tensor]) -> None:
    if not parameters or len(set(map(id, parameters))) != len(parameters):
        raise UsageError("FusedAdam needs at least one parameter, and each only once.")
    for index, parameter in enumerate(parameters):
        if not (parameter.is_cpu and parameter.dtype == torch.float32 and parameter.requires_grad):
            raise UsageError(
                f"FusedAdam trains float32 CPU parameters that require gradients, but parameter {index} is "
                f"{parameter.dtype} on {parameter.device} with requires_grad={parameter.requires_grad}. "
                "Use the torch backend."
            )


@vector_kernel
def _clip_and_step(
    weights: np.ndarray,
    gradients: np.ndarray,
    exp_avg: np.ndarray,
    exp_avg_sq: np.ndarray,
    max_norm: float,
    step_size: float,
    root_correction: float,
    beta1: float,
    beta2: float,
    eps: float,
) -> float:
    squares = 0.0
    for i in range(len(gradients)):
        squares += np.float64(gradients[i]) * np.float64(gradients[i])
    norm = math.sqrt(squares)
    scale = np.float32(1.0 if max_norm == math.inf or norm + 1e-6 < max_norm else max_norm / (norm + 1e-6))
    keep1, take1 = np.float32(beta1), np.float32(1 - beta1)
    keep2, take2 = np.float32(beta2), np.float32(1 - beta2)
    size, correction, offset = np.float32(step_size), np.float32(root_correction), np.float32(eps)
    for i in range(len(weights)):
        g = gradients[i] * scale
        m = keep1 * exp_avg[i] + take1 * g
        v = keep2 * exp_avg_sq[i] + take2 * g * g
        weights[i] -= size * m / (np.sqrt(v) * correction + offset)
        exp_avg[i] = _ZERO if abs(m) < _NEGLIGIBLE else m
        exp_avg_sq[i] = _ZERO if v < _NEGLIGIBLE else v
    return norm
