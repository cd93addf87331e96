"""Python's side of `runtime.ll`, and the helper threads that share large kernels."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from canter.capturing.running import machine

_WORD = ctypes.c_int64
_MOST_THREADS = 64  # The beds in the pool. It has two claims for each.
_LINE, _FIRST_BED = 8, 8


class Runtime(NamedTuple):
    run: Callable[..., int]
    serve: Callable[..., int]
    clashes: Callable[..., int]
    unchanged: Callable[..., int]


def words(values: Sequence[int]) -> Any:
    array = (_WORD * len(values))()
    array[:] = list(values)
    return array


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def runtime() -> Runtime:
    if sys.platform == "win32":
        llvm.add_symbol("yield_thread", address_of(ctypes.windll.kernel32.SwitchToThread))
    else:
        llvm.add_symbol("yield_thread", address_of(ctypes.CDLL(None).sched_yield))
    for name in "PyThread_acquire_lock", "PyThread_release_lock":
        llvm.add_symbol(name, address_of(getattr(ctypes.pythonapi, name)))
    text = resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")
    run, serve, clashes, unchanged = machine.addresses([text], machine.host(), Runtime._fields)
    free, holding = ctypes.CFUNCTYPE, ctypes.PYFUNCTYPE  # The first lets go of Python's lock.
    return Runtime(
        free(*[_WORD] * 6)(run),
        free(*[_WORD] * 3)(serve),
        holding(*[_WORD] * 5)(clashes),
        holding(*[_WORD] * 3)(unchanged),
    )


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Also in a forked child, which has none of the threads."""
        self.lock, self.threads, self.address = threading.Lock(), 0, 0

    def grow(self, threads: int) -> None:
        if not self.address:  # Never freed, since the helpers outlive the interpreter.
            size = 8 * _LINE * (_FIRST_BED + 3 * _MOST_THREADS + 1)
            self.address = -(-_python("PyMem_RawCalloc", size, 1) // 64) * 64
        while self.threads < threads:
            lock = _python("PyThread_allocate_lock")
            _python("PyThread_acquire_lock", lock, 1)
            _WORD.from_address(self.address + 8 * (_LINE * (_FIRST_BED + self.threads) + 1)).value = lock
            if self.threads:
                arguments = self.address, self.threads
                threading.Thread(
                    target=runtime().serve, args=arguments, name="canter.capture", daemon=True
                ).start()
            self.threads += 1


def _python(name: str, *arguments: int) -> int:
    return ctypes.PYFUNCTYPE(_WORD, *[_WORD] * len(arguments))((name, ctypes.pythonapi))(*arguments)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)


def run_together(steps: int, count: int, table: int, threads: int) -> int:
    """While another of Python's threads has the helpers, this one works alone, to the same result."""
    threads = min(threads, _MOST_THREADS)
    if threads == 1 or _pool.lock.locked():
        return runtime().run(steps, count, table, 0, 1)
    with _pool.lock:
        if _pool.threads < threads:
            _pool.grow(threads)
        return runtime().run(steps, count, table, _pool.address, threads)
