"""Running an actor, or layers on its features, on NumPy arrays and without gradients."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from canter.capturing import capture
from canter.core.arrays import to_host
from canter.core.record import Record, next_key, to_tensor
from canter.modules.kernels.layers import why_not_fusable
from canter.modules.kernels.mlp import FusedMLP
from canter.training.rows import Rows


class Forward:
    """`layers` on the actor's features and the entries `further`: as kernels if that is all one plain MLP."""

    def __init__(
        self, actor: Any, layers: nn.Module, further: Sequence[str] = (), captured: bool = False
    ) -> None:
        self._actor, self._layers, self._further = actor, layers, further
        self._keys, self._device = [*actor._input_keys, *further], next(layers.parameters()).device
        self._kernels = None if actor._trunk() or why_not_fusable(layers) else FusedMLP(layers, pinned=True)
        self._in_torch = capture(self._call) if captured and self._device.type == "cpu" else self._call

    def begin(self) -> contextlib.AbstractContextManager[None]:
        """The context of a series of calls, in which no weight is replaced, and any dropout and batch norm are off."""
        if self._kernels:
            self._kernels.follow()
        return contextlib.nullcontext() if self._kernels else evaluating(self._actor)

    def __call__(self, step: Record) -> tuple[np.ndarray, Record]:
        """The output, which the next call may overwrite, and what a memory carries on."""
        if not self._kernels:
            output, carried = self._in_torch({key: step[key] for key in self._keys})
            return to_host(output), {key: to_host(state) for key, state in carried.items()}
        if self._further:
            return self._kernels.forward(np.concatenate([step[key] for key in self._keys], 1)), {}
        return self._kernels.forward(step["observation"]), {}

    def over(self, batch: Record, following: np.ndarray | None = None) -> np.ndarray:
        """`[rows, outputs]` for every step of a batch, or for what followed the steps that `following` marks."""
        rows = Rows(batch, {key: key if following is None else next_key(key) for key in self._keys})
        chosen = np.arange(rows.count) if following is None else np.flatnonzero(following)
        with self.begin():
            return np.concatenate([self(chunk)[0].copy() for chunk in rows.chunks(chosen)])

    @torch.no_grad()
    def _call(self, arrays: Record) -> tuple[torch.Tensor, Record]:
        step = {key: to_tensor(array).to(self._device) for key, array in arrays.items()}
        encoded, carried = self._actor._encode(step)
        further = [step[key] for key in self._further]
        return self._layers(torch.cat([encoded, *further], -1) if further else encoded), carried


class Acting:
    """The flat policy that explores with an actor."""

    def __init__(self, actor: Any, rng: np.random.Generator, captured: bool = False) -> None:
        self._forward, self._draw, self._rng = Forward(actor, actor.head, (), captured), actor.head._draw, rng
        self._options: dict[str, Any] = {}

    def begin(self, options: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """The context of one batch. `options` go to the head."""
        self._options = options
        return self._forward.begin()

    def __call__(self, step: Record) -> Record:
        output, carried = self._forward(step)
        drawn = self._draw(output, step, self._rng, **self._options)
        return drawn | carried if carried else drawn


@contextlib.contextmanager
def evaluating(actor: Any) -> Iterator[None]:
    """Within the block, the actor's torso is in evaluation mode."""
    if switches := actor.torso and actor.torso.training:
        actor.torso.eval()
    yield
    if switches:
        actor.torso.train()
