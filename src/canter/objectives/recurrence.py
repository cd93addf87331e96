"""Prepares the inputs of recurrent stages, so that each row gets the state that belongs to it."""

from typing import Any

import torch
from tensordict import TensorDictBase

from canter.core.record import Key, key_parts, next_key, sibling_key


def state_keys(stage: Any) -> list[Key]:
    """The entries that a recurrent stage reads, and writes again under "next"."""
    written = stage.out_keys
    return [key for key in stage.in_keys if next_key(key) in written]


def mark_breaks(data: TensorDictBase, chain: list[Any], batch: TensorDictBase) -> None:
    """A flat batch may be a trajectory, slices or shuffled steps. The stored states show which rows go on.

    Where the last stage of `chain` stored none, as during random frames, the inputs of the first show it.
    """
    key, is_init = state_keys(chain[-1])[0], _is_init_key(chain[-1])
    if data.ndim != 1 or is_init is None or is_init not in data:
        return
    breaks = data.get(is_init).new_zeros(len(data), dtype=torch.bool)
    if batch.get("steps_to_next_obs", None) is None:
        for observed in chain[0].in_keys:
            breaks = breaks | _jumps(batch, observed)
    if (after := batch.get(next_key(key), None)) is not None:
        breaks = (breaks & (after == 0).flatten(1).all(1)) | _jumps(batch, key)
    done_key = next_key(sibling_key(is_init, "done"))
    done = data.get(done_key, breaks[:, None])
    data.set(done_key, done | breaks.reshape((-1,) + (1,) * (done.ndim - 1)))


def carry_state(
    data: TensorDictBase, stage: Any, written_before: dict[Key, Any], before: TensorDictBase
) -> None:
    """Give each next observation in `data` the state that `stage` wrote for the observation before it.

    Running over the next observations as a sequence would forget each episode's first one.
    """
    for key in state_keys(stage):
        data.set(key, written_before[next_key(key)])
    if (is_init := _is_init_key(stage)) is not None:
        data.set(is_init, torch.zeros_like(before.get(is_init)))


def _jumps(batch: TensorDictBase, key: Key) -> torch.Tensor | bool:
    """The rows whose next `key` is not that of the row after them."""
    now, after = batch.get(key, None), batch.get(next_key(key), None)
    if not isinstance(now, torch.Tensor) or after is None or now.shape != after.shape:
        return False
    return (now.roll(-1, 0) != after).reshape(len(now), -1).any(1)


def _is_init_key(stage: Any) -> Key | None:
    return next((key for key in stage.in_keys if key_parts(key)[-1] == "is_init"), None)
