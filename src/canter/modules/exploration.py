"""ε-greedy exploration, and the falling schedule that all exploration modules share."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor

from canter.capturing import is_traced
from canter.core.errors import UsageError
from canter.core.policy import RandomPolicy as RandomPolicy
from canter.core.record import Key, as_key, key_parts
from canter.core.specs import Categorical, OneHot
from canter.core.specs.base import Device
from canter.modules.categorical import legal_or_all, one_hot
from canter.modules.entries import Spec, read, spec_at


class Annealed(TensorDictModuleBase):
    """Holds the buffer called `_level`, which `step` moves in a straight line from its start to its end."""

    _level = "eps"
    _rounding: Tensor

    def __init__(
        self, spec: Spec | None, start: float, end: float, frames: int, action_key: Key, device: Device
    ) -> None:
        super().__init__()
        name = self._level
        if not 0 <= end <= start < math.inf:
            raise UsageError(f"{name} falls, so 0 ≤ {name}_end ≤ {name}_init: got {end} and {start}.")
        if frames < 1:
            raise UsageError(f"annealing_num_steps must be at least 1, not {frames}.")
        self.annealing_num_steps = frames
        self.action_key = as_key(action_key)
        self.in_keys, self.out_keys = [self.action_key], [self.action_key]
        self.spec: Any = None if spec is None else spec_at(spec, self.action_key)
        for key, value in {f"{name}_init": start, f"{name}_end": end, name: start, "_rounding": 0}.items():
            self.register_buffer(key, torch.tensor(float(value), device=device))

    def step(self, frames: int = 1) -> None:
        """Move the schedule on by this many frames. Nothing else moves it."""
        if frames < 0:
            raise UsageError(f"A schedule cannot go back: frames is {frames}.")
        level, start, end = (getattr(self, self._level + suffix) for suffix in ("", "_init", "_end"))
        # Python's floats are quicker, but a recording must stay in torch.
        ways: Any = (Tensor.double, torch.maximum) if is_traced() else (Tensor.item, max)
        wide, larger = ways
        fall = (wide(start) - wide(end)) * int(frames) / self.annealing_num_steps
        # One frame of a long schedule is finer than float32, so what rounding drops is carried on.
        exact = larger(wide(end), wide(level) + wide(self._rounding) - fall)
        level.fill_(exact)
        self._rounding.fill_(exact - wide(level))

    @staticmethod
    def _is_exploring() -> bool:
        mode = interaction_type()
        return mode is None or mode is InteractionType.RANDOM

    def _rows(self, data: TensorDictBase) -> torch.Size:
        """The batch size of the action's group, which counts the agents if there are several."""
        group = key_parts(self.action_key)[:-1]
        return (data.get(group) if group else data).batch_size


class EGreedyModule(Annealed):
    """Replaces each row's action, with probability `eps`, by a uniform draw from `spec`.

    It acts when the exploration type is random or unset. Only `step(frames)` moves `eps`.

    Args:
        spec: that of the action.
        eps_init: the first `eps`.
        eps_end: the last one.
        annealing_num_steps: the frames over which it falls, in a straight line.
        action_mask_key: a boolean entry `[..., n]`; only the actions that it allows are drawn.
    """

    eps: Tensor

    def __init__(
        self,
        spec: Spec,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        *,
        action_key: Key = "action",
        action_mask_key: Key | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            spec_at(spec, action_key), eps_init, eps_end, annealing_num_steps, action_key, device
        )
        if eps_init > 1:
            raise UsageError(f"eps_init is a probability, so it cannot be {eps_init}.")
        self.action_mask_key = None if action_mask_key is None else as_key(action_mask_key)
        if self.action_mask_key is not None:
            if not isinstance(self.spec, Categorical | OneHot):
                raise UsageError(f"An action mask needs a Categorical or OneHot spec, not {self.spec}.")
            self.in_keys.append(self.action_mask_key)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._is_exploring():
            return tensordict
        action, rows = read(tensordict, self.action_key, self), self._rows(tensordict)
        explores = torch.rand((*rows, *[1] * (action.ndim - len(rows))), device=action.device) < self.eps
        return tensordict.set(self.action_key, torch.where(explores, self._draw(tensordict, action), action))

    def _draw(self, data: TensorDictBase, action: Tensor) -> Tensor:
        spec = self.spec
        if not isinstance(spec, Categorical | OneHot):
            extra = action.ndim - spec.ndim
            if extra < 0 or action.shape[extra:] != spec.shape:
                raise UsageError(f"An action of shape {tuple(action.shape)} does not fit {spec}.")
            return spec.rand(action.shape[:extra]).to(action)
        is_one_hot = isinstance(spec, OneHot)
        shape = action.shape[:-1] if is_one_hot else action.shape
        if (is_one_hot and action.shape[-1:] != (spec.n,)) or self._has_extra_dims(shape, data):
            raise UsageError(
                f"An action of shape {tuple(action.shape)} does not fit {spec}. "
                "Give the actor and EGreedyModule the same spec."
            )
        if self.action_mask_key is None:
            index = torch.randint(spec.n, shape, device=action.device)
        else:
            mask = read(data, self.action_mask_key, self)
            if shape[-1:] == (1,) and mask.ndim == len(shape):
                mask = mask.unsqueeze(-2)
            choices = torch.Size((*shape, spec.n))
            lots = torch.rand(choices, device=action.device)
            index = torch.where(legal_or_all(mask, choices), lots, -1.0).argmax(-1)
        return (one_hot(index, spec.n) if is_one_hot else index).to(action.dtype)

    def _has_extra_dims(self, shape: torch.Size, data: TensorDictBase) -> bool:
        """Whether a row has choices that the spec lacks, as when one-hot actions meet an index spec."""
        rows = self._rows(data)
        in_row, in_spec = shape[len(rows) :], self.spec.shape[: -1 if isinstance(self.spec, OneHot) else None]
        return bool(rows) and in_row.numel() > 1 and in_spec[-len(in_row) :] != in_row
