"""Running an actor, or layers on its features, on NumPy arrays and without gradients."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from canter.core.arrays import to_host
from canter.core.record import Record, next_key, with_own_carried
from canter.core.transfers import download, upload

_UNCHANGED = contextlib.nullcontext()


class Outputs:
    """What `layers` make of the actor's features and the entries `further`, for a whole batch."""

    def __init__(self, actor: Any, layers: nn.Module, further: Sequence[str] = ()) -> None:
        self._actor, self._keys = actor, [*actor._input_keys, *further]

        def outputs(step: Record) -> Record:
            parts = [actor._encode(step)[0], *(step[key] for key in further)]
            return {"outputs": layers(torch.cat(parts, -1) if further else parts[0])}

        self._call = _on_arrays(outputs, actor)

    def __call__(self, batch: Record, following: np.ndarray | None = None) -> np.ndarray:
        """`[rows, outputs]` for every step of a batch, or for what followed the steps that `following` marks."""
        from canter.training.rows import ROWS_AT_ONCE, Rows

        rows = Rows(batch, {key: key if following is None else next_key(key) for key in self._keys})
        chosen = np.arange(rows.count) if following is None else np.flatnonzero(following)
        call, size = self._call, min(rows.count, ROWS_AT_ONCE)
        if not (hasattr(call, "padded") or self._actor._interface.has_images):
            size = rows.count  # On a device, each call waits.
        with evaluating(self._actor), torch.no_grad():
            chunks = (
                call.padded(each, size) if hasattr(call, "padded") else call(each)
                for each in rows.chunks(chosen, size)
            )
            return np.concatenate([chunk["outputs"].copy() for chunk in chunks])


class Acting:
    """The flat policy that explores with an actor. The head's draw is a pure function of noise from `rng`.

    Attributes:
        options: numbers that go to the head.
        call: takes `inputs` and the names of the options.
    """

    def __init__(self, actor: Any, rng: np.random.Generator) -> None:
        self.rng, self._actor, self._noise = rng, actor, actor.head._noise().items()
        self._keys, self._has_torso = [*actor._input_keys, "action_mask", "noise"], actor.torso is not None
        self.options: dict[str, Any] = {}

        @torch.no_grad()
        def draw(step: Record, *options: str) -> Record:
            encoded, carried = actor._encode(step)
            return (
                actor.head._draw(actor.head(encoded), step, **{key: step[key] for key in options}) | carried
            )

        self.call = _on_arrays(draw, actor)

    def begin(self, options: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """The context of one batch."""
        self.options = options
        return evaluating(self._actor) if self._has_torso else _UNCHANGED

    def __call__(self, step: Record) -> Record:
        rows = len(step[self._keys[0]])
        noise = {kind: getattr(self.rng, kind)((rows, count), np.float32) for kind, count in self._noise}
        return with_own_carried(self.call(self.inputs(step, noise), *self.options))

    def inputs(self, step: Record, noise: Record) -> Record:
        options: Record = {name: np.array(value, np.float32) for name, value in self.options.items()}
        return {key: step[key] for key in self._keys if key in step} | noise | options

    def noise(self, *leading: int) -> dict[Any, np.ndarray]:
        """Room for it, by the names of the generator's methods."""
        return {kind: np.zeros((*leading, count), np.float32) for kind, count in self._noise}

    def carried(self, rows: int) -> Record:
        """What the head's first draw starts from."""
        return {
            key: np.zeros((rows, count), np.float32) for key, count in self._actor.head._carried().items()
        }


def random_actions(rng: np.random.Generator, step: Record, interface: Any) -> Record:
    """Legal ones, all equally likely."""
    shape = len(step["done"]), interface.actions.size
    if interface.discrete:
        return {"action": (rng.random(shape) + step.get("action_mask", 0)).argmax(1)}
    return {"action": rng.uniform(-1, 1, shape).astype(np.float32)}


def _on_arrays(function: Callable[..., Record], actor: Any) -> Any:
    """Captured, unless convolutions or a GPU do the work."""
    from canter.capturing.pinned import OnArrays  # An agent that only acts needs no compiler.

    if (device := next(actor.parameters()).device).type == "cpu" and not actor._interface.has_images:
        return OnArrays(function, is_quiet=True)

    def plainly(arrays: Record, *constants: Any) -> Record:
        results = function(upload(arrays, device), *constants)
        if device.type == "cpu":
            return {key: to_host(each) for key, each in results.items()}
        return download(results)

    return plainly


@contextlib.contextmanager
def evaluating(actor: Any) -> Iterator[None]:
    """Within the block, the actor's torso is in evaluation mode."""
    if switches := actor.torso and actor.torso.training:
        actor.torso.eval()
    yield
    if switches:
        actor.torso.train()
