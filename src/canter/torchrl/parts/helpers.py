"""The small things that TorchRL's scripts take from its `_utils`."""

import contextlib
import functools
import itertools
import logging
import sys
import time
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

__all__ = ["VERBOSE", "compile_with_warmup", "get_available_device", "logger", "timeit", "torchrl_logger"]

VERBOSE = False

logger = torchrl_logger = logging.getLogger("canter.torchrl")
logger.setLevel(logging.INFO)
logger.propagate = False
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.handlers[-1].setFormatter(logging.Formatter("%(asctime)s [%(levelname)s] %(message)s"))


class timeit(contextlib.ContextDecorator):
    """Adds the time of a block, or of each call of a function, to the total under `name`.

    With `sync`, it waits for the GPU before it reads the clock.
    """

    _totals: ClassVar[dict[str, list[float]]] = {}  # Seconds and calls.
    _asked_to_print: ClassVar[int] = 0

    def __init__(self, name: str, *, sync: bool = False) -> None:
        self.name, self._syncs = name, sync and torch.cuda.is_available()

    def _recreate_cm(self) -> Self:  # So that a function may call itself.
        return type(self)(self.name, sync=self._syncs)

    def _now(self) -> float:
        if self._syncs:
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self) -> Self:
        self._start = self._now()
        return self

    def elapsed(self) -> float:
        return self._now() - self._start

    __enter__ = start

    def __exit__(self, *error: object) -> None:
        total = self._totals.setdefault(self.name, [0.0, 0])
        total[0] += self.elapsed()
        total[1] += 1

    @classmethod
    def todict(cls, percall: bool = True, prefix: str | None = None) -> dict[str, float]:
        """The seconds under each name: for one call, or in all."""
        return {
            f"{prefix}/{name}" if prefix else name: seconds / max(calls, 1) if percall else seconds
            for name, (seconds, calls) in cls._totals.items()
        }

    @classmethod
    def print(cls, prefix: str | None = None) -> str:
        lines = [
            f"{prefix + ' -- ' if prefix else ''}{name}: {1000 * seconds / calls:.4f} ms a call, {seconds:.4f} s in all"
            for name, (seconds, calls) in sorted(cls._totals.items())
            if calls
        ]
        for line in lines:
            logger.info(line)
        return "\n".join(lines)

    @classmethod
    def printevery(
        cls, num_prints: int, total_count: int, *, prefix: str | None = None, erase: bool = False
    ) -> None:
        """Print on `num_prints` of `total_count` calls."""
        if cls._asked_to_print % max(1, total_count // num_prints) == 0:
            cls.print(prefix)
            if erase:
                cls.erase()
        cls._asked_to_print += 1

    @classmethod
    def erase(cls) -> None:
        """Set every total to zero. The names stay."""
        for total in cls._totals.values():
            total[:] = 0.0, 0

    reset = erase


def get_available_device(return_str: bool = False) -> torch.device | str:
    """The first accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu") if accelerator is None else torch.device(accelerator.type, 0)
    return str(device) if return_str else device


def compile_with_warmup(model: Callable[..., Any] | None = None, *, warmup: int = 1, **options: Any) -> Any:
    """`torch.compile(model, **options)`, after `warmup` plain calls."""
    if model is None:
        return functools.partial(compile_with_warmup, warmup=warmup, **options)
    calls, compiled = itertools.count(), torch.compile(model, **options)

    @functools.wraps(model, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return (model if next(calls) < warmup else compiled)(*args, **kwargs)

    return call
