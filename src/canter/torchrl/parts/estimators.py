"""Value estimators, with TorchRL's further keywords and its meaning of `differentiable`."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.objectives import ValueEstimators, value
from canter.objectives.step import steps_of
from canter.objectives.value.estimators import ValueEstimator
from canter.torchrl.parts.keywords import Keywords

__all__ = [
    "GAE",
    "TD0Estimator",
    "TD1Estimator",
    "TDLambdaEstimator",
    "VTrace",
    "ValueEstimatorBase",
    "default_value_kwargs",
]


class ValueEstimatorBase(Keywords, ValueEstimator):
    """With `differentiable`, gradients reach the current observations and the rewards, but not the critic's weights."""

    _no_effect: ClassVar[Any] = (
        "vectorized deactivate_vmap value_chunk_size num_chunks value_chunk_dim shifted_budget"
    ).split()
    _fixed: ClassVar[Any] = {"skip_existing": False, "auto_reset_env": False, "average_rewards": False}

    def _values(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        network, key = self.value_network, self.tensor_keys.value
        if network is None or not (self.differentiable and torch.is_grad_enabled()):
            return super()._values(batch)
        now, following = steps_of(batch)
        with TensorDict.from_module(network).detach().to_module(network):
            current = now.output(network, key)
            with torch.no_grad():
                return current, following.output(network, key)


class GAE(ValueEstimatorBase, value.GAE):
    pass


class VTrace(ValueEstimatorBase, value.VTrace):
    pass


class TD0Estimator(ValueEstimatorBase, value.TD0Estimator):
    pass


class TD1Estimator(ValueEstimatorBase, value.TD1Estimator):
    pass


class TDLambdaEstimator(ValueEstimatorBase, value.TDLambdaEstimator):
    pass


def default_value_kwargs(value_type: ValueEstimators) -> dict[str, Any]:
    has_trace = value_type in (ValueEstimators.GAE, ValueEstimators.TDLambda)
    return {"gamma": 0.99, **({"lmbda": 0.95} if has_trace else {}), "differentiable": True}
