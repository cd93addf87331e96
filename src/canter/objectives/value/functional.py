"""Return and advantage estimators as pure functions.

All arrays have one shape, usually [*batch, T, 1], with time at `time_dim`. They are tensors or NumPy arrays,
and the results are of the same kind. `gamma` and `lmbda` are numbers, or arrays that give each step its own.

`terminated` stops bootstrapping, whatever the next value holds. `done`, `terminated` and the last step stop
traces. Without `terminated`, every `done` counts as one. Below, V' is the next value, or 0 where terminated.
"""

from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Array
from canter.core.scan import backward_scan, last_step
from canter.objectives.shapes import ShapeError
from canter.objectives.value.operands import operands

__all__ = [
    "generalized_advantage_estimate",
    "reward2go",
    "td0_return_estimate",
    "td1_return_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_return_estimate",
    "vtrace_advantage_estimate",
]


def generalized_advantage_estimate(
    gamma: Array | float,
    lmbda: Array | float,
    state_value: Array,
    next_state_value: Array,
    reward: Array,
    done: Array,
    terminated: Array | None = None,
    *,
    time_dim: int = -2,
) -> tuple[Array, Array]:
    """The advantage A[t] = r + γV' − V + γλ A[t+1], and the value target A + V (Schulman et al., 2016).

    The arrays are tensors or NumPy's, of one shape: usually `[*batch, time, 1]`. `terminated`, by default
    `done`, stops bootstrapping. Either flag stops the trace.
    """
    (value, next_value, reward, done, terminated, gamma, lmbda), restore = operands(
        {"state_value": state_value, "next_state_value": next_state_value, "reward": reward},
        _flags(done, terminated),
        {"gamma": gamma, "lmbda": lmbda},
    )
    error = _bootstrap(reward, gamma, next_value, terminated)
    error -= value
    advantage = backward_scan(error, gamma * lmbda, done | terminated, _axis(time_dim, reward))
    return restore(advantage), restore(advantage + value)


def td0_return_estimate(
    gamma: Array | float,
    next_state_value: Array,
    reward: Array,
    terminated: Array | None = None,
    *,
    done: Array | None = None,
) -> Array:
    """The one-step return r + γV', or r where `terminated` (failing that, `done`) is true.

    The arrays are tensors or NumPy's, of one shape: usually `[*batch, time, 1]`.
    """
    if terminated is None and done is None:
        raise UsageError("td0_return_estimate needs `terminated`, to know where not to bootstrap.")
    (next_value, reward, terminated, gamma), restore = operands(
        {"next_state_value": next_state_value, "reward": reward},
        {"done": done} if terminated is None else {"terminated": terminated},
        {"gamma": gamma},
    )
    return restore(_bootstrap(reward, gamma, next_value, terminated))


def td1_return_estimate(
    gamma: Array | float,
    next_state_value: Array,
    reward: Array,
    done: Array,
    terminated: Array | None = None,
    *,
    time_dim: int = -2,
) -> Array:
    """The discounted return G[t] = r + γ G[t+1], which is r + γV' where a trace stops.

    The arrays are tensors or NumPy's, of one shape: usually `[*batch, time, 1]`. `terminated`, by default
    `done`, stops bootstrapping. Either flag stops the trace.
    """
    (next_value, reward, done, terminated, gamma), restore = operands(
        {"next_state_value": next_state_value, "reward": reward}, _flags(done, terminated), {"gamma": gamma}
    )
    one_step = _bootstrap(reward, gamma, next_value, terminated)
    return restore(backward_scan(reward, gamma, done | terminated, _axis(time_dim, reward), one_step))


def td_lambda_return_estimate(
    gamma: Array | float,
    lmbda: Array | float,
    next_state_value: Array,
    reward: Array,
    done: Array,
    terminated: Array | None = None,
    *,
    time_dim: int = -2,
) -> Array:
    """The λ-return G[t] = r + γ((1 − λ)V' + λ G[t+1]), or r + γV' where a trace stops (Sutton, 1988).

    The arrays are tensors or NumPy's, of one shape: usually `[*batch, time, 1]`. `terminated`, by default
    `done`, stops bootstrapping. Either flag stops the trace.
    """
    (next_value, reward, done, terminated, gamma, lmbda), restore = operands(
        {"next_state_value": next_state_value, "reward": reward},
        _flags(done, terminated),
        {"gamma": gamma, "lmbda": lmbda},
    )
    one_step = _bootstrap(reward, gamma, next_value, terminated)
    partial = _bootstrap(reward, gamma * (1 - lmbda), next_value, terminated)
    axis = _axis(time_dim, reward)
    return restore(backward_scan(partial, gamma * lmbda, done | terminated, axis, one_step))


