"""What all losses share: keys, a value estimator, target networks and the reduction over rows."""

import copy
import enum
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.objectives.keys import MASK_KEY, KeyedModule
from canter.objectives.shapes import spread
from canter.objectives.stages import is_lazy, sized
from canter.objectives.value.estimators import (
    GAE,
    TD0Estimator,
    TD1Estimator,
    TDLambdaEstimator,
    ValueEstimator,
    VTrace,
)


class ValueEstimators(enum.Enum):
    """The estimators that a loss's `make_value_estimator` can build. Off-policy losses take the first three."""

    TD0 = TD0Estimator
    TD1 = TD1Estimator
    TDLambda = TDLambdaEstimator
    GAE = GAE
    VTrace = VTrace


class Rows:
    """The rows of a batch, [*batch] or [*batch, agents], and how a term is reduced over them."""

    def __init__(
        self, batch: TensorDictBase, shape: Sequence[int], reduction: str, weight: Tensor | None = None
    ) -> None:
        mask = batch.get(MASK_KEY, None)
        self.shape = shape
        self.reduction = reduction
        self.mask = None if mask is None else spread(mask, shape, "The mask of padding")
        self.weight = None if weight is None else spread(weight, shape, "The importance weight").detach()

    def reduce(self, term: Tensor, weighted: bool = True) -> Tensor:
        """The mean or the sum of the weighted rows that are not padding, or the rows themselves."""
        if weighted and self.weight is not None:
            term = term * self.weight.to(term.dtype)
        if self.reduction == "mean":
            return self.mean(term)
        term = term if self.mask is None else term.where(self.mask, 0)
        return term.sum() if self.reduction == "sum" else term

    def mean(self, values: Tensor) -> Tensor:
        if self.mask is None:
            return values.mean()
        return values.where(self.mask, 0).sum() / self.mask.expand_as(values).sum().clamp(min=1)


class LossModule(KeyedModule):
    """A module from a batch to a TensorDict, whose entries that start with "loss" are to be minimised.

    The target of the network `x` is the module `target_x`: a copy that stays in evaluation mode, takes no
    gradient, is in `state_dict()` and is not in `parameters()`. It is None when `x` is not delayed.

    To write your own, define `forward`. List the entries that `set_keys` may rename in `default_keys`, and read their
    names from `tensor_keys`. Call `make_targets` for the networks that `SoftUpdate` or `HardUpdate` should follow.

    Args:
        reduction: "mean", "sum" or "none", which is kept as `reduction`.
    """

    default_keys: ClassVar[dict[str, Key]] = {}
    default_value_estimator: ClassVar[ValueEstimators] = ValueEstimators.TD0
    _value_estimators: ClassVar[tuple[ValueEstimators, ...]] = tuple(ValueEstimators)[:4]
    value_estimator: ValueEstimator

    def __init__(self, reduction: str | None = None) -> None:
        super().__init__()
        self.reduction = "mean" if reduction is None else reduction
        if self.reduction not in ("mean", "sum", "none"):
            raise UsageError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
        self._delayed: list[str] = []
        self._lazy: list[str] = []

    def make_value_estimator(self, value_type: ValueEstimators | None = None, **hyperparameters: Any) -> Self:
        """Choose how value targets are estimated. Unless given, `gamma` is 0.99 and `lmbda` is 0.95."""
        value_type = value_type or self.default_value_estimator
        if value_type not in self._value_estimators:
            names = ", ".join(f"ValueEstimators.{each.name}" for each in self._value_estimators)
            raise UsageError(f"{type(self).__name__} cannot use {value_type}. Choose from {names}.")
        options = {"gamma": 0.99}
        if value_type in (ValueEstimators.GAE, ValueEstimators.TDLambda):
            options["lmbda"] = 0.95
        networks = self._estimator_networks(value_type)
        # Not a submodule, or its networks would be in the state twice.
        self.__dict__["value_estimator"] = value_type.value(**networks, **{**options, **hyperparameters})
        return self.set_keys()

    def set_keys(self, **keys: Any) -> Self:
        super().set_keys(**keys)
        if (estimator := vars(self).get("value_estimator")) is not None:
            shared = estimator.default_keys.keys() & self.default_keys.keys()
            estimator.set_keys(**{name: getattr(self.tensor_keys, name) for name in shared})
        return self

    def _target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each delayed network, with its target."""
        return [(getattr(self, name), getattr(self, f"target_{name}")) for name in self._delayed]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        of_targets = {id(weight) for _, target in self._target_pairs() for weight in target.parameters()}
        return (
            entry for entry in super().named_parameters(*args, **kwargs) if id(entry[1]) not in of_targets
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for _, target in self._target_pairs():
            target.eval()
        return self

    def make_targets(self, **delays: bool) -> None:
        """For each `x=True`, copy the network `self.x` into `self.target_x`. For `x=False`, that is None."""
        memo: dict[int, Any] = {}  # One for all, so that targets share what their networks share.
        for name, delayed in delays.items():
            target = copy.deepcopy(getattr(self, name), memo).eval() if delayed else None
            setattr(self, f"target_{name}", target)
        earlier = [name for name in self._delayed if name not in delays]
        self._delayed = [*earlier, *(name for name, delayed in delays.items() if delayed)]
        self._lazy = [name for name in self._delayed if is_lazy(getattr(self, name))]
        for _, target in self._target_pairs():
            for weight in target.parameters():
                weight.requires_grad = False  # Lazy weights refuse `requires_grad_`.

    def _target(self, name: str) -> Any:
        """The network that bootstraps for `name`: its target, or else itself."""
        if name in self._lazy:
            target = getattr(self, f"target_{name}")
            if is_lazy(target):  # Left to itself, it would draw weights of its own.
                target.load_state_dict(sized(getattr(self, name)).state_dict())
            self._lazy.remove(name)
        return getattr(self, f"target_{name}" if name in self._delayed else name)

    def _device(self) -> torch.device | None:
        return next((weight.device for weight in self.parameters()), None)

    def _estimator_networks(self, value_type: ValueEstimators) -> dict[str, Any]:
        return {"value_network": None}
