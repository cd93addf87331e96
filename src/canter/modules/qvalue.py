"""Greedy policies on action values."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential, dispatch

from canter.core.errors import UsageError
from canter.core.record import Key, as_key, as_keys
from canter.core.specs import Categorical, OneHot
from canter.modules.categorical import legal_or_all, one_hot
from canter.modules.entries import Spec, as_composite, read, spec_at


class QValueModule(TensorDictModuleBase):
    """Picks the action of highest value; of equal ones, the first.

    From values `[..., n]` it writes "action", "action_value" and "chosen_action_value" `[..., 1]`.

    Args:
        action_space: "categorical" for indices or "one_hot"; needed only without `spec`.
        action_value_key: the values that it reads; by default "action_value".
        action_mask_key: a boolean entry `[..., n]`. The actions that it forbids get the dtype's lowest value.
        out_keys: other names for the three entries that it writes.
        spec: that of the action, a `Categorical` or a `OneHot`.
    """

    def __init__(
        self,
        action_space: str | Spec | None = None,
        action_value_key: Key | None = None,
        action_mask_key: Key | None = None,
        out_keys: list[Key] | None = None,
        *,
        spec: Spec | None = None,
    ) -> None:
        super().__init__()
        self.action_value_key = as_key(action_value_key or "action_value")
        self.action_mask_key = None if action_mask_key is None else as_key(action_mask_key)
        self.in_keys = [key for key in (self.action_value_key, self.action_mask_key) if key is not None]
        self.out_keys = as_keys(out_keys or ["action", self.action_value_key, "chosen_action_value"])
        if len(self.out_keys) != 3:
            raise UsageError(f"out_keys names the action, all values and the chosen value: got {out_keys}.")
        self.action_key, self._values_key, self._chosen_key = self.out_keys
        if spec is None and not isinstance(action_space, str):
            spec, action_space = action_space, None
        self.spec = as_composite(spec, self.action_key)
        self.action_space = _encoding(action_space, spec, self.action_key)
        self._n = None if self.spec is None else self.spec[self.action_key].n

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = read(tensordict, self.action_value_key, self)
        if self._n is not None and values.shape[-1] != self._n:
            raise UsageError(f"The network gives {values.shape[-1]} action values for {self._n} actions.")
        if self.action_mask_key is not None:
            mask = legal_or_all(read(tensordict, self.action_mask_key, self), values.shape)
            values = torch.where(mask, values, torch.finfo(values.dtype).min)
        chosen, index = values.max(-1, keepdim=True)
        action = index.squeeze(-1)
        if self.action_space == "one_hot":
            action = one_hot(action, values.shape[-1])
        return (
            tensordict.set(self.action_key, action)
            .set(self._values_key, values)
            .set(self._chosen_key, chosen)
        )


class QValueActor(TensorDictSequential):
    """A greedy policy: a network of action values, followed by a `QValueModule`.

    It writes "action", "action_value" and "chosen_action_value", each of which has an argument to rename it.

    Args:
        module: gives the values `[..., n]`: a plain `nn.Module`, or a TensorDict module that writes them.
        in_keys: what a plain module reads; by default "observation".
        spec: that of the action, a `Categorical` or a `OneHot`.
        action_space: "categorical" for indices or "one_hot"; needed only without `spec`.
        action_mask_key: a boolean entry `[..., n]`. The actions that it forbids get the dtype's lowest value.
    """

    def __init__(
        self,
        module: Callable[..., Any],
        *,
        in_keys: Any = None,
        spec: Spec | None = None,
        action_space: str | Spec | None = None,
        action_value_key: Key | None = None,
        action_key: Key | None = None,
        chosen_action_value_key: Key | None = None,
        action_mask_key: Key | None = None,
    ) -> None:
        values_key = as_key(action_value_key or "action_value")
        if not isinstance(module, TensorDictModuleBase):
            module = TensorDictModule(module, in_keys or ["observation"], [values_key])
        elif values_key not in module.out_keys:
            raise UsageError(
                f"The network writes {module.out_keys}, not {values_key!r}. Set action_value_key."
            )
        out_keys = [action_key or "action", values_key, chosen_action_value_key or "chosen_action_value"]
        greedy = QValueModule(action_space, values_key, action_mask_key, out_keys, spec=spec)
        super().__init__(module, greedy)
        self.spec = greedy.spec
        self.action_space = greedy.action_space
        self.action_value_key = values_key

    def __getitem__(self, index: int | slice) -> Any:
        return TensorDictSequential(*self.module[index]) if isinstance(index, slice) else self.module[index]


def _encoding(action_space: Any, spec: Spec | None, key: Key) -> str:
    """How actions are written, on which all that was given must agree."""
    names = {action_encoding(given, key) for given in (action_space, spec) if given is not None}
    if len(names) != 1:
        problem = "disagree" if names else "are both missing"
        raise UsageError(f"action_space and spec {problem}. Pass spec=env.action_spec alone.")
    return names.pop()


def action_encoding(given: Any, key: Key) -> str:
    """Whether actions are "one_hot" or "categorical", from such a name or from the spec of `key`."""
    space = given.replace("-", "_") if isinstance(given, str) else spec_at(given, key)
    if isinstance(space, OneHot) or space == "one_hot":
        return "one_hot"
    if isinstance(space, Categorical) or space == "categorical":
        return "categorical"
    raise UsageError(f'Action values need a "categorical" or "one_hot" action space, not {space!r}.')