def vtrace_advantage_estimate(
    gamma: Array | float,
    log_pi: Array,
    log_mu: Array,
    state_value: Array,
    next_state_value: Array,
    reward: Array,
    done: Array,
    terminated: Array | None = None,
    rho_thresh: Array | float = 1.0,
    c_thresh: Array | float = 1.0,
    time_dim: int = -2,
) -> tuple[Array, Array]:
    """The advantage ρ(r + γ v[t+1] − V) and the target v, for actions drawn from μ (Espeholt et al., 2018).

    v[t] − V = ρ(r + γV' − V) + γc (v − V)[t+1], where ρ and c are π/μ clipped at their thresholds.
    Where a trace stops, V' stands in for v[t+1].
    """
    values = {"state_value": state_value, "next_state_value": next_state_value, "reward": reward}
    (value, next_value, reward, log_pi, log_mu, done, terminated, gamma, rho_max, c_max), restore = operands(
        {**values, "log_pi": log_pi, "log_mu": log_mu},
        _flags(done, terminated),
        {"gamma": gamma, "rho_thresh": rho_thresh, "c_thresh": c_thresh},
    )
    library: Any = np if isinstance(reward, np.ndarray) else torch
    axis, stop = _axis(time_dim, reward), done | terminated
    ratio = library.exp((log_pi - log_mu).clip(max=80))  # Finite in float32, and so is its gradient.
    rho, c = ratio.clip(max=rho_max), ratio.clip(max=c_max)
    error = rho * (_bootstrap(reward, gamma, next_value, terminated) - value)
    target = value + backward_scan(error, gamma * c, stop, axis)
    next_target = library.where(stop | last_step(stop, axis), next_value, library.roll(target, -1, axis))
    return restore(rho * (_bootstrap(reward, gamma, next_target, terminated) - value)), restore(target)


def reward2go(reward: Array, done: Array, gamma: Array | float, *, time_dim: int = -2) -> Array:
    """The discounted sum of the rewards left in each episode: G[t] = r + γ G[t+1].

    The arrays are tensors or NumPy's, of one shape: usually `[*batch, time, 1]`. Nothing is bootstrapped.
    """
    (reward, done, gamma), restore = operands({"reward": reward}, {"done": done}, {"gamma": gamma})
    return restore(backward_scan(reward, gamma, done, _axis(time_dim, reward)))


vec_generalized_advantage_estimate = generalized_advantage_estimate
"""Another name for `generalized_advantage_estimate`."""
vec_td1_return_estimate = td1_return_estimate
"""Another name for `td1_return_estimate`."""
vec_td_lambda_return_estimate = td_lambda_return_estimate
"""Another name for `td_lambda_return_estimate`."""


def _flags(done: Array, terminated: Array | None) -> dict[str, Array]:
    return {"done": done, "terminated": done if terminated is None else terminated}


def _axis(time_dim: int, reward: Array) -> int:
    if not -reward.ndim <= time_dim < reward.ndim:
        raise ShapeError(
            f"reward has shape {list(reward.shape)}, so time cannot be its dimension {time_dim}. "
            "Give the arrays the shape [*batch, time, 1], or pass time_dim."
        )
    return time_dim


def _bootstrap(reward: Array, discount: Array | float, next_value: Array, terminated: Array) -> Array:
    """r + γV'. It selects, since 0 times a terminal state's NaN or infinite value would be NaN."""
    if not isinstance(reward, np.ndarray):
        return reward + discount * torch.where(terminated, 0, next_value)
    result = np.empty(reward.shape, reward.dtype)
    discount = discount if isinstance(discount, float) else discount.ravel()
    _bootstrap_flat(reward.ravel(), discount, next_value.ravel(), terminated.ravel(), result.ravel())
    return result


@kernel
def _bootstrap_flat(reward: Any, discount: Any, next_value: Any, terminated: Any, result: Any) -> None:
    real = result.dtype.type
    for i in range(len(result)):
        factor = real(discount) if isinstance(discount, float) else discount[i]
        future = factor * next_value[i]
        result[i] = reward[i] + (real(0) if terminated[i] else future)
