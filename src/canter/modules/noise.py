"""Exploration for continuous actions, by noise that shrinks as frames go by."""

import math
import warnings
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter.core.errors import UsageError
from canter.core.record import Key, as_key, key_parts
from canter.core.specs import Bounded
from canter.core.specs.base import Device
from canter.modules.entries import Spec, flag_like, read, without_repeats
from canter.modules.exploration import Annealed


class _Additive(Annealed):
    """Adds noise to a continuous action and clips the sum to the spec's bounds."""

    _low: Tensor | None
    _high: Tensor | None

    def __init__(
        self, spec: Spec | None, start: float, end: float, frames: int, action_key: Key, device: Device
    ) -> None:
        super().__init__(spec, start, end, frames, action_key, device)
        if self.spec is not None and not self.spec.dtype.is_floating_point:
            raise UsageError(f"{type(self).__name__} cannot add noise to {self.spec}. Use EGreedyModule.")
        for name in "low", "high":
            bound = without_repeats(getattr(self.spec, name)) if isinstance(self.spec, Bounded) else None
            self.register_buffer(f"_{name}", bound if bound is None else bound.to(device), persistent=False)

    def _clipped(self, action: Tensor) -> Tensor:
        if self._low is None or self._high is None:
            return action
        return action.clamp(self._low.to(action), self._high.to(action))


class AdditiveGaussianModule(_Additive):
    """Adds sigma · N(mean, std²) to the action, and clips the sum to `spec`.

    It acts when the exploration type is random or unset. Only `step(frames)` moves `sigma`.

    Args:
        spec: that of the action. Only a `Bounded` one clips.
        sigma_init: the first `sigma`.
        sigma_end: the last one.
        annealing_num_steps: the frames over which it falls, in a straight line.
        safe: clip the action also when it is not exploring.
    """

    _level = "sigma"
    sigma: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        spec: Spec | None = None,
        sigma_init: float = 1.0,
        sigma_end: float = 0.1,
        annealing_num_steps: int = 1000,
        mean: float = 0.0,
        std: float = 1.0,
        *,
        action_key: Key = "action",
        safe: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__(spec, sigma_init, sigma_end, annealing_num_steps, action_key, device)
        self.safe = safe
        self.register_buffer("mean", torch.tensor(float(mean), device=device))
        self.register_buffer("std", torch.tensor(float(std), device=device))

    @property
    def eps(self) -> Tensor:
        """`sigma`, under the name that the other exploration modules use."""
        return self.sigma

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        is_exploring = self._is_exploring()
        if not (is_exploring or self.safe):
            return tensordict
        action = read(tensordict, self.action_key, self)
        if is_exploring:
            action = action.addcmul(self.sigma, self.mean.addcmul(self.std, torch.randn_like(action)))
        return tensordict.set(self.action_key, self._clipped(action))


class OrnsteinUhlenbeckProcessModule(_Additive):
    """Adds eps · x to the action, where x ← x + θ(μ − x)dt + σ√dt · N(0, 1) (Lillicrap et al. 2016).

    x travels in the TensorDict as "_ou_prev_noise", less `x0`, and "_ou_steps" counts the episode's steps. It
    acts when the exploration type is random or unset. Only `step(frames)` moves `eps`.

    Args:
        spec: that of the action.
        eps_init: the first `eps`.
        eps_end: the last one.
        annealing_num_steps: the frames over which it falls, in a straight line.
        x0: x at each episode's start, which `is_init_key` marks; by default 0.
        sigma_min: if given, σ falls to it over each episode's first `n_steps_annealing` steps.
        safe: clip the action to `spec`.
    """

    eps: Tensor
    x0: Tensor

    def __init__(
        self,
        spec: Spec | None,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        theta: float = 0.15,
        mu: float = 0.0,
        sigma: float = 0.2,
        dt: float = 0.01,
        x0: Any = None,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
        *,
        action_key: Key = "action",
        is_init_key: Key = "is_init",
        safe: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__(spec, eps_init, eps_end, annealing_num_steps, action_key, device)
        if dt <= 0 or n_steps_annealing < 1:
            raise UsageError(f"dt and n_steps_annealing must be positive, not {dt} and {n_steps_annealing}.")
        self.theta, self.mu, self.sigma, self.dt, self.safe = theta, mu, sigma, dt, safe
        self.sigma_min, self.n_steps_annealing = sigma_min, n_steps_annealing
        start = torch.as_tensor(0 if x0 is None else x0, dtype=self.eps.dtype, device=device)
        self.register_buffer("x0", start, persistent=False)
        self.is_init_key = as_key(is_init_key)
        # Noise for "action" keeps TorchRL's keys; that for any other action lies beside it.
        *group, name = key_parts(self.action_key)
        prefix = "_ou" if name == "action" else f"_ou_{name}"
        self._noise_key, self._steps_key = (
            as_key((*group, f"{prefix}_{x}")) for x in ("prev_noise", "steps")
        )
        self.in_keys.append(self.is_init_key)
        self.out_keys += [self._noise_key, self._steps_key]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        is_exploring = self._is_exploring()
        if not (is_exploring or self.safe):
            return tensordict
        action = read(tensordict, self.action_key, self)
        if is_exploring:
            action = action.addcmul(self.eps, self._advance(tensordict, action))
        return tensordict.set(self.action_key, self._clipped(action) if self.safe else action)

    def _advance(self, data: TensorDictBase, action: Tensor) -> Tensor:
        offset, steps, is_init = (
            data.get(key, None) for key in (self._noise_key, self._steps_key, self.is_init_key)
        )
        if is_init is None:
            warnings.warn(
                f"Without {self.is_init_key!r}, Ornstein-Uhlenbeck noise does not restart with each episode. "
                "Add env.append_transform(InitTracker()).",
                stacklevel=2,
            )
        if offset is None or steps is None:
            offset, steps = torch.zeros_like(action), action.new_zeros(self._rows(data), dtype=torch.int64)
        elif is_init is not None:
            offset = offset.masked_fill(flag_like(is_init, offset.shape), 0)
            steps = steps.masked_fill(flag_like(is_init, steps.shape), 0)
        shock = torch.randn_like(action)
        if self.sigma_min is not None:
            progress = (steps / self.n_steps_annealing).clamp(max=1)
            sigma = self.sigma + (self.sigma_min - self.sigma) * progress
            shock *= sigma.view((*steps.shape, *[1] * (action.ndim - steps.ndim)))
        scale = math.sqrt(self.dt) * (self.sigma if self.sigma_min is None else 1)
        pull, start = self.theta * self.dt, self.x0.to(action)
        noise = torch.add((offset + start) * (1 - pull) + pull * self.mu, shock, alpha=scale)
        data.set(self._noise_key, noise - start).set(self._steps_key, steps + 1)
        return noise
