"""The backward scan under every return estimator: y[t] = a[t] + b[t] * y[t+1]."""

import math
from typing import Any

import numpy as np
import torch

from canter.core.jit import kernel
from canter.core.record import Array


def backward_scan(a: Array, b: Array | float, stop: Array, axis: int, at_stop: Array | None = None) -> Array:
    """y[t] = a[t] + b[t] * y[t+1] along `axis`, but at_stop[t] (or a[t]) where `stop` and on the last step.

    Nothing crosses a stop, not even NaN. The arrays have one shape, and all but the boolean `stop` have one
    dtype. NumPy arrays (float32 or float64) go through a kernel; tensors keep their device and gradients.
    """
    at_stop = a if at_stop is None else at_stop
    if not isinstance(a, np.ndarray):
        return _scan_by_doubling(a, b, stop, axis, at_stop)
    shape = a.shape
    y = np.empty(shape, a.dtype)
    if y.size:
        axis %= len(shape)
        b = b.ravel() if isinstance(b, np.ndarray) else float(b)
        width = math.prod(shape[axis + 1 :])
        _scan_serially(a.ravel(), b, stop.ravel(), at_stop.ravel(), shape[axis], width, y.ravel())
    return y


@kernel
def _scan_serially(a: Any, b: Any, stop: Any, at_stop: Any, steps: int, width: int, y: Any) -> None:
    for first in range(0, len(y), steps * width):
        last = first + (steps - 1) * width
        for end in range(last, last + width):
            y[end] = at_stop[end]
        carried = np.float64(at_stop[last])
        for back in range(last - first):
            i = np.uint64(last - 1 - back)  # Unsigned, so that numba checks for no negative index.
            if width > 1:  # A lone column stays in a register, which halves the time of a step.
                carried = y[i + np.uint64(width)]
            factor = b if isinstance(b, float) else b[i]
            carried = at_stop[i] if stop[i] else a[i] + factor * carried
            y[i] = carried


def _scan_by_doubling(
    a: torch.Tensor, b: torch.Tensor | float, stop: torch.Tensor, axis: int, at_stop: torch.Tensor
) -> torch.Tensor:
    """log2(T) rounds over whole tensors; after each, y[t] covers twice as many steps."""
    steps = a.shape[axis]
    goes_on = ~(stop | last_step(stop, axis))
    y = torch.where(goes_on, a, at_stop)
    factor = b if isinstance(b, torch.Tensor) else torch.full_like(y, b)
    reach = 1
    while reach < steps:
        y = y + factor * torch.where(goes_on, y.roll(-reach, axis), 0)
        factor = factor * torch.where(goes_on, factor.roll(-reach, axis), 0)
        goes_on = goes_on & goes_on.roll(-reach, axis)
        reach *= 2
    return y


def last_step(like: Array, axis: int) -> Array:
    """A mask that broadcasts to `like` and is true at the last position along `axis`."""
    steps = like.shape[axis]
    time = np.arange(steps) if isinstance(like, np.ndarray) else torch.arange(steps, device=like.device)
    return (time == steps - 1).reshape((steps,) + (1,) * (like.ndim - 1 - axis % like.ndim))
