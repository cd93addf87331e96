"""Sees what the tape cannot: Python's calls, through the profiling hook, and torch's Python functions."""

import collections
import contextlib
import dis
import gc
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from canter.capturing.recording.arrays import watched
from canter.capturing.recording.frames import is_users, library_of, unhooked, users_line
from canter.capturing.recording.numbers import Numbers, Symbol, call_torch, is_unknown
from canter.capturing.recording.optimizers import Groups, Step, formula_for
from canter.capturing.recording.state import Slot, Watch
from canter.capturing.recording.tape import READS_VALUE, RETURN_IT

_OUTSIDE = "Do that outside the function."
_READERS = frozenset(("tolist", "__array__", "__dlpack__", "__repr__", "_to_dlpack", "apply_", "map_"))
_INPUT_AND_OUTPUT = frozenset(
    ("print", "input", "open", "write", "read", "readline", "send", "sendall", "urandom")
)
_CLOCKS = frozenset(name for name in dir(time) if not name.startswith("_"))
_SEEDERS = frozenset(("manual_seed", "seed", "set_state", "get_state"))
_SCHEDULED = ("lr", "betas", "momentum")
# Code that names what is read of an optimiser, for the watch to follow.
_GROUPS, _GROUPS_AND_STATE = (
    (lambda it: it.param_groups).__code__,
    (lambda it: (it.param_groups, it.state)).__code__,
)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Monitor(TorchFunctionMode):
    def __init__(self, watch: Watch, numbers: Numbers) -> None:
        super().__init__()
        self.watch, self.numbers, self.tape = watch, numbers, watch.tape
        self.steps: list[Step] = []
        self.schedulers: list[Any] = []  # Those that were stepped, in order.
        self.arrays: dict[
            int, tuple[Any, Tensor, str]
        ] = {}  # What `.numpy()` gave, of which tensor, and where.
        self._grown: dict[int, tuple[Any, str]] = {}  # The lists that grew, and where.
        self.ran_users_code = False  # Only that can hide state from the watch.
        self._stepping: Any = None
        self._skipped: tuple[FrameType, Callable[[], None]] | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """The garbage collector waits, or it would run other code in the midst of the function's."""
        profiler = sys.getprofile()
        with register_optimizer_step_pre_hook(self._before_step), without_collection(), self.tape, self:
            gc.collect(0)  # So that the youngest generation is what the function makes.
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(profiler if callable(profiler) else None)
                if profiler and not callable(profiler):
                    profiler.enable()  # cProfile's.
                self._check_growth()
                self._skipped = None

    def _check_growth(self) -> None:
        young = set(map(id, gc.get_objects(0))) if self._grown else set()
        for key, (container, place) in self._grown.items():
            if key not in young and getattr(container, "maxlen", None) is None:
                self.tape.refuse(f"appends to a {type(container).__name__}", RETURN_IT, place=place)
        self._grown.clear()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = (
            self._call if type(function) is FunctionType else self._call_unhooked
        )  # C calls no user's code.
        return call(function, args, kwargs or {})

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, tape = getattr(function, "__name__", ""), self.tape
        if name in ("tensor", "as_tensor", "asarray", "new_tensor", "scalar_tensor") and not tape.pauses:
            return self._from_data(function, args, kwargs)
        if Symbol in map(type, (*args, *kwargs.values())):
            return call_torch(function, args, kwargs)
        if tape.pauses or tape.problem:
            return function(*args, **kwargs)
        attribute = (
            getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__", "__delete__") else ""
        )
        if (
            attribute == "grad"
            or name == "requires_grad_"
            or (name, attribute) == ("__set__", "requires_grad")
        ):
            with tape.paused():
                tape.meet(args[0], for_gradient=True)
        elif (name, attribute) == ("__set__", "data"):
            tape.refuse("assigns to a tensor's `.data`", "Write into it instead, with `.data.copy_(...)`.")
        elif name in _READERS:
            tape.refuse(*READS_VALUE)
        elif name == "numpy":
            array = watched(function(*args, **kwargs), tape)
            self.arrays[id(array)] = array, args[0], users_line()
            return array
        elif name == "one_hot" and (size := kwargs.get("num_classes", args[-1] if args[1:] else -1)) > 0:
            index = args[0].unsqueeze(-1)  # torch's own reads the least and the largest index.
            return index.new_zeros((*args[0].shape, size)).scatter_(-1, index, 1)
        elif name == "lstm":  # As cells, which can be lowered.
            with torch.backends.mkldnn.flags(False, None, None, None):
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    _call_unhooked = unhooked(_call)

    def _from_data(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        data = kwargs.get("data", args[-1] if args else None)
        if isinstance(data, list | tuple) and any(isinstance(each, Tensor) for each in tree_leaves(data)):
            self.tape.refuse("builds a tensor from a list of tensors", "Use torch.stack.")
        if type(data) is not Symbol or not data.numbers.is_open or not args:
            return call_torch(function, args, kwargs)
        with self.tape.paused():
            model = function(*args[:-1], data.value, **kwargs)
        fed = self.numbers.tensor(data, torch.float64 if isinstance(data, float) else torch.int64)
        return fed.to(model, copy=True).requires_grad_(model.requires_grad)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if sys.getprofile() == self._on_event and not self.tape.pauses:  # The hook serves every thread.
            self._stepping = optimizer
            if any(each is not None for each in (*args[1:], *kwargs.values())):
                self.tape.refuse(
                    "gives an optimiser a closure", "Compute the loss and call backward before the step."
                )

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "c_return":
            return
        if self._skipped:
            if event == "return" and frame is self._skipped[0]:
                if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(
                    "RETURN"
                ):  # And not an exception.
                    with torch._C.DisableTorchFunction():
                        self._skipped[1]()
                self._skipped = None
                self.tape.pauses -= 1
        elif not (self.tape.pauses or self.tape.problem or library_of(frame.f_code.co_filename) == "capture"):
            if event == "call":
                self._on_call(frame)
            elif event == "c_call":
                self._on_builtin(value, library_of(frame.f_code.co_filename))
            elif event == "return" and value is not None and frame.f_back:
                self.watch.follow(value, frame.f_back.f_code)

    def _on_call(self, frame: FrameType) -> None:
        code, optimizer = frame.f_code, self._stepping
        if optimizer is not None and code is type(optimizer).step.__wrapped__.__code__:
            self._stepping = None
            with self._skipping(frame, lambda: step.finish()):
                is_stock = formula_for(optimizer)
                self._hand_over(
                    optimizer, _GROUPS_AND_STATE if is_stock else _GROUPS, is_read_late=not is_stock
                )
                self.steps.append(step := Step(optimizer, self.numbers))
        elif code.co_name == "step" and isinstance(scheduler := frame.f_locals.get("self"), LRScheduler):
            if any(frame.f_locals[name] is not None for name in code.co_varnames[1 : code.co_argcount]):
                self.tape.refuse("gives a scheduler's step an argument", _OUTSIDE)
            with self._skipping(frame, lambda: groups.take_back(_SCHEDULED)):
                self._hand_over(scheduler.optimizer, _GROUPS, is_read_late=True, may_follow=True)
                self.schedulers.append(scheduler)
                groups = Groups(scheduler.optimizer, self.numbers)
        elif code.co_filename.endswith(("importlib._bootstrap>", "warnings.py")):
            with self._skipping(frame, lambda: None):
                pass
        else:
            self.ran_users_code = self.ran_users_code or is_users(code.co_filename)
            self.watch.enter(frame)

    @contextlib.contextmanager
    def _skipping(self, frame: FrameType, afterwards: Callable[[], None]) -> Iterator[None]:
        self.tape.pauses += 1
        self._skipped = frame, afterwards
        with torch._C.DisableTorchFunction():
            yield

    def _hand_over(self, optimizer: Any, names: Any, is_read_late: bool, may_follow: bool = False) -> None:
        """Code that a replay calls finds the rates as they were before the call."""
        self.watch.reach(optimizer, names)
        for group in optimizer.param_groups if is_read_late else ():
            for key, value in group.items():
                is_new = self.watch.slots.get(Slot(group, key, True)) is not value
                if is_new and not (may_follow and is_unknown(value)):
                    self.tape.refuse(
                        f"changes an optimiser's {key} before torch's own code reads it", _OUTSIDE
                    )

    def _on_builtin(self, function: Any, library: str) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        is_read = name in _READERS or (name == "data_ptr" and not library)
        if isinstance(owner, Tensor) and (
            is_read or (name == "numpy" and not torch._C._len_torch_function_stack())
        ):
            self.tape.refuse(*READS_VALUE)
        elif name in ("append", "extend") and not library and isinstance(owner, list | collections.deque):
            self._grown.setdefault(id(owner), (owner, users_line()))
        elif isinstance(owner, torch.Generator) and name in _SEEDERS:
            self.tape.refuse(f"calls a generator's {name}", _OUTSIDE)
        elif name in _INPUT_AND_OUTPUT or (owner is time and name in _CLOCKS and library in ("", "python")):
            self.tape.refuse(f"calls {name}()", _OUTSIDE)
