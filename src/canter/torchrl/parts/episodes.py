"""Collected steps, cut into episodes and put together again."""

import collections
import warnings

import torch
from tensordict import TensorDict, TensorDictBase

from canter.core.errors import UsageError
from canter.core.record import Key, as_key, key_parts, next_key, sibling_key

__all__ = ["split_trajectories"]

_IDS = ("collector", "traj_ids")


def split_trajectories(
    rollout_tensordict: TensorDictBase,
    *,
    prefix: Key | None = None,
    trajectory_key: Key | None = None,
    done_key: Key | None = None,
    as_nested: bool = False,
) -> TensorDictBase:
    """One row for each piece of an episode, padded with zeros. "mask", beside the ids, marks the true steps.

    With `as_nested`, the rows are those of nested tensors, which need neither.
    """
    if as_nested not in (True, False):
        raise UsageError(f"as_nested is True or False, and takes no layout: got {as_nested}.")
    if prefix is None and "collector" in rollout_tensordict.keys():  # noqa: SIM118
        prefix = "collector"
    id_key = as_key(trajectory_key or (*key_parts(prefix or ()), "traj_ids"))
    steps = rollout_tensordict.reshape(-1).copy()
    if (ids := steps.get(id_key, None)) is None:
        done_key = as_key(done_key or "done")
        done = rollout_tensordict[done_key if done_key[0] == "next" else next_key(done_key)]
        ends = done.reshape(-1, rollout_tensordict.shape[-1]).clone()
        ends[:, -1] = True
        ids = ends.flatten().cumsum(0) - ends.flatten().long()
        steps.set(id_key, ids)
    lengths = ids.flatten().unique_consecutive(return_counts=True)[1]
    if not as_nested:
        return _padded(steps, lengths, sibling_key(id_key, "mask"))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # That torch's are a prototype.
        return steps.apply(
            lambda value: torch.nested.nested_tensor(list(value.split(lengths.tolist()))),
            batch_size=[len(lengths), -1],
        )


def _padded(steps: TensorDictBase, lengths: torch.Tensor, mask_key: Key) -> TensorDictBase:
    mask = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
    split = steps[0].apply(torch.zeros_like).expand(mask.shape).clone()
    split[mask] = steps
    return split.set(mask_key, mask)


class WholeEpisodes:
    """Holds the steps of a collector's episodes back until they have ended."""

    def __init__(self) -> None:
        self._running: dict[int, list[TensorDictBase]] = {}
        self._ended: collections.deque[TensorDictBase] = collections.deque()

    def __len__(self) -> int:
        return len(self._ended)

    def add(self, batch: TensorDictBase) -> None:
        steps = batch.reshape(-1)
        ids, lengths = steps[_IDS].unique_consecutive(return_counts=True)
        pieces = zip(ids.tolist(), steps.split(lengths.tolist()), strict=True)
        for name, piece in sorted(pieces, key=lambda each: each[0]):  # As they began, and not env by env.
            self._running.setdefault(name, []).append(piece)
            if piece["next", "done"][-1].all():
                self._ended.append(TensorDict.cat(self._running.pop(name)))

    def drop_running(self) -> None:
        self._running.clear()

    def take(self, count: int, padded: bool = False) -> TensorDictBase:
        """The `count` that have waited longest: one after the other, or a row each."""
        episodes = [self._ended.popleft() for _ in range(count)]
        steps = TensorDict.cat(episodes)
        if not padded:
            return steps
        lengths = torch.tensor(list(map(len, episodes)), device=steps[_IDS].device)
        return _padded(steps, lengths, sibling_key(_IDS, "mask"))
