"""n-step returns, for a collected batch or for rows as they are sampled."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from canter.core.arrays import like
from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Array, Key, Record, flatten, to_tensor
from canter.data.arrays import positive_count, to_numpy
from canter.data.samplers.episodes import DONE, TRAJ_IDS, ring_of
from canter.data.storages.base import Storage

_REWARD = ("next", "reward")


class MultiStep(nn.Module):
    """Turns each step into one of up to `n_steps`: its reward becomes Σ_{i<k} γ^i r_{t+i}.

    k is `n_steps`, or less where the episode or the data ends. All else under "next", the flags too, comes
    from step t+k-1. It writes k as "steps_to_next_obs" and γ^k as "gamma".

    Call it on a `[..., time]` batch, or give it to a buffer as `multi_step`. There it looks ahead in the
    storage as rows are sampled, so the returns do not depend on how few steps each write brought.

    Args:
        gamma: the discount γ of one step.
        n_steps: the most steps that a return covers.
    """

    def __init__(self, gamma: float, n_steps: int) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise UsageError(f"gamma must lie in [0, 1], not {gamma!r}.")
        self.gamma, self.n_steps = float(gamma), positive_count(n_steps, "n_steps")

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A new TensorDict, which also has ("next", "original_reward") and "nonterminal"."""
        if not tensordict.ndim:
            raise UsageError("MultiStep needs a batch whose last dimension is time.")
        result = tensordict.copy()
        record = flatten(tensordict.detach())
        for key, array in self.flat(record, tensordict.ndim).items():
            if array is not record.get(key):
                result.set(key, to_tensor(array))
        return result

    def flat(self, record: Record, batch_dims: int = 2) -> Record:
        """`forward` for arrays that start with `batch_dims` dimensions, of which the last is time."""
        _require_keys(record)
        shape = tuple(record[DONE].shape[:batch_dims])
        rows = np.arange(np.prod(shape))
        if not len(rows):
            return dict(record)
        by_row = {key: array.reshape(len(rows), *array.shape[batch_dims:]) for key, array in record.items()}
        ahead = shape[-1] - 1 - rows % shape[-1]
        window = (rows[:, None] + np.minimum(np.arange(self.n_steps), ahead[:, None])).reshape(-1)
        looked = {key: to_numpy(by_row[key])[window] for key in _looked_at(record)}
        last, made = self._accumulate(looked, window, by_row[_REWARD])
        made = {key: by_row[key][like(last, by_row[key])] for key in record if _follows(key)} | made
        made["next", "original_reward"] = by_row[_REWARD]
        ended = to_numpy(by_row[DONE]).reshape(len(rows), -1).any(1) | (ahead == 0)
        made["nonterminal"] = like(~ended, by_row[DONE])
        return record | {key: array.reshape(*shape, *array.shape[1:]) for key, array in made.items()}

    def _gather(self, storage: Storage, rows: np.ndarray) -> Record:
        """`storage._gather(rows)`, with each row looking ahead in its lane."""
        columns = storage._columns
        _require_keys(columns)
        window = _look_ahead(rows, self.n_steps, ring_of(storage))
        looked = storage._gather(window, _looked_at(columns))
        last, made = self._accumulate(looked, window, looked[_REWARD])
        record = storage._gather(rows, [key for key in columns if type(key) is str or key[0] != "next"])
        return record | storage._gather(last, [key for key in columns if _follows(key)]) | made

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, n_steps={self.n_steps}"

    def _accumulate(self, looked: Record, window: np.ndarray, example: Array) -> tuple[np.ndarray, Record]:
        """The last row of each return and the new entries, from the entries at `n_steps` rows for each."""
        rewards = to_numpy(looked[_REWARD]).reshape(len(window), -1)
        if rewards.dtype.char not in "fd":
            rewards = rewards.astype(np.float32)
        done = to_numpy(looked[DONE]).reshape(len(window), -1)
        if done.shape[1] != 1:
            raise UsageError(
                f"MultiStep needs one {DONE!r} flag a step, not {done.shape[1]}. A storage that takes "
                "[envs, time] batches needs ndim=2."
            )
        ids = to_numpy(looked[TRAJ_IDS]).reshape(-1) if TRAJ_IDS in looked else window[:0]
        last, returns, steps, discounts = _returns(rewards, done, ids, window, self.n_steps, self.gamma)
        made: Record = {
            _REWARD: returns.reshape(len(last), *example.shape[1:]),
            "steps_to_next_obs": steps,
            "gamma": discounts,
        }
        if isinstance(example, torch.Tensor):
            made = {key: like(array, example) for key, array in made.items()}
        return last, made


def _follows(key: Key) -> bool:
    return type(key) is tuple and key[0] == "next" and key != _REWARD


def _looked_at(keys: Any) -> tuple[Key, ...]:
    return (_REWARD, DONE, TRAJ_IDS) if TRAJ_IDS in keys else (_REWARD, DONE)


def _require_keys(keys: Any) -> None:
    for key in (_REWARD, DONE):
        if key not in keys:
            raise UsageError(f"MultiStep needs {key!r}, which the data lacks.")
    if "steps_to_next_obs" in keys:
        raise UsageError("These steps have been through MultiStep already. Apply it once.")


@kernel
def _look_ahead(rows: np.ndarray, n_steps: int, ring: tuple[int, int, int, int]) -> np.ndarray:
    """Each row and the next ones of its lane, `n_steps` in all. A lane's newest row is repeated."""
    oldest, size, capacity, lanes = ring
    window = np.empty(len(rows) * n_steps, np.int64)
    for i, row in enumerate(rows):
        place = row - oldest if row >= oldest else row - oldest + capacity
        for step in range(n_steps):
            window[i * n_steps + step] = row
            place += lanes
            if place < size:
                row = row + lanes if row + lanes < capacity else row + lanes - capacity
    return window


@kernel
def _returns(
    rewards: np.ndarray, done: np.ndarray, ids: np.ndarray, window: np.ndarray, n_steps: int, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    count = len(window) // n_steps
    last, steps = np.empty(count, np.int64), np.empty(count, np.int64)
    returns, discounts = np.zeros((count, rewards.shape[1]), rewards.dtype), np.empty(count, rewards.dtype)
    for i in range(count):
        discount = 1.0
        for step in range(n_steps):
            at = i * n_steps + step
            if step and (
                done[at - 1, 0] or window[at] == window[at - 1] or (len(ids) and ids[at] != ids[at - 1])
            ):
                break
            for k in range(rewards.shape[1]):
                returns[i, k] += discount * rewards[at, k]
            discount *= gamma
            last[i], steps[i], discounts[i] = window[at], step + 1, discount
    return last, returns, steps, discounts
