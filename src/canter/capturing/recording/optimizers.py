"""An optimiser's step as one operation. torch's own read their count in Python, so they cannot be recorded."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from canter.capturing.recording.numbers import Numbers, unwrapped
from canter.capturing.recording.trees import equal

_LEAST = torch.finfo(torch.float32).tiny


def _flush(moment: Tensor) -> None:
    """The moments of dead units decay to denormal numbers, which some CPUs take a hundred times as long over."""
    moment.masked_fill_(moment.abs() < _LEAST, 0)


def _gradient(weight: Tensor, gradient: Tensor, decay: Tensor | None, maximize: bool) -> Tensor:
    gradient = -gradient if maximize else gradient
    return gradient if decay is None else gradient + weight * decay.to(weight.dtype)


def adam(
    weight: Tensor, gradient: Tensor, state: Any, rates: Any, maximize: bool, is_decoupled: bool
) -> None:
    (step, first, second, peak), (lr, beta1, beta2, eps, decay), dtype = state, rates, weight.dtype
    step += 1
    size, correction = lr / (1 - beta1 ** step.double()), (1 - beta2 ** step.double()).rsqrt()
    if is_decoupled and decay is not None:
        weight *= (1 - lr * decay).to(dtype)
    gradient = _gradient(weight, gradient, None if is_decoupled else decay, maximize)
    _flush(first.lerp_(gradient, (1 - beta1).to(first)))
    _flush(second.mul_(beta2.to(dtype)).add_((1 - beta2).to(dtype) * gradient * gradient))
    second = second if peak is None else peak.clamp_(min=second)
    weight -= size.to(dtype) * first / (second.sqrt() * correction.to(dtype) + eps.to(dtype))


def sgd(
    weight: Tensor, gradient: Tensor, state: Any, rates: Any, maximize: bool, nesterov: bool, is_new: bool
) -> None:
    (velocity,), (lr, momentum, dampening, decay), dtype = state, rates, weight.dtype
    gradient = _gradient(weight, gradient, decay, maximize)
    if velocity is not None:
        velocity.copy_(
            gradient if is_new else velocity * momentum.to(dtype) + gradient * (1 - dampening).to(dtype)
        )
        _flush(velocity)
        gradient = gradient + velocity * momentum.to(dtype) if nesterov else velocity
    weight -= lr.to(dtype) * gradient


def rmsprop(weight: Tensor, gradient: Tensor, state: Any, rates: Any, maximize: bool) -> None:
    (step, second, first, velocity), (lr, alpha, eps, momentum, decay), dtype = state, rates, weight.dtype
    step += 1
    gradient = _gradient(weight, gradient, decay, maximize)
    _flush(second.mul_(alpha.to(dtype)).add_((1 - alpha).to(dtype) * gradient * gradient))
    if first is not None:
        _flush(first.lerp_(gradient, (1 - alpha).to(first)))
        second = second - first * first
    change = gradient / (second.sqrt() + eps.to(dtype))
    if velocity is not None:
        _flush(change := velocity.mul_(momentum.to(dtype)).add_(change))
    weight -= lr.to(dtype) * change


def step_in_torch(optimizer: Any, gradients: Any, weights: Any) -> None:
    """The step of any other optimiser, without its hooks, which were recorded."""
    everyone = [weight for group in optimizer.param_groups for weight in group["params"]]
    before = [weight.grad for weight in everyone]
    try:
        for weight, gradient in zip(everyone, gradients, strict=True):
            weight.grad = gradient
        type(optimizer).step.__wrapped__(optimizer)
    finally:
        for weight, gradient in zip(everyone, before, strict=True):
            weight.grad = gradient


_STOCK = {
    torch.optim.Adam: adam,
    torch.optim.AdamW: adam,
    torch.optim.SGD: sgd,
    torch.optim.RMSprop: rmsprop,
}


def formula_for(optimizer: Any) -> Any:
    """Our formula for its step, if it has one."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    is_unusual = any(
        group.get("differentiable") or (group.get("fused") and not weights[0].is_cpu)
        for group in optimizer.param_groups
    )
    if is_unusual or any(weight.dtype not in (torch.float32, torch.float64) for weight in weights):
        return None
    return _STOCK.get(type(optimizer))


