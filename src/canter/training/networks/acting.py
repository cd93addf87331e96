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
        self._kernels = None if actor._trunk() or why_not_fusable(layers) else FusedMLP(layers)
        self._in_torch = capture(self._call) if captured and self._device.type == "cpu" else self._call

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
        with evaluating(self._actor):
            return np.concatenate([self(chunk)[0].copy() for chunk in rows.chunks(chosen)])

    @torch.no_grad()
    def _call(self, arrays: Record) -> tuple[torch.Tensor, Record]:
        step = {key: to_tensor(array).to(self._device) for key, array in arrays.items()}
        encoded, carried = self._actor._encode(step)
        further = [step[key] for key in self._further]
        return self._layers(torch.cat([encoded, *further], -1) if further else encoded), carried


class Acting:
    """The flat policy that explores with an actor. `options` go to its head."""

    def __init__(self, actor: Any, rng: np.random.Generator, captured: bool = False) -> None:
        self._forward, self._draw, self._rng = Forward(actor, actor.head, (), captured), actor.head._draw, rng
        self.options: dict[str, Any] = {}

    def __call__(self, step: Record) -> Record:
        output, carried = self._forward(step)
        drawn = self._draw(output, step, self._rng, **self.options)
        return drawn | carried if carried else drawn


def evaluating(*actors: Any) -> contextlib.AbstractContextManager[None]:
    """Within the block, any dropout and batch norm of the actors' torsos are off."""
    torsos = [actor.torso for actor in actors if actor.torso and actor.torso.training]
    return _in_eval_mode(torsos) if torsos else contextlib.nullcontext()


@contextlib.contextmanager
def _in_eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.eval()
    yield
    for module in modules:
        module.train()
