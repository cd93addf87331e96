"""The processes that `torchrun` started, and what they do together."""

import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed

from canter.core.errors import UsageError
from canter.core.pool.channel import Pickled
from canter.core.pool.failures import WorkerError

Result = TypeVar("Result")

# gloo's all_reduce takes several more round trips than its all_gather, and they are all that a small one costs.
_MOST_BYTES_TO_GATHER = 2**20


class Ranks:
    """Every rank must call the same methods in the same order. Alone, `sum`, `any` and `led` are free."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group

    def average(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, replaced by its mean over the ranks."""
        self._add_up(tensor)
        return tensor.div_(self.size)

    def sum(self, numbers: Any) -> np.ndarray:
        array = np.array(numbers, np.float64)
        self._add_up(torch.from_numpy(array))
        return array

    def stack(self, array: np.ndarray) -> np.ndarray:
        """Each rank's `array`, along a new first dimension."""
        stacked = np.zeros((self.size, *array.shape), array.dtype)
        stacked[self.rank] = array
        self._add_up(torch.from_numpy(stacked))
        return stacked

    def _add_up(self, tensor: torch.Tensor) -> None:
        if self.size == 1:
            return
        with _together():
            if tensor.is_cpu and self.size * tensor.nbytes <= _MOST_BYTES_TO_GATHER:
                parts = tensor.new_empty((self.size, *tensor.shape))
                distributed.all_gather(list(parts), tensor, self._group)
                torch.sum(parts, 0, out=tensor)
            else:
                distributed.all_reduce(tensor, group=self._group)

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.sum([flag])[0])

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`, in the order of the ranks."""
        values = [Pickled.of(value)] * self.size  # torch's own pickling fails on some dtypes.
        with _together():
            distributed.all_gather_object(values, values[0], self._group)
        return [each.load() for each in values]

    def led(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Only the first rank calls `function`. All get its result, or all raise."""
        if self.size == 1:
            return function(*arguments)
        outcome: list[Any] = [None, None]  # The result, and the error.
        try:
            outcome[0] = None if self.rank else Pickled.of(function(*arguments))
        except BaseException as error:
            # After an interrupt the first rank saves nothing, so the others must not wait for it to.
            kind = WorkerError if isinstance(error, Exception) else KeyboardInterrupt
            message = f"On rank 0: {str(error) or repr(error)}"
            outcome[1] = UsageError(message) if isinstance(error, UsageError) else kind(message)
            raise
        finally:
            with _together():
                distributed.broadcast_object_list(outcome, 0, self._group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0].load()


ALONE = Ranks()


def rank_count() -> int:
    """How many ranks torchrun started; 1 without it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def joined_ranks() -> Ranks:
    """The first call waits for all ranks."""
    return ALONE if rank_count() == 1 else _join()


@functools.cache
def _join() -> Ranks:
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    backend, group = "cpu:gloo,cuda:nccl" if has_nccl else "gloo", None
    if distributed.is_initialized():  # The user's own group may not carry CPU tensors.
        group = distributed.new_group(backend=backend)
    else:
        distributed.init_process_group(backend)
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
    return Ranks(distributed.get_rank(), distributed.get_world_size(), group)


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerError(
            f"Another rank has ended or is stuck. The run keeps its last checkpoint. {error}"
        ) from error
