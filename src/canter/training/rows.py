"""A collected batch as rows to pick from, and its minibatches."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from canter.core.record import FLAGS, Key, Record
from canter.objectives.keys import MASK_KEY
from canter.objectives.ppo import DEVIATION_FLOOR
from canter.objectives.statistics import standardized

ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**17  # Small minibatches are gathered together, as many as stay in the cache.
_KEPT_OF_NEXT = ("observation", "reward", "done", "terminated")


class Rows:
    """Entries of a batch under new names. A row is one step, or with a `length` that many in sequence."""

    def __init__(self, batch: Record, keys: Mapping[Any, Key], length: int | None = None) -> None:
        self._shape = shape = batch["next", "done"].shape[:-1]
        self.count = math.prod(shape) // (length or 1)
        leading, arrays = (
            (self.count, length) if length else (self.count,),
            {n: batch[key] for n, key in keys.items()},
        )
        # What a team's agents share is a broadcast array, which reshaping would copy for each of them.
        self._shared = {name: array for name, array in arrays.items() if name in ("view", ("next", "view"))}
        self._flat = {
            name: array.reshape(*leading, *array.shape[len(shape) :])
            for name, array in arrays.items()
            if name not in self._shared
        }

    def take(self, rows: np.ndarray) -> Record:
        taken = {name: array.take(rows, 0) for name, array in self._flat.items()}
        for name, array in self._shared.items():
            taken[name] = array[np.unravel_index(rows, self._shape)]
        return taken

    def chunks(self, rows: np.ndarray, size: int = ROWS_AT_ONCE) -> Iterator[Record]:
        """Those rows a few at a time, so that a rollout of images never lies in memory as floats."""
        return (self.take(rows[start : start + size]) for start in range(0, len(rows), size))


def minibatches(
    experience: Any,
    batch: Record,
    size: int | None = None,
    epochs: int = 1,
    sequence_length: int | None = None,
) -> Iterator[Record]:
    """`epochs` shuffled passes over a collected `batch`, in minibatches of at most `size` steps (by default all).

    Each has every entry of the batch, but under "next" only the vector "observation", the reward and its flags.
    With `--normalize-advantage`, its "advantage" is standardised. For a recurrent actor, its rows are
    sequences of at most `sequence_length` steps.

    All have one shape, so that one captured update serves them. Where the steps do not share out evenly, a
    minibatch repeats its last row, and ("collector", "mask") tells a loss to leave the repeats out.
    """
    ranks, steps, length = experience._ranks, batch["next", "done"].shape[-2], None
    standardizes = "advantage" in batch and getattr(experience._settings, "normalize_advantage", False)
    if isinstance(batch["next", "done"], torch.Tensor):
        yield from _of_tensors(
            {key: each for key, each in batch.items() if _is_kept(key)}, size, epochs, standardizes
        )
        return
    if "is_init" in batch:
        length = max(n for n in range(1, min(sequence_length or steps, steps) + 1) if steps % n == 0)
    rows = Rows(batch, {key: key for key in batch if _is_kept(key)}, length)
    present = np.flatnonzero(batch[MASK_KEY]) if MASK_KEY in batch else np.arange(rows.count)
    if not (count := len(present)):
        return
    parts = min(math.ceil(ranks.size * count * (length or 1) / size), count) if size else 1
    width = min(size or rows.count, rows.count) if MASK_KEY in batch else math.ceil(count / parts)
    bounds = np.arange(parts + 1)[:, None] * count // parts
    places = bounds[:-1] + np.arange(width)
    is_real, places = places < bounds[1:], np.minimum(places, bounds[1:] - 1)
    mask = None if is_real.all() else is_real[..., None].repeat(length, -1) if length else is_real
    orders = [present[experience.rng.permutation(count)[places] if size else places] for _ in range(epochs)]
    order, masks = np.concatenate(orders), None if mask is None else np.concatenate([mask] * epochs)
    further: Record = {} if masks is None else {MASK_KEY: masks}
    if standardizes:
        further["advantage"] = _standardized(rows._flat["advantage"].take(order, 0), masks, ranks)
    at_once = max(_BYTES_AT_ONCE * rows.count // (width * sum(array.nbytes for array in batch.values())), 1)
    for first in range(0, len(order), at_once):
        taken = rows.take(order[first : first + at_once]) | {
            key: each[first:] for key, each in further.items()
        }
        for part in range(min(at_once, len(order) - first)):
            yield {key: array[part] for key, array in taken.items()}


def _is_kept(key: Key) -> bool:
    if isinstance(key, str):
        return key not in (*FLAGS, "raw_observation")
    return key[0] == "next" and key[1] in _KEPT_OF_NEXT


def _standardized(advantages: np.ndarray, mask: np.ndarray | None, ranks: Any) -> np.ndarray:
    """Each of `[minibatches, rows, ..., 1]` over its rows on all ranks."""
    joined = torch.from_numpy(ranks.stack(advantages))
    counted = None if mask is None else torch.from_numpy(mask)[None, ..., None]
    return standardized(joined, DEVIATION_FLOOR, [1], counted)[ranks.rank].numpy()


def _of_tensors(steps: Record, size: int | None, epochs: int, standardizes: bool) -> Iterator[Record]:
    """The same minibatches, drawn on the rollout's device."""
    flat = {key: tensor.flatten(0, 1) for key, tensor in steps.items()}
    count, device = len(flat["action"]), flat["action"].device
    parts = math.ceil(count / size) if size else 1
    bounds = torch.arange(parts + 1, device=device)[:, None] * count // parts
    places = bounds[:-1] + torch.arange(math.ceil(count / parts), device=device)
    masks, places = places < bounds[1:], torch.minimum(places, bounds[1:] - 1)
    for _ in range(epochs):
        order = torch.randperm(count, device=device).index_select(0, places.view(-1)).view_as(places)
        for rows, mask in zip(order, masks, strict=True):
            taken = {key: tensor.index_select(0, rows) for key, tensor in flat.items()}
            if count % parts:
                taken[MASK_KEY] = mask
            if standardizes:
                counted = mask[:, None] if count % parts else None
                taken["advantage"] = standardized(taken["advantage"], DEVIATION_FLOOR, [1], counted)
            yield taken
