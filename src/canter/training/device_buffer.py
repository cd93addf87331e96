"""A replay buffer that is written, drawn from and summed into n-step returns on its device."""

import math
from typing import Any

import torch
from torch import Tensor

from canter.core.errors import UsageError
from canter.core.record import Record
from canter.data.samplers.episodes import DONE

_REWARD = ("next", "reward")


class DeviceBuffer:
    """A ring of `[time, envs, ...]` tensors. The host knows only how many steps were written."""

    def __init__(self, size: int, settings: Any, least_priority: float) -> None:
        self._settings, self._lanes, self._least_priority = settings, settings.num_envs, least_priority
        self._capacity, self._written, self.beta = math.ceil(size / self._lanes), 0, 1.0
        self._columns: Record = {}
        self._longest: int | Tensor = settings.n_step
        self._largest = torch.ones((), device=settings.device)  # The priority that new steps get.

    def __len__(self) -> int:
        return min(self._written, self._capacity) * self._lanes

    def keep(self, steps: Record) -> None:
        """Takes `[envs, steps, ...]` tensors."""
        count = steps["action"].shape[1]
        if self._settings.prioritized:
            steps = steps | {"priority": self._largest.expand(self._lanes, count)}
        skipped = max(count - self._capacity, 0)
        times = torch.arange(self._written + skipped, self._written + count, device=self._largest.device)
        for key, tensor in steps.items():
            if key not in self._columns:
                self._columns[key] = tensor.new_zeros(self._capacity, self._lanes, *tensor.shape[2:])
            self._columns[key].index_copy_(0, times % self._capacity, tensor[:, skipped:].transpose(0, 1))
        self._written += count

    def limit_returns(self, steps: int | Tensor) -> None:
        """From now on a return covers at most that many steps."""
        self._longest = steps

    def draw(self, experience: Any, hindsight: None = None) -> Record:
        rows, sample = self._rows()
        last = rows
        if self._settings.n_step > 1:
            last, sample[_REWARD], sample["steps_to_next_obs"] = self._look_ahead(rows)
        for key in (key for key in self._columns if key not in (*sample, DONE, "priority")):
            sample[key] = self._flat(key).index_select(0, last if key[0] == "next" else rows)
        return experience._as_learned(sample) | {"index": rows}

    def prioritize(self, rows: Tensor, errors: Tensor) -> None:
        priorities = (errors.nan_to_num(0, 0) + self._least_priority) ** self._settings.priority_alpha
        self._flat("priority").index_copy_(0, rows, priorities)
        self._largest = torch.maximum(self._largest, priorities.amax())

    def cut_episodes(self) -> None:
        """The running ones were lost, so no return may reach past the newest step."""
        if DONE in self._columns:
            self._columns[DONE][(self._written - 1) % self._capacity].fill_(True)

    def state_dict(self) -> dict[str, Any]:
        columns = {key: column[: self._written] for key, column in self._columns.items()}
        return {
            "written": self._written,
            "capacity": self._capacity,
            "columns": columns,
            "largest": self._largest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _require_fit(state["columns"], self._lanes, self._settings)
        self._written, has_wrapped = state["written"], state["written"] > state["capacity"]
        self._capacity = state["capacity"] if has_wrapped else max(state["capacity"], self._capacity)
        self._largest.copy_(state["largest"])
        for key, saved in state["columns"].items():
            self._columns[key] = saved.new_zeros(
                self._capacity, *saved.shape[1:], device=self._largest.device
            )
            self._columns[key][: len(saved)] = saved

    def _flat(self, key: Any) -> Tensor:
        return self._columns[key].flatten(0, 1)

    def _rows(self) -> tuple[Tensor, Record]:
        """And any importance weights."""
        count, device = self._settings.batch_size, self._largest.device
        if not self._settings.prioritized:
            return torch.randint(len(self), (count,), device=device), {}
        priorities = self._flat("priority")[: len(self)]
        sums = priorities.cumsum(0)
        rows = torch.searchsorted(sums, sums[-1] * torch.rand(count, device=device)).clamp(max=len(self) - 1)
        return rows, {"priority_weight": (priorities.amin() / priorities.index_select(0, rows)) ** self.beta}

    def _look_ahead(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The last row of each return, the sum of its rewards, and how many steps it has."""
        lanes, capacity = self._lanes, self._capacity
        ahead = torch.arange(self._settings.n_step, device=rows.device)
        stored_after = (self._written - 1 - rows // lanes) % capacity
        window = (rows[:, None] + lanes * ahead) % (capacity * lanes)
        done, reward = (
            self._flat(key).index_select(0, window.view(-1)).view(window.shape) for key in (DONE, _REWARD)
        )
        counts = (ahead <= stored_after[:, None]) & (ahead < self._longest) & (done.cumsum(1) == done)
        returns = torch.where(counts, reward * self._settings.gamma**ahead, 0.0).sum(1, keepdim=True)
        steps = counts.sum(1)
        return window.gather(1, steps[:, None] - 1)[:, 0], returns, steps


def _require_fit(columns: Record, lanes: int, settings: Any) -> None:
    """A column that was not saved would otherwise start as zeros."""
    needed = {"priority": settings.prioritized, DONE: settings.n_step > 1}
    if columns and columns["action"].shape[1] != lanes:
        raise UsageError("The buffer on the device holds the steps of another number of envs.")
    for key in (key for key, is_needed in needed.items() if columns and is_needed != (key in columns)):
        raise UsageError(
            f"The buffer on the device was saved {'without' if needed[key] else 'with'} {key!r}."
        )
