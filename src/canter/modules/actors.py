"""Policies and critics: networks that read from and write to a TensorDict."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    skip_existing,
)
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor
from torch.distributions import Distribution

from canter.core.errors import UsageError, check_arguments
from canter.core.record import Key, as_keys
from canter.core.specs import Composite
from canter.modules.categorical import IndexCategorical
from canter.modules.entries import Spec, as_composite, without_repeats
from canter.modules.gaussian import IndependentNormal, TanhNormal
from canter.modules.tanh import check_bounds


class Actor(TensorDictModule):
    """A deterministic policy on TensorDicts.

    Args:
        module: from the tensors of `in_keys` to those of `out_keys`.
        in_keys: by default "observation".
        out_keys: by default "action".
        spec: that of the action.
        safe: project the action onto `spec`.
    """

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Any = None,
        out_keys: Any = None,
        *,
        spec: Spec | None = None,
        safe: bool = False,
    ) -> None:
        super().__init__(module, in_keys or ["observation"], out_keys or ["action"])
        self.spec = as_composite(spec, "action" if "action" in self.out_keys else self.out_keys[0])
        self.safe = safe
        if safe:
            self.register_forward_hook(_Projection(self.spec, self.out_keys))


class ValueOperator(TensorDictModule):
    """A critic on TensorDicts.

    Args:
        module: from the tensors of `in_keys` to a value `[..., 1]`.
        in_keys: by default "observation".
        out_keys: by default "state_action_value" if it reads "action", and else "state_value".
    """

    def __init__(self, module: Callable[..., Any], in_keys: Any = None, out_keys: Any = None) -> None:
        in_keys = in_keys or ["observation"]
        reads_action = "action" in (in_keys if isinstance(in_keys, dict) else as_keys(in_keys))
        default = "state_action_value" if reads_action else "state_value"
        super().__init__(module, in_keys, out_keys or [default])


class Sampler(ProbabilisticTensorDictModule):
    """Draws from the distribution whose parameters it reads, by a short path for canter's own.

    Without gradients, the log-probability written is that of the action as stored, not of the draw
    before rounding. So a loss that computes it again gets a ratio of 1 even where tanh saturates.
    """

    def __init__(self, in_keys: Any, out_keys: Any, **options: Any) -> None:
        super().__init__(in_keys, out_keys, **options)
        family = self.distribution_class
        self._has_short_path = (
            isinstance(family, type)
            and issubclass(family, TanhNormal | IndependentNormal | IndexCategorical)
            and options.get("generator") is None
            and self.num_samples is None
        )
        self._sample_key = self.dist_sample_keys[0]

    def forward(self, *args: Any, _requires_sample: bool = True, **kwargs: Any) -> Any:
        mode = interaction_type() or self.default_interaction_type
        is_usual_mode = mode is InteractionType.RANDOM or mode is InteractionType.DETERMINISTIC
        is_usual_call = len(args) == 1 and isinstance(args[0], TensorDictBase) and not kwargs
        if not (self._has_short_path and is_usual_mode and is_usual_call and _requires_sample) or (
            skip_existing()
        ):
            return super().forward(*args, _requires_sample=_requires_sample, **kwargs)
        data = args[0]
        distribution = self.get_dist(data)
        if mode is InteractionType.DETERMINISTIC:
            action = distribution.deterministic_sample
        elif distribution.has_rsample and torch.is_grad_enabled():
            action = distribution.rsample()
        else:
            action = distribution.sample()
        if self.return_log_prob:
            return data.set(self._sample_key, action).set(self.log_prob_key, distribution.log_prob(action))
        return data.set(self._sample_key, action)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Tensor arguments, such as bounds, follow the module to its device.
        self.distribution_kwargs: dict[str, Any] = {
            name: convert(value) if type(value) is Tensor else value
            for name, value in self.distribution_kwargs.items()
        }
        return super()._apply(convert, recurse)


class StochasticPolicy(ProbabilisticTensorDictSequential):
    """Modules in sequence, of which the last draws the action."""

    def __init__(self, *modules: Any, spec: Composite | None = None, **options: Any) -> None:
        super().__init__(*modules, **options)
        self.spec = spec

    def build_dist_from_params(self, tensordict: TensorDictBase) -> Distribution:
        return self.module[-1].build_dist_from_params(tensordict)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self.module[index]
        modules = list(self.module)[index]
        return _sequence(*modules, spec=self.spec)


class ProbabilisticActor(StochasticPolicy):
    """A stochastic policy: `module` writes a distribution's parameters, and an action is drawn from it.

    The action is deterministic unless the exploration type is random. `get_dist(data)` gives the
    distribution.

    Args:
        module: a TensorDict module that writes the distribution's parameters.
        in_keys: names those parameters, as a list or as a dict from argument to key.
        out_keys: by default "action".
        spec: that of the action.
        safe: project the action onto `spec`.
        **options: those of tensordict's `ProbabilisticTensorDictModule`, such as `distribution_class`,
            `distribution_kwargs`, `return_log_prob` and `default_interaction_type`.
    """

    def __init__(
        self,
        module: TensorDictModuleBase,
        in_keys: Any,
        out_keys: Any = None,
        *,
        spec: Spec | None = None,
        safe: bool = False,
        **options: Any,
    ) -> None:
        if not hasattr(module, "out_keys"):
            raise UsageError(
                f"ProbabilisticActor needs a module that writes {in_keys} to a TensorDict. Wrap the "
                f'{type(module).__name__} as TensorDictModule(network, ["observation"], out_keys=[...]).'
            )
        if options.get("distribution_class") is TanhNormal:
            bounds = options["distribution_kwargs"] = dict(options.get("distribution_kwargs") or {})
            for name in "low", "high":
                if isinstance(bounds.get(name), Tensor) and bounds[name].ndim > 1:
                    bounds[name] = without_repeats(bounds[name])
            check_bounds(bounds.get("low", -1.0), bounds.get("high", 1.0), "TanhNormal")
        if out_keys is None and options.get("distribution_class") is not CompositeDistribution:
            out_keys = ["action"]
        check_arguments(self, ProbabilisticTensorDictModule.__init__, in_keys, out_keys, **options)
        sampler = Sampler(in_keys, out_keys, **options)
        super().__init__(module, sampler, spec=as_composite(spec, sampler.dist_sample_keys[0]))
        if safe:
            sampler.register_forward_hook(_Projection(self.spec, sampler.dist_sample_keys))


class ActorValueOperator(TensorDictSequential):
    """A trunk with a policy head and a value head. Calling it runs all three, the trunk once.

    Args:
        common_operator: the trunk, which writes features.
        policy_operator: an actor that reads them.
        value_operator: a critic that reads them.
    """

    def __init__(
        self,
        common_operator: TensorDictModuleBase,
        policy_operator: TensorDictModuleBase,
        value_operator: TensorDictModuleBase,
    ) -> None:
        super().__init__(common_operator, policy_operator, value_operator)

    def get_policy_operator(self) -> TensorDictSequential:
        """The trunk and the policy head, on the same weights."""
        head = self.get_policy_head()
        parts = head.module if isinstance(head, ProbabilisticTensorDictSequential) else [head]
        return _sequence(self.module[0], *parts, spec=getattr(head, "spec", None))

    def get_value_operator(self) -> TensorDictSequential:
        """The trunk and the value head, on the same weights."""
        return TensorDictSequential(self.module[0], self.get_value_head())

    def get_policy_head(self) -> Any:
        return self.module[1]

    def get_value_head(self) -> Any:
        return self.module[2]

    def __getitem__(self, index: int | slice) -> Any:
        return TensorDictSequential(*self.module[index]) if isinstance(index, slice) else self.module[index]


class _Projection:
    """A forward hook that moves a module's outputs to the nearest values in their specs."""

    def __init__(self, spec: Composite | None, keys: Sequence[Key]) -> None:
        self.specs = {key: spec[key] for key in keys if spec is not None and key in spec}
        self.keys = list(keys)
        if not self.specs:
            raise UsageError(f"safe=True needs a spec for one of {self.keys}. Pass spec=env.action_spec.")

    def __call__(self, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, TensorDictBase):
            return output.update({key: self._project(key, output.get(key)) for key in self.specs})
        if isinstance(output, Tensor):
            return self._project(self.keys[0], output)
        return (*map(self._project, self.keys, output), *output[len(self.keys) :])

    def _project(self, key: Key, value: Tensor) -> Tensor:
        if key not in self.specs:
            return value
        if self.specs[key].device != value.device:
            self.specs[key] = self.specs[key].to(value.device)
        return self.specs[key].project(value)


def _sequence(*modules: Any, spec: Composite | None) -> TensorDictSequential:
    if modules and isinstance(modules[-1], ProbabilisticTensorDictModule):
        return StochasticPolicy(*modules, spec=spec)
    sequence = TensorDictSequential(*modules)
    sequence.spec = spec
    return sequence
