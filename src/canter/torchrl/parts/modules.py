"""TensorDict modules under TorchRL's further names."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from tensordict.nn.distributions import Delta
from torch import nn

from canter import envs, modules
from canter.modules.actors import _Projection
from canter.modules.entries import Spec, as_composite
from canter.torchrl.parts.keywords import Keywords
from canter.torchrl.parts.specs import Composite, adopted

__all__ = [
    "Actor",
    "ActorCriticWrapper",
    "Delta",
    "GRUModule",
    "LSTMModule",
    "NormalParamExtractor",
    "ProbabilisticActor",
    "QValueActor",
    "SafeModule",
    "SafeSequential",
    "get_primers_from_module",
]


class _WithSpec:
    """Its `spec` is a `Composite` that projects in place."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.spec: Any = adopted(self.spec)


class Actor(_WithSpec, modules.Actor):
    pass


class ProbabilisticActor(_WithSpec, modules.ProbabilisticActor):
    pass


class QValueActor(_WithSpec, modules.QValueActor):
    pass


class SafeModule(TensorDictModule):
    """A TensorDict module with the `spec` of its outputs, onto which `safe` projects them."""

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Any,
        out_keys: Any,
        spec: Spec | None = None,
        safe: bool = False,
        inplace: bool | str = True,
    ) -> None:
        super().__init__(module, in_keys, out_keys, inplace=inplace)
        self.spec = Composite() if spec is None else adopted(as_composite(spec, self.out_keys[0]))
        self.safe = safe
        if safe:
            self.register_forward_hook(_Projection(self.spec, self.out_keys))


class SafeSequential(TensorDictSequential):
    """A sequence whose `spec` holds those of its modules."""

    @property
    def spec(self) -> Composite:
        joined = Composite()
        for module in self.module.children():
            if isinstance(spec := adopted(getattr(module, "spec", None)), Composite):
                joined.update(spec)
        return joined


class ActorCriticWrapper(SafeSequential):
    """A policy and then a critic, which share nothing."""

    def __init__(self, policy_operator: Any, value_operator: Any) -> None:
        super().__init__(policy_operator, value_operator)

    def get_policy_operator(self) -> Any:
        return self.module[0]

    def get_value_operator(self) -> Any:
        return self.module[1]

    get_policy_head, get_value_head = get_policy_operator, get_value_operator


class _InPython(Keywords):
    _no_effect: ClassVar[Any] = ("python_based", "recurrent_backend", "recurrent_recompute")
    _fixed: ClassVar[Any] = {"batch_first": True, "proj_size": 0, "bidirectional": False}

    def make_python_based(self) -> Self:
        """Nothing changes: a step is plain torch operations already, which export and compile."""
        return self

    make_cudnn_based = make_python_based


class LSTMModule(_InPython, modules.LSTMModule):
    pass


class GRUModule(_InPython, modules.GRUModule):
    pass


def get_primers_from_module(module: nn.Module, warn: bool = True) -> envs.Transform | None:
    """The transform by which an env carries the state of all the recurrent modules in `module`."""
    makers = filter(None, (getattr(each, "make_tensordict_primer", None) for each in module.modules()))
    primers = [make() for make in makers]
    if not primers and warn:
        warnings.warn("The module has no part that needs a primer.", stacklevel=2)
    return envs.Compose(*primers) if len(primers) > 1 else next(iter(primers), None)
