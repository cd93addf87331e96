"""Keeps a run apart from what the calling program has set for the whole process."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from canter.core.process_streams import lent_streams, private_streams
from canter.runs.signals import terminations_as_interrupts

_one_run = threading.RLock()


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """torch as it starts: float32 on the CPU, with gradients and without autocast. It takes this thread's turn."""
    with private_streams(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":  # Only then, since this context slows every torch call.
            stack.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def isolated_run() -> Iterator[None]:
    """A run in another thread ends first, since both would set the process's threads and random streams."""
    with contextlib.ExitStack() as stack:
        with lent_streams():
            stack.enter_context(_one_run)
        stack.enter_context(terminations_as_interrupts())
        stack.enter_context(plain_torch())
        yield


@contextlib.contextmanager
def repeatable_convolutions() -> Iterator[None]:
    """cuDNN would otherwise choose its kernels by the clock, and some of them sum in any order."""
    cudnn = torch.backends.cudnn
    before, (cudnn.deterministic, cudnn.benchmark) = (cudnn.deterministic, cudnn.benchmark), (True, False)
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
