"""Chains of transforms."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase

from canter.core.specs import Composite
from canter.envs.transforms.base import Transform


class Compose(Transform):
    """Applies transforms in order, and their inverses in the opposite order."""

    def __init__(self, *transforms: Callable[..., Any]) -> None:
        super().__init__()
        self.transforms = torch.nn.ModuleList(map(as_transform, transforms))

    def append(self, transform: Callable[..., Any]) -> None:
        """Add `transform` at the end of the chain."""
        self.insert(len(self), transform)

    def insert(self, index: int, transform: Callable[..., Any]) -> None:
        """Add `transform` before position `index`. If it does not fit the env, the chain stays as it was."""
        before = self.transforms
        chain = list(before)
        chain.insert(index, as_transform(transform))
        self.transforms = torch.nn.ModuleList(chain)
        try:
            self._specs_changed()
        except Exception:  # The transform does not fit the env, which stays as it was.
            self.transforms = before
            self._specs_changed()
            raise

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in self:
            tensordict = transform(tensordict)
        return tensordict

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in reversed(list(self)):
            tensordict = transform.inv(tensordict)
        return tensordict

    # A user's transform that holds a chain calls these. An env takes the chain apart instead.

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._through("_call", next_tensordict)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        for transform in reversed(list(self)):
            tensordict = transform._inv_call(tensordict)
        return tensordict

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._through("_step", next_tensordict, tensordict)

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._through("_reset", tensordict_reset, tensordict)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self._through("transform_observation_spec", observation_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return self._through("transform_action_spec", action_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self._through("transform_reward_spec", reward_spec)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return self._through("transform_done_spec", done_spec)

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return self._through("transform_state_spec", state_spec)

    def _through(self, method: str, value: Any, *before: Any) -> Any:
        for transform in self:
            value = getattr(transform, method)(*before, value)
        return value

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        return Compose(*chosen) if isinstance(chosen, list) else chosen

    def __iter__(self) -> Iterator[Any]:
        return iter(self.transforms)

    def __len__(self) -> int:
        return len(self.transforms)


class _Function(Transform):
    def __init__(self, function: Callable[[TensorDictBase], TensorDictBase]) -> None:
        super().__init__()
        self.function = function

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.function(next_tensordict)


def as_transform(transform: Callable[..., Any]) -> Transform:
    """`transform` itself, or a transform that calls it on TensorDicts."""
    if isinstance(transform, Transform):
        return transform
    if isinstance(transform, type) or not callable(transform):
        raise TypeError(f"Expected a Transform object or a function on TensorDicts, not {transform!r}.")
    if hasattr(transform, "transform_observation_spec"):  # As a function it would lose its specs and inverse.
        raise TypeError(
            f"This {type(transform).__name__} is another library's transform. "
            "Import it, or the Transform that it extends, from canter.envs."
        )
    return _Function(transform)
