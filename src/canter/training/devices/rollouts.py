"""What `Advantages` and `minibatches` do, for a rollout of tensors."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from canter.core.record import Record, next_key
from canter.objectives.keys import MASK_KEY
from canter.objectives.ppo import DEVIATION_FLOOR
from canter.objectives.statistics import standardized
from canter.objectives.value.functional import generalized_advantage_estimate
from canter.training.networks.acting import evaluating

_BYTES_AT_ONCE = 2**26


@torch.no_grad()
def with_advantages(
    batch: Record, actor: Any, critic: Any, gamma: float, lmbda: float
) -> tuple[Record, Tensor]:
    """And the share of the value targets' variance that the critic explains."""
    done = batch["next", "done"]

    def values(source: Callable[[str], Any]) -> Tensor:
        inputs = [batch[source(key)].flatten(0, 1) for key in actor._input_keys]
        rows = max(_BYTES_AT_ONCE * len(inputs[0]) // sum(4 * each.numel() for each in inputs), 1)
        chunks = (
            dict(zip(actor._input_keys, own, strict=True))
            for own in zip(*(x.split(rows) for x in inputs), strict=True)
        )
        return torch.cat([critic(actor._encode(chunk)[0]) for chunk in chunks]).view(done.shape)

    with evaluating(actor):
        value, next_value = values(str), values(next_key)
    outcome = batch["next", "reward"], done, batch["next", "terminated"]
    advantage, target = generalized_advantage_estimate(gamma, lmbda, value, next_value, *outcome)
    explained = 1 - advantage.var(correction=0) / (target.var(correction=0) + 1e-12)
    return batch | {"advantage": advantage, "value_target": target}, explained


def shuffled(steps: Record, size: int | None, epochs: int, standardizes: bool) -> Iterator[Record]:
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
