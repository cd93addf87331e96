"""Frame stacks."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.core import arrays, snapshot
from canter.core.errors import UsageError
from canter.core.record import Array, Key, Record, as_key, next_key
from canter.core.specs import Bounded, TensorSpec, Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.keys import live_key_pairs, require_keys, stored_key_pairs
from canter.envs.transforms.on_arrays import ArrayTransform


class CatFrames(ArrayTransform):
    """Joins the latest `N` frames of an episode along `dim`, the oldest first.

    On stored data, time is the dimension named so, or else the last batch dimension. The frames before an
    episode's first, or before the first that the data holds, are padding.

    Args:
        in_keys: by default `pixels`.
        padding: "same" repeats the first frame, "constant" fills with `padding_value`.
        done_key: the flag under `next` that ends an episode in stored data.
    """

    def __init__(
        self,
        N: int,
        dim: int,
        in_keys: Any = None,
        out_keys: Any = None,
        padding: str = "same",
        padding_value: float = 0,
        *,
        done_key: Key | None = None,
    ) -> None:
        super().__init__(in_keys or "pixels", out_keys)
        if N < 1:
            raise UsageError(f"N must be at least 1: got {N}.")
        if dim >= 0:
            raise UsageError(f"Count dim from the end, so that it suits any batch: got {dim}.")
        if padding not in ("same", "constant"):
            raise UsageError(f'padding must be "same" or "constant": got {padding!r}.')
        self.N, self.dim, self.padding, self.padding_value = N, dim, padding, padding_value
        self.done_key = as_key(done_key or "done")
        self._value_dims = -dim
        self._stacks: Record = {}  # Replaced at each step and never written to, so they can be handed out.

    def _attach(self, parent: EnvBase) -> None:
        self._pairs = list(live_key_pairs(self))
        require_keys(self, [source for source, _ in self._pairs], parent.observation_keys)
        super()._attach(parent)

    def apply_spec(self, spec: Any) -> TensorSpec:
        if not isinstance(spec, Bounded):
            return Unbounded(self._first_stack(spec.zero()).shape, dtype=spec.dtype)
        low, high = (torch.cat([end] * self.N, self.dim) for end in spec.space)
        padded_low, padded_high = (self._first_stack(end) for end in spec.space)
        return Bounded(low.minimum(padded_low), high.maximum(padded_high), dtype=spec.dtype)

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        fresh = env._reset_rows(mask, given, **options)
        for source, target in self._pairs:
            if mask.all() or target not in self._stacks:
                stack = self._first_stack(fresh[source])
            else:
                stack = arrays.copy(self._stacks[target])
                stack[mask] = self._first_stack(fresh[source][mask])
            fresh[target] = self._stacks[target] = stack
        return fresh

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        if not self._stacks:
            raise UsageError("CatFrames has no frames yet: reset the env before its first step.")
        outcome = env._step_rows(record)
        for source, target in self._pairs:
            outcome[target] = self._stacks[target] = self._pushed(self._stacks[target], outcome[source])
        return outcome

    def _first_stack(self, frame: Array) -> Array:
        filler = frame
        if self.padding == "constant":
            filler = arrays.zeros(frame.shape, frame)
            filler[...] = self.padding_value
        return arrays.concatenate([*[filler] * (self.N - 1), frame], self.dim)

    def _pushed(self, stack: Array, frame: Array) -> Array:
        newer = (..., slice(frame.shape[self.dim], None), *[slice(None)] * (-self.dim - 1))
        return arrays.concatenate([stack[newer], frame], self.dim)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.ndim:
            raise UsageError("CatFrames needs steps in time, but this data has no batch dimension.")
        names = tensordict.names
        time = names.index("time") if "time" in names else tensordict.ndim - 1
        sources, padded = self._sources(tensordict, time)
        stacks: Record = {}

        def stacked(key: Key) -> torch.Tensor:
            if key not in stacks:
                value = tensordict.get(key)
                self._check_dims(key, value.shape, tensordict.ndim)
                if key[0] == "next" and (current := as_key(key[1:])) in tensordict:
                    stacks[key] = self._pushed(stacked(current), value)
                else:
                    stacks[key] = self._gather(value, sources, padded)
            return stacks[key]

        results = {target: stacked(source) for source, target in stored_key_pairs(self, tensordict)}
        return tensordict.update(results)

    def _sources(self, data: TensorDictBase, time: int) -> tuple[np.ndarray, np.ndarray]:
        """For `[*batch, N]`: the flat position of each stacked frame, and whether it is padding."""
        starts = self._starts(data, time)
        steps = np.arange(starts.shape[-1])
        ages = steps - np.maximum.accumulate(starts * steps, -1)
        ages, lags = np.moveaxis(ages, -1, time)[..., None], np.arange(self.N)[::-1]
        positions = np.arange(data.batch_size.numel()).reshape(*data.batch_size, 1)
        return positions - np.minimum(lags, ages) * data.batch_size[time + 1 :].numel(), lags > ages

    def _starts(self, data: TensorDictBase, time: int) -> np.ndarray:
        """Which steps begin an episode, with time last."""

        def column(key: Key) -> Any:
            value = data.get(key, None)
            if value is None:
                return None
            return np.moveaxis(arrays.to_host(value.unsqueeze(-1).flatten(data.ndim)), time, -2)

        if (done := column(next_key(self.done_key))) is None:
            raise UsageError(
                f"CatFrames finds episodes by {next_key(self.done_key)!r}, which the data lacks."
            )
        starts = np.zeros(done.shape[:-1], bool)
        starts[..., 1:] = done[..., :-1, :].any(-1)
        if (is_init := column("is_init")) is not None:
            starts |= is_init.any(-1)
        for key in (("collector", "traj_ids"), "episode"):
            if (episode := column(key)) is not None:
                starts[..., 1:] |= (episode[..., 1:, :] != episode[..., :-1, :]).any(-1)
        if data.ndim == 1 and (index := column("index")) is not None and index.shape[-1] == 1:
            # A buffer's sample may jump only where a slice ends, or where the ring wraps to 0.
            jumps = (np.diff(index[:, 0]) != 1) & (index[1:, 0] != 0)
            if (jumps & ~starts[1:]).any():
                raise UsageError("CatFrames needs consecutive steps: sample them with a SliceSampler.")
        return starts

    def _gather(self, value: torch.Tensor, sources: np.ndarray, padded: np.ndarray) -> torch.Tensor:
        batch_dims = sources.ndim - 1
        frames = value.flatten(0, batch_dims - 1).index_select(0, arrays.like(sources.ravel(), value))
        if self.padding == "constant":
            frames.index_fill_(0, arrays.like(np.flatnonzero(padded), value), self.padding_value)
        frames = frames.unflatten(0, sources.shape)
        return frames.movedim(batch_dims, self.dim - 1).flatten(self.dim - 1, self.dim)

    def get_extra_state(self) -> list[Any]:
        return snapshot.freeze_record(self._stacks)

    def set_extra_state(self, state: list[Any]) -> None:
        self._stacks = snapshot.thaw_record(state, self.parent._array_device if self.parent else None)
