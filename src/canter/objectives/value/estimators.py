"""The estimators as modules, which run a value network on a batch and write their results into it."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter.capturing import is_traced
from canter.core.errors import UsageError, checks_arguments
from canter.core.record import Key, next_key
from canter.objectives.keys import MASK_KEY, TRANSITION_KEYS, KeyedModule
from canter.objectives.recurrence import state_keys
from canter.objectives.shapes import per_row, spread
from canter.objectives.stages import checked
from canter.objectives.statistics import log_prob, standardized
from canter.objectives.step import Step, read, steps_of
from canter.objectives.value import functional

_DEVIATION_FLOOR = 1e-4


class ValueEstimator(KeyedModule):
    """Writes "advantage" and "value_target", and both steps' "state_value", all of shape [*batch, 1].

    With `value_network=None`, the values are read from the batch. Time is `time_dim`, or the dimension named
    "time", or the batch's last. `shifted` takes each next value from the following step, and runs the network
    on a next observation only where a trace stops. `differentiable` keeps the gradient of the current value.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        "advantage": "advantage",
        "value_target": "value_target",
        "value": "state_value",
        "steps_to_next_obs": "steps_to_next_obs",
        **TRANSITION_KEYS,
    }
    gamma: Tensor | float

    @checks_arguments
    def __init__(
        self,
        *,
        gamma: Tensor | float,
        value_network: nn.Module | None,
        shifted: bool = False,
        differentiable: bool = False,
        time_dim: int | None = None,
        advantage_key: Key | None = None,
        value_target_key: Key | None = None,
        value_key: Key | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.value_network: Any = None if value_network is None else checked(value_network, "value_network")
        self.shifted, self.differentiable, self.time_dim = shifted, differentiable, time_dim
        self._set_factor("gamma", gamma, device)
        self.set_keys(advantage=advantage_key, value_target=value_target_key, value=value_key)

    @property
    def in_keys(self) -> list[Key]:
        keys = self.tensor_keys
        inputs = [keys.value] if self.value_network is None else list(self.value_network.in_keys)
        return [*inputs, *map(next_key, [keys.reward, keys.done, keys.terminated, *inputs])]

    @property
    def out_keys(self) -> list[Key]:
        return [self.tensor_keys.advantage, self.tensor_keys.value_target]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        with torch.set_grad_enabled(self.differentiable and torch.is_grad_enabled()):
            value, next_value = self._values(batch)
            advantage, target = self._estimate(batch, value, next_value)
        batch.set(keys.value, value).set(next_key(keys.value), next_value)
        return batch.set(keys.advantage, advantage).set(keys.value_target, target)

    def _estimate(self, batch: TensorDictBase, value: Tensor, next_value: Tensor) -> tuple[Tensor, Tensor]:
        """The advantage and the value target, given the values."""
        target = self.value_estimate(batch, next_value=next_value)
        return target - per_row(value, target.shape, "The state value"), target

    def value_estimate(self, batch: TensorDictBase, *, next_value: Tensor | None = None) -> Tensor:
        """The value target alone. Nothing is written to the batch."""
        with torch.no_grad():
            value, computed = self._values(batch)
            return self._estimate(batch, value, computed if next_value is None else next_value)[1]

    def _values(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        key = self.tensor_keys.value
        if self.value_network is None:
            return read(batch, key), read(batch, next_key(key))
        now, following = steps_of(batch)
        value = now.output(self.value_network, key)
        with torch.no_grad():
            can_shift = self.shifted and batch.get(self.tensor_keys.steps_to_next_obs, None) is None
            # Picking rows gives shapes that depend on data, and takes sequences apart.
            if not can_shift or is_traced() or state_keys(self.value_network):
                return value, following.output(self.value_network, key)
            trace = self._trace(batch)
            stops = (trace["done"] | trace["terminated"]).reshape((*batch.shape, -1)).any(-1)
            stops.select(trace["time_dim"], -1).fill_(True)
            next_value = value.roll(-1, trace["time_dim"])
            next_value[stops] = Step(following.data[stops]).output(self.value_network, key)
            return value, next_value

    def _outcome(self, batch: TensorDictBase) -> dict[str, Any]:
        keys = self.tensor_keys
        terminated = batch.get(next_key(keys.terminated), None)
        if terminated is None:
            terminated = read(batch, next_key(keys.done))
        return {"reward": read(batch, next_key(keys.reward)), "terminated": terminated}

    def _trace(self, batch: TensorDictBase) -> dict[str, Any]:
        """The arguments that all functions which run along time take."""
        name, keys = type(self).__name__, self.tensor_keys
        if batch.get(keys.steps_to_next_obs, None) is not None:
            raise UsageError(
                f"The batch holds n-step returns ({keys.steps_to_next_obs!r}), whose rewards {name} would "
                "count several times. Use TD(0) with them, or leave out MultiStep."
            )
        time_dim = self.time_dim
        if time_dim is None:
            time_dim = batch.names.index("time") if "time" in batch.names else -1
        if not -batch.ndim <= time_dim < batch.ndim:
            raise UsageError(
                f"{name} needs time as dimension {time_dim} of the batch, whose batch size is "
                f"{list(batch.shape)}. Give the TensorDict a batch size such as [envs, time]."
            )
        done, time_dim = read(batch, next_key(keys.done)), time_dim % batch.ndim
        if (mask := _mask(batch, done)) is not None:  # An unfinished trajectory has no `done` of its own.
            done = done.bool() | ~mask.roll(-1, time_dim)
        return {**self._outcome(batch), "done": done, "time_dim": time_dim}

    def _set_factor(self, name: str, factor: Tensor | float, device: torch.device | str | None) -> None:
        if isinstance(factor, nn.Parameter):
            self.register_parameter(name, factor)
        elif isinstance(factor, Tensor):
            self.register_buffer(name, factor.to(device))
        elif 0 <= factor <= 1:
            setattr(self, name, float(factor))
        else:
            raise UsageError(f"{name} must be between 0 and 1, not {factor}.")


class TD0Estimator(ValueEstimator):
    """The one-step target r + γⁿV', where n is the batch's "steps_to_next_obs", or 1 without it.

    Called on a batch, it writes "advantage", "value_target" and both steps' "state_value", each
    `[*batch, 1]`.

    Args:
        gamma: the discount γ.
        value_network: writes "state_value". With None, the values are read from the batch.
        shifted: take each next value from the following step, and run the network on a next observation only
            where a trace stops.
        differentiable: keep the gradient of the current value.
        time_dim: by default the dimension named "time", or else the batch's last.
    """

    def value_estimate(self, batch: TensorDictBase, *, next_value: Tensor | None = None) -> Tensor:
        next_value = self._values(batch)[1] if next_value is None else next_value
        outcome, gamma = self._outcome(batch), self.gamma
        steps = batch.get(self.tensor_keys.steps_to_next_obs, None)
        if steps is not None:
            gamma = gamma ** spread(steps, outcome["reward"].shape, "steps_to_next_obs").to(next_value.dtype)
        return functional.td0_return_estimate(gamma, next_value, **outcome)


class TD1Estimator(ValueEstimator):
    """The discounted return, bootstrapped where an episode or the batch is cut short.

    Called on a batch, it writes "advantage", "value_target" and both steps' "state_value", each
    `[*batch, 1]`. It takes the arguments of `TD0Estimator`.
    """

    def value_estimate(self, batch: TensorDictBase, *, next_value: Tensor | None = None) -> Tensor:
        next_value = self._values(batch)[1] if next_value is None else next_value
        return functional.td1_return_estimate(self.gamma, next_value, **self._trace(batch))


class TDLambdaEstimator(ValueEstimator):
    """The λ-return (Sutton, 1988): G = r + γ((1 − λ)V' + λG'), which stops at each episode's end.

    Called on a batch, it writes "advantage", "value_target" and both steps' "state_value", each
    `[*batch, 1]`.

    Args:
        lmbda: λ, from 0 for one-step targets to 1 for whole returns.
        **options: `gamma` and `value_network`, which are needed, and the others of `TD0Estimator`.
    """

    lmbda: Tensor | float

    def __init__(self, *, lmbda: Tensor | float, **options: Any) -> None:
        super().__init__(**options)
        self._set_factor("lmbda", lmbda, options.get("device"))

    def value_estimate(self, batch: TensorDictBase, *, next_value: Tensor | None = None) -> Tensor:
        next_value = self._values(batch)[1] if next_value is None else next_value
        return functional.td_lambda_return_estimate(self.gamma, self.lmbda, next_value, **self._trace(batch))


class GAE(ValueEstimator):
    """Generalised advantage estimation (Schulman et al., 2016): A = r + γV' − V + γλA', and the target A + V.

    Called on a batch, it writes "advantage", "value_target" and both steps' "state_value", each
    `[*batch, 1]`.

    Args:
        lmbda: λ, from 0 for one-step targets to 1 for whole returns.
        average_gae: standardise the advantage.
        **options: `gamma` and `value_network`, which are needed, and the others of `TD0Estimator`.
    """

    lmbda: Tensor | float

    def __init__(self, *, lmbda: Tensor | float, average_gae: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._set_factor("lmbda", lmbda, options.get("device"))
        self.average_gae = average_gae

    def _estimate(self, batch: TensorDictBase, value: Tensor, next_value: Tensor) -> tuple[Tensor, Tensor]:
        advantage, target = functional.generalized_advantage_estimate(
            self.gamma, self.lmbda, value, next_value, **self._trace(batch)
        )
        return _standardized(advantage, batch) if self.average_gae else advantage, target


class VTrace(ValueEstimator):
    """V-trace (Espeholt et al., 2018), for actions that an older policy drew.

    Called on a batch, it writes "advantage", "value_target" and both steps' "state_value", each
    `[*batch, 1]`.

    Args:
        actor_network: the current policy π. The older one, μ, wrote the batch's "action_log_prob".
        rho_thresh: the limit of π/μ in each step's error.
        c_thresh: its limit in the trace.
        average_adv: standardise the advantage.
        **options: `gamma` and `value_network`, which are needed, and the others of `TD0Estimator`.
    """

    default_keys: ClassVar[dict[str, Key]] = {
        **ValueEstimator.default_keys,
        "action": "action",
        "sample_log_prob": "action_log_prob",
    }

    def __init__(
        self,
        *,
        actor_network: nn.Module,
        rho_thresh: Tensor | float = 1.0,
        c_thresh: Tensor | float = 1.0,
        average_adv: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.actor_network: Any = checked(actor_network, "actor_network")
        self.rho_thresh, self.c_thresh, self.average_adv = rho_thresh, c_thresh, average_adv

    @property
    def in_keys(self) -> list[Key]:
        keys = self.tensor_keys
        inputs = [*super().in_keys, *self.actor_network.in_keys, keys.action, keys.sample_log_prob]
        return list(dict.fromkeys(inputs))

    def _estimate(self, batch: TensorDictBase, value: Tensor, next_value: Tensor) -> tuple[Tensor, Tensor]:
        keys, rows = self.tensor_keys, value.shape[:-1]
        with torch.no_grad():
            policy = Step(batch).distribution(self.actor_network)
            log_pi = log_prob(policy, read(batch, keys.action), rows).unsqueeze(-1)
        log_mu = per_row(read(batch, keys.sample_log_prob), rows, "The stored log-probability").unsqueeze(-1)
        limits: dict[str, Any] = {"rho_thresh": self.rho_thresh, "c_thresh": self.c_thresh}
        advantage, target = functional.vtrace_advantage_estimate(
            self.gamma, log_pi, log_mu.detach(), value, next_value, **limits, **self._trace(batch)
        )
        return _standardized(advantage, batch) if self.average_adv else advantage, target


def _mask(batch: TensorDictBase, like: Tensor) -> Tensor | None:
    """The steps that are not padding, shaped to broadcast to `like`."""
    mask = batch.get(MASK_KEY, None)
    return None if mask is None else spread(mask, like.shape, "The mask of padding")


def _standardized(advantage: Tensor, batch: TensorDictBase) -> Tensor:
    return standardized(advantage, _DEVIATION_FLOOR, mask=_mask(batch, advantage))
