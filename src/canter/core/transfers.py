"""Moves a whole record between the host and a device in one copy, since each copy costs more than its bytes."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from canter.core.arrays import numpy_dtype, torch_dtype
from canter.core.record import Record, to_tensor

_ALIGNMENT = 16


def upload(record: Record, device: Any) -> Record:
    """Tensors on `device`."""
    arrays = {key: array for key, array in record.items() if isinstance(array, np.ndarray)}
    tensors = {key: array.to(device) for key, array in record.items() if key not in arrays}
    if torch.device(device).type == "cpu" or not arrays:
        return record | tensors | {key: to_tensor(array) for key, array in arrays.items()}
    starts = _starts(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values())
    packed = np.empty(starts[-1], np.uint8)
    for array, start in zip(arrays.values(), starts, strict=False):
        packed[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    # CUDA has taken its copy of `packed` when this returns. mps might read it after it is freed.
    there = torch.from_numpy(packed).to(device, non_blocking=torch.device(device).type == "cuda")
    for (key, array), start in zip(arrays.items(), starts, strict=False):
        tensors[key] = there[start : start + array.nbytes].view(torch_dtype(array.dtype)).view(array.shape)
    return record | tensors


def download(record: Record) -> Record:
    """NumPy arrays, for tensors that are all on one device."""
    parts = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in record.values()]
    packed, starts = torch.cat(parts).cpu().numpy(), _starts(map(len, parts))
    return {
        key: packed[start:end].copy().view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)
        for (key, tensor), (start, end) in zip(record.items(), itertools.pairwise(starts), strict=True)
    }


def _starts(sizes: Iterable[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]
