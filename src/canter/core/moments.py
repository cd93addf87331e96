"""Running mean and variance, element by element."""

import math
from collections.abc import Mapping, Sequence

import numba
import numpy as np
import torch

from canter.core import routine
from canter.core.addresses import address, c_function, pointer
from canter.core.errors import UsageError
from canter.core.jit import kernel
from canter.core.record import Array


class RunningMoments:
    """The mean and variance of all rows seen, in float64, merged by the update of Chan et al. (1979)."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self._count = np.zeros(1)  # In an array, so that machine code can add to it.
        self._mean, self._variance = np.zeros(math.prod(shape)), np.ones(math.prod(shape))

    @property
    def count(self) -> float:
        return self._count.item()

    @count.setter
    def count(self, count: float) -> None:
        self._count[0] = count

    @property
    def mean(self) -> np.ndarray:
        return self._mean.reshape(self.shape)

    def deviation(self, eps: float) -> np.ndarray:
        return np.maximum(np.sqrt(self._variance), eps).reshape(self.shape)

    def update(self, rows: np.ndarray, decay: float = 1.0) -> None:
        """Add `rows`, of shape `[n, *shape]`, after scaling the weight of earlier ones by `decay`."""
        earlier = self.count * decay
        if not _merge(self._as_matrix(rows), earlier, self._mean, self._variance):
            raise UsageError("A NaN or infinite value cannot be normalised. The statistics are unchanged.")
        self.count = earlier + len(rows)

    def normalize(self, values: Array, eps: float, clip: float | None = None) -> Array:
        """`(values - mean) / max(deviation, eps)`, within `±clip`; float32 unless `values` is float64."""
        limit = math.inf if clip is None else float(clip)
        if isinstance(values, np.ndarray):
            matrix = self._as_matrix(values)
            result = np.empty_like(matrix)
            _normalize(matrix, self._mean, self._variance, eps, limit, result)
            return result.reshape(values.shape)
        mean, deviation = (
            torch.as_tensor(part, device=values.device) for part in (self.mean, self.deviation(eps))
        )
        dtype = values.dtype if values.is_floating_point() else torch.float32
        return ((values - mean) / deviation).clamp(-limit, limit).to(dtype)

    def instruction(
        self, values: np.ndarray, marked: np.ndarray, out: np.ndarray, eps: float, clip: float
    ) -> routine.Instruction:
        """`update` by the `marked` rows of float32 `values`, and `normalize` those rows into `out`."""
        held = (
            values,
            marked,
            out,
            self._count,
            self._mean,
            self._variance,
            np.array([eps, clip]),
            values.copy(),
        )
        table = np.array([address(array) for array in held])
        call = c_function(_observe), address(table), *values.shape, 0, 0
        return routine.native(call, lambda: self.update(values[marked.ravel()]), (held, table))

    def _as_matrix(self, values: np.ndarray) -> np.ndarray:
        if values.shape[values.ndim - len(self.shape) :] != self.shape:
            raise UsageError(f"The statistics have shape {list(self.shape)}, the data {list(values.shape)}.")
        dtype = np.float64 if values.dtype == np.float64 else np.float32
        return np.ascontiguousarray(values, dtype).reshape(-1, len(self._mean))

    def packed(self) -> np.ndarray:
        """The count, the mean and the variance in one new vector, which can travel between processes."""
        return np.concatenate([[self.count], self._mean, self._variance])

    def unpack(self, packed: np.ndarray) -> None:
        self.count, self._mean[:], self._variance[:] = _parts(packed)

    def absorb(self, packed: np.ndarray) -> None:
        """Add the rows that `packed` describes."""
        count, mean, variance = _parts(packed)
        if count:
            share, gap = count / (self.count + count), mean - self._mean
            self._variance[:] = (1 - share) * (self._variance + share * gap * gap) + share * variance
            self._mean += share * gap
            self.count += count

    def since(self, earlier: np.ndarray) -> np.ndarray:
        """The `packed` moments of the rows that were added, without decay, after `packed()` gave `earlier`."""
        count, mean, variance = _parts(earlier)
        if not (added := self.count - count):
            return np.zeros_like(earlier)
        gap, ratio = self._mean - mean, count / added
        new_variance = self._variance + ratio * (self._variance - variance - (1 + ratio) * gap * gap)
        return np.concatenate([[added], self._mean + ratio * gap, np.maximum(new_variance, 0)])

    def state_dict(self) -> dict[str, torch.Tensor]:
        variance, count = self._variance.reshape(self.shape), np.array(self.count)
        return {
            "mean": torch.tensor(self.mean),
            "variance": torch.tensor(variance),
            "count": torch.tensor(count),
        }

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        if state["mean"].shape != self.shape:
            raise UsageError(
                f"The saved statistics have shape {list(state['mean'].shape)}, not {list(self.shape)}."
            )
        self._mean[:], self._variance[:] = (
            state[name].cpu().numpy().ravel() for name in ("mean", "variance")
        )
        self.count = float(state["count"])


def _parts(packed: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    mean, variance = packed[1:].reshape(2, -1)
    return float(packed[0]), mean, variance


@kernel
def _merge(rows: np.ndarray, earlier: float, mean: np.ndarray, variance: np.ndarray) -> bool:
    count, width = rows.shape
    # Summed about the first row, so that a large mean costs no precision.
    shifts, squares = np.zeros(width), np.zeros(width)
    for row in range(count):
        for column in range(width):
            shift = np.float64(rows[row, column]) - rows[0, column]
            shifts[column] += shift
            squares[column] += shift * shift
    for column in range(width):
        if not np.isfinite(squares[column]):
            return False
    total = earlier + count
    for column in range(width if count else 0):
        shift = shifts[column] / count
        gap = rows[0, column] + shift - mean[column]
        scatter = max(squares[column] - count * shift * shift, 0.0)
        variance[column] = (
            earlier * variance[column] + scatter + gap * gap * earlier * count / total
        ) / total
        mean[column] += gap * count / total
    return True


@kernel
def _normalize(
    rows: np.ndarray, mean: np.ndarray, variance: np.ndarray, eps: float, limit: float, out: np.ndarray
) -> None:
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            value = (rows[row, column] - mean[column]) / max(np.sqrt(variance[column]), eps)
            out[row, column] = limit if value > limit else -limit if value < -limit else value


def _observe(address: int, rows: int, width: int, _: int, __: int) -> int:
    table, shape = numba.carray(pointer(address), 8, np.int64), (rows, width)
    values, out = (
        numba.carray(pointer(table[0]), shape, np.float32),
        numba.carray(pointer(table[2]), shape, np.float32),
    )
    marked, count = (
        numba.carray(pointer(table[1]), rows, np.bool_),
        numba.carray(pointer(table[3]), 1, np.float64),
    )
    mean, variance = (
        numba.carray(pointer(table[4]), width, np.float64),
        numba.carray(pointer(table[5]), width, np.float64),
    )
    eps, clip = numba.carray(pointer(table[6]), 2, np.float64)
    chosen, added = numba.carray(pointer(table[7]), shape, np.float32), 0
    for row in range(rows):
        for column in range(width):
            chosen[added, column] = values[row, column]
        added += marked[row]
    if not _merge(chosen[:added], count[0], mean, variance):
        return 1
    count[0] += added
    for row in range(rows):
        if marked[row]:
            _normalize(values[row : row + 1], mean, variance, eps, clip, out[row : row + 1])
    return 0
