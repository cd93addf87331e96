"""TorchRL's view of a loss: functional parameters, and its hooks for subclasses."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict, TensorDictParams
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn

from canter import objectives
from canter.core.errors import UsageError
from canter.modules import set_recurrent_mode
from canter.objectives.stages import sized
from canter.torchrl.parts.keywords import Keywords

# Keywords that name an entry, and the names under which `set_keys` knows those.
_KEY_KEYWORDS = {f"{name}_key": name for name in ("priority", "advantage", "value_target", "value")}
_SUFFIX = "_params"


class LossModule(Keywords, objectives.LossModule):
    """`x_params` is a TensorDict of the very weights of the network `x`, and `target_x_params` of its target's."""

    _no_effect: ClassVar[Any] = ("deactivate_vmap", "skip_done_states", "functional", "device")
    _fixed: ClassVar[Any] = {"gamma": None, "scalar_output_mode": None}
    _scheduled: ClassVar[
        tuple[str, ...]
    ] = ()  # Numbers that programs anneal in place, and so need as tensors.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (accepted := getattr(cls, "_AcceptedKeys", None)) is not None:
            cls.default_keys = dict(vars(accepted()))
        if "forward" in vars(cls):
            cls.forward = _as_torchrl_calls(cls.forward)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        keys = {name: kwargs.pop(keyword) for keyword, name in _KEY_KEYWORDS.items() if keyword in kwargs}
        super().__init__(*args, **kwargs)
        self._held_out: dict[str, list[torch.Tensor]] = {}
        if keys:
            self.set_keys(**keys)
        for name in self._scheduled:
            self.register_buffer(name, torch.tensor(float(vars(self).pop(name)), device=self._device()))

    def convert_to_functional(
        self,
        module: Any,
        module_name: str,
        expand_dim: int | None = None,
        create_target_params: bool = False,
        compare_against: Iterable[torch.Tensor] | None = None,
    ) -> None:
        """Keep `module` as `module_name`. With `expand_dim`, its parameters are those of that many, stacked."""
        if expand_dim is None:
            setattr(self, module_name, module)
            self._held_out[module_name] = list(compare_against or ())
            self.make_targets(**{module_name: create_target_params})
            return
        members = list(module) if isinstance(module, list | tuple) else [module] * expand_dim
        held = {id(weight) for weight in compare_against or ()}
        if len(members) != expand_dim or any(id(w) in held for each in members for w in each.parameters()):
            raise UsageError(
                f"{module_name} needs one module or {expand_dim}, with no weight that is in compare_against. "
                "Keep a shared trunk apart from the ensemble."
            )
        stacked = TensorDict.from_modules(*map(sized, members), expand_identical=True).data.clone()
        is_weight = TensorDict.from_module(members[0])
        for key, values in list(stacked.items(True, True)):
            if isinstance(is_weight[key], nn.Parameter):
                if members[0] is members[-1]:  # Copies must start apart.
                    values.uniform_(values.min().item(), values.max().item())
                stacked.set(key, nn.Parameter(values, is_weight[key].requires_grad))
        vars(self)[module_name] = members[0]  # Not a submodule, since its own weights are not trained.
        setattr(self, module_name + _SUFFIX, TensorDictParams(stacked, no_convert=True))
        if create_target_params:
            self.make_targets(**{module_name + _SUFFIX: True})

    def set_keys(self, **keys: Any) -> Self:
        super().set_keys(**keys)
        if hasattr(type(self), "_forward_value_estimator_keys"):
            self._forward_value_estimator_keys(**keys)
        return self

    def __getattr__(self, name: str) -> Any:
        if name in ("_value_estimator", "value_estimator"):
            if name == "value_estimator":
                self.make_value_estimator(self.default_value_estimator)
            return vars(self).get("value_estimator")
        if not name.endswith(_SUFFIX) or name in self._modules:
            return super().__getattr__(name)
        network = name.removesuffix(_SUFFIX)
        if (module := self._modules.get(network)) is not None:
            held = {id(weight) for weight in self._held_out.get(network, ())}
            weights = TensorDict.from_module(module)
            return weights.apply(lambda w: w.detach() if id(w) in held else w) if held else weights
        if name.startswith("target_"):  # Of a network that is not delayed.
            return getattr(self, name.removeprefix("target_")).detach()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_value_estimator", "value_estimator"):
            vars(self)["value_estimator"] = value
        elif name in self._scheduled and name in self._buffers:
            getattr(self, name).fill_(value)
        else:
            super().__setattr__(name, value)


def _as_torchrl_calls(forward: Callable[..., Any]) -> Any:
    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with set_interaction_type(InteractionType.DETERMINISTIC), set_recurrent_mode(True):
            return forward(*args, **kwargs)

    return call