class Groups:
    """An optimiser's `param_groups`, which hold plain numbers while torch's own code has them."""

    def __init__(self, optimizer: Any, numbers: Numbers) -> None:
        self.live, self.numbers = optimizer.param_groups, numbers
        self.before = [dict(group) for group in self.live]
        for group in self.live:
            group.update({key: unwrapped(value) for key, value in group.items()})

    def take_back(self, moved: Collection[str] = ()) -> None:
        """What that code changed, or may change on another call, is not known before a replay."""
        for group, before in zip(self.live, self.before, strict=True):
            for key, value in group.items():
                if key in before and key not in moved and equal(unwrapped(before[key]), value):
                    group[key] = before[key]
                else:
                    group[key] = self.numbers.unknown(value)


class Step:
    """Made just before an optimiser's step, which then runs for real with the tape paused."""

    def __init__(self, optimizer: Any, numbers: Numbers) -> None:
        self.optimizer, self.numbers, self.tape = optimizer, numbers, numbers.tape
        self.formula = formula_for(optimizer)
        self.groups = Groups(optimizer, numbers)
        self.states = {weight: dict(state) for weight, state in optimizer.state.items()}
        self.attributes = dict(vars(optimizer))
        self.undone: list[dict[str, Any]] = []

    def finish(self) -> None:
        """Puts the step on the tape."""
        self.groups.take_back()
        weights = [weight for group in self.groups.before for weight in group["params"]]
        for weight in weights:
            self.tape.meet(weight, for_gradient=True)
        if not self.formula:
            gradients = [weight.grad for weight in weights]
            return self.tape.note(
                step_in_torch, self.optimizer, gradients, weights, writes=weights + gradients
            )
        for group in self.groups.before:
            rates = self._rates(group)
            for weight in group["params"]:
                if weight.grad is not None:
                    state, flags = self._state(group, weight)
                    operands = weight, weight.grad, state, rates, group["maximize"], *flags
                    self.tape.note(self.formula, *operands, writes=[weight, *state])

    def undo(self) -> None:
        """An optimiser that runs in torch will take this step again, so it must forget it."""
        if not self.formula:
            self.undone = [dict(group) for group in self.groups.live]
            vars(self.optimizer).update(self.attributes)
            self.optimizer.state.clear()
            self.optimizer.state.update(self.states)
            for group, before in zip(self.groups.live, self.groups.before, strict=True):
                group.clear()
                group.update({key: unwrapped(value) for key, value in before.items()})

    def _rates(self, group: dict[str, Any]) -> list[Tensor | None]:
        names = {adam: ("eps",), sgd: ("momentum", "dampening"), rmsprop: ("alpha", "eps", "momentum")}[
            self.formula
        ]
        decay = group["weight_decay"]
        values = [group["lr"], *group.get("betas", ()), *map(group.get, names), decay if decay != 0 else None]
        return [
            each if each is None or isinstance(each, Tensor) else self.numbers.tensor(each, torch.float64)
            for each in values
        ]

    def _state(self, group: dict[str, Any], weight: Tensor) -> tuple[list[Tensor | None], list[bool]]:
        state = self.optimizer.state.get(weight, {})
        if self.formula is adam:
            peak = state["max_exp_avg_sq"] if group["amsgrad"] else None
            return [state["step"], state["exp_avg"], state["exp_avg_sq"], peak], [
                group["decoupled_weight_decay"]
            ]
        velocity = state["momentum_buffer"] if group["momentum"] != 0 else None
        if self.formula is sgd:
            return [velocity], [group["nesterov"], self.states.get(weight, {}).get("momentum_buffer") is None]
        return [
            state["step"],
            state["square_avg"],
            state["grad_avg"] if group["centered"] else None,
            velocity,
        ], []
