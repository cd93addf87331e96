"""The captured function: for each call it replays a plan, records a new one, or calls plain torch and says why."""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from canter.capturing.recording.arguments import leaves_of
from canter.capturing.recording.frames import library_of
from canter.capturing.recording.monitor import without_collection
from canter.capturing.recording.recorder import Recording
from canter.capturing.recording.state import Slot
from canter.capturing.recording.tape import Problem
from canter.capturing.recording.trees import Identity, Leaves, is_constant
from canter.capturing.running.graphs import NoGraph
from canter.capturing.running.plan import Plan, meets
from canter.core.errors import UsageError

_MOST_PLANS = 64
# A recording costs as much as a hundred calls may. There are so many to start with, and calls earn more.
_RECORDINGS, _CALLS_FOR_A_RECORDING = 48, 100
_MOST_UNSETTLED = 3  # Calls in a row that set something up.


class _Refusal(NamedTuple):
    """For the calls that meet these conditions, the function runs as plain torch."""

    conditions: Sequence[Any]
    problem: Problem


class Captured:
    """What `capture` returns. Call it as you would the function, which is its `__wrapped__`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], strict: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self._strict, self._lock = strict, threading.RLock()
        self._plans: dict[Any, list[Plan]] = {}  # By the form of the arguments.
        self._refusals: dict[Any, list[_Refusal]] = {}
        self._programs: dict[Any, Any] = {}
        self._inputs: list[Slot] = []  # Python state that has been seen to change.
        self._problems: list[Problem] = []
        self._calls = self._recordings = self._unsettled = 0
        self._next_audit, self._change = 2, ""
        self._is_quiet = self._is_off = False
        self._served: Plan | None = None  # The plan that was last replayed, if it is kept.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_transformed = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
        if torch.compiler.is_compiling() or is_transformed:  # Also inside another captured function.
            return self.__wrapped__(*args, **kwargs)
        with self._lock:
            self._calls += 1
            try:
                leaves = leaves_of(args, kwargs, self._inputs)
            except RuntimeError:  # A sparse or nested tensor has no strides.
                return self._plainly(
                    Problem("is given a tensor that is not dense", "Use dense tensors."), args, kwargs
                )
            form = _form(leaves)
            for plan in self._plans.get(form, ()):
                if plan.suits(leaves):
                    if not plan.is_current():
                        self._forget(plan, form)
                        break
                    if plan.needs_audits and self._calls >= self._next_audit:
                        return self._record(args, kwargs, audited=plan)
                    if not plan.bind(leaves):
                        return self._plainly(_OVERLAP, args, kwargs)
                    self._served = plan
                    return plan.run(leaves)
            for conditions, problem in self._refusals.get(form, ()):
                if meets(conditions, leaves):
                    return self._plainly(problem, args, kwargs)
            return self._record(args, kwargs)

    def explain(self) -> str:
        """The pieces of each plan with their times on its last call, what runs in torch, and why."""
        lines = [f"{self._name()}: {self._calls} calls, of which {self._recordings} were recorded"]
        for number, plan in enumerate((plan for plans in self._plans.values() for plan in plans), 1):
            lines.append(f"plan {number}, which served {plan.calls}:")
            pieces = zip(plan.seconds, plan.program.pieces, strict=True)
            lines += [f"{seconds * 1e6:10.1f} µs  {piece}" for seconds, piece in pieces]
        if self._inputs:
            lines.append(f"read on every call: {', '.join(dict.fromkeys(map(str, self._inputs)))}")
        return "\n".join(lines + [self._message(problem) for problem in self._problems])

    def _forget(self, plan: Plan, form: Any) -> None:
        """A number, a flag or a tensor that has changed once is likely to change again, so it becomes an input."""
        self._plans[form].remove(plan)
        changed = plan.guard.changed()
        self._change = (
            f"{changed[0]} keeps changing" if changed else "what it uses keeps being replaced or changed"
        )
        if all(
            is_constant(value := slot.get()) or (type(value) is Tensor and not value.requires_grad)
            for slot in changed
        ):
            self._add_inputs(changed)

    def _add_inputs(self, slots: Sequence[Slot]) -> None:
        if added := [slot for slot in slots if slot not in self._inputs]:
            self._inputs += added
            self._plans.clear()
            self._refusals.clear()

    def _record(self, args: Any, kwargs: dict[str, Any], audited: Plan | None = None) -> Any:
        leaves = leaves_of(args, kwargs, self._inputs)
        if self._is_off or os.environ.get("CANTER_CAPTURE") == "0" or _is_elsewhere(leaves):
            return self.__wrapped__(*args, **kwargs)
        if not audited and self._recordings >= _RECORDINGS + self._calls // _CALLS_FOR_A_RECORDING:
            cause = self._change or "its arguments keep taking new shapes, ints or strings"
            remedy = "Pass what changes as a tensor or a float, and keep the shapes few."
            problem = Problem(f"must be recorded again and again, because {cause}", remedy)
            return self._plainly(problem, args, kwargs)
        # Some state is beyond the watch, so the function is recorded again at growing gaps, and compared.
        if self._calls >= self._next_audit:
            self._next_audit = 3 if self._calls < 3 else 20 * self._calls + 1 + self._calls % 2
        self._recordings += 1
        form, recording = _form(leaves), Recording(self.__wrapped__, args, kwargs, self._inputs)
        if audited:
            self._plans[form].remove(audited)
        if place := recording.numbers.fixed_at:
            self._change = f"it needs the very value of a number that changes, at {place}"
        with (
            without_collection()
        ):  # Lowering makes many small objects, and a full collection takes as long as it.
            outcome = self._plan_of(recording, leaves, audited)
        if isinstance(outcome, Plan):
            return self._start(outcome, recording, form, leaves)
        if not outcome.may_pass or self._unsettled >= _MOST_UNSETTLED:
            if self._strict and outcome.remedy:
                recording.undo()
            conditions = () if outcome is _HIDDEN else recording.numbers.conditions
            self._refusals.setdefault(form, []).append(_Refusal(conditions, outcome))
            self._report(outcome)
        return recording.value

    def _plan_of(self, recording: Recording, leaves: Leaves, audited: Plan | None) -> Plan | Problem:
        problem = recording.problem
        self._unsettled = self._unsettled + 1 if recording.unsettled or (problem and problem.may_pass) else 0
        if problem:
            return problem
        if self._unsettled >= _MOST_UNSETTLED:
            return Problem(f"{recording.unsettled} on every call", "Do that outside the function.")
        try:
            plan = Plan(recording, self._programs)
        except NoGraph as error:
            return error.args[0]
        if audited and not recording.unsettled and not audited.agrees_with(plan):
            return _HIDDEN
        plan.calls = audited.calls if audited else 0
        with recording.first_gradients():
            return plan if plan.bind(leaves, is_first=True) else _OVERLAP

    def _start(self, plan: Plan, recording: Recording, form: Any, leaves: Leaves) -> Any:
        """Takes the recorded call back and replays it, so that no result depends on which calls were recorded."""
        recording.undo()
        if not recording.unsettled:
            self._plans.setdefault(form, []).append(plan)
            self._served = plan
        if sum(map(len, self._plans.values())) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        if len(self._programs) > _MOST_PLANS:
            del self._programs[next(iter(self._programs))]
        self._add_inputs([slot for slot, _ in recording.stores.slots])
        value = plan.run(leaves, is_first=True)
        recording.reschedule()
        return value

    def _plainly(self, problem: Problem, args: Any, kwargs: dict[str, Any]) -> Any:
        self._report(problem)
        return self.__wrapped__(*args, **kwargs)

    def _report(self, problem: Problem) -> None:
        if self._strict and problem.remedy:
            raise UsageError(self._message(problem))
        if problem not in self._problems:
            self._problems.append(problem)
            if problem is _HIDDEN or (problem.remedy and len(self._problems) == 1 and not self._is_quiet):
                frame, level = sys._getframe(), 1
                while library_of(frame.f_code.co_filename) == "capture" and frame.f_back:
                    frame, level = frame.f_back, level + 1
                warnings.warn(f"{self._message(problem)} It runs as plain torch.", stacklevel=level)

    def _message(self, problem: Problem) -> str:
        code = getattr(self.__wrapped__, "__code__", None)
        place = problem.place or (code and f"{code.co_filename}:{code.co_firstlineno}")
        subject = f"{self._name()} ({place})" if place else self._name()
        return f"{subject} cannot be captured: it {problem.cause}. {problem.remedy}"

    def _name(self) -> str:
        return getattr(self, "__qualname__", type(self.__wrapped__).__name__)

    def __get__(self, owner: Any, kind: Any = None) -> "Captured":
        """As a method, each object gets plans of its own."""
        if owner is None or not hasattr(self.__wrapped__, "__get__"):
            return self
        name = f"_captured_{self._name()}"
        if name not in vars(owner) or vars(owner)[name].__wrapped__.__self__ is not owner:
            vars(owner)[name] = Captured(self.__wrapped__.__get__(owner, kind), self._strict)
        return vars(owner)[name]

    def __reduce__(self) -> Any:
        """A copy starts without plans, since they hold addresses."""
        function = self.__wrapped__
        if getattr(sys.modules.get(getattr(function, "__module__", "")), self._name(), None) is self:
            return self._name()
        return Captured, (function, self._strict)


_OVERLAP = Problem("writes to a tensor that shares memory with another one it is given", "Pass a clone.")
_HIDDEN = Problem(
    "did something else than when it was last recorded, through state that cannot be watched, so the calls "
    "in between may have been stale",
    "Pass what changes as an argument.",
)


def modes() -> tuple[Any, ...]:
    """torch's switches that change what a call does."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch._C._is_any_autocast_enabled() and tuple(map(torch.get_autocast_dtype, ("cpu", "cuda"))),
        torch._C._len_torch_dispatch_stack(),
    )


def _form(leaves: Leaves) -> tuple[Any, ...]:
    return *leaves.form, *modes()


def _is_elsewhere(leaves: Leaves) -> bool:
    tensors = leaves.tensors + [each.thing for each in leaves.form if type(each) is Identity]
    return any(isinstance(each, Tensor) and not (each.is_cpu or each.is_cuda) for each in tensors)


@overload
def capture(function: Callable[..., Any], strict: bool = False) -> Captured: ...
@overload
def capture(function: None = None, strict: bool = False) -> Callable[[Callable[..., Any]], Captured]: ...
def capture(function: Callable[..., Any] | None = None, strict: bool = False) -> Any:
    """Record a torch function once, and replay it as machine code. Also a decorator.

    The function may hold a whole update: forward, backward, clipping, optimisers, schedulers and targets. It gives
    the results of plain torch, to rounding, or it runs as plain torch and warns once, with the line and a remedy.
    The result's `explain()` says what became machine code. `CANTER_CAPTURE=0` in the environment turns it off.

    Args:
        function: takes and returns tensors, NumPy arrays, TensorDicts, numbers, and dicts and sequences of them.
        strict: raise `UsageError` in place of the warning.
    """
    if function is None:
        return functools.partial(Captured, strict=strict)
    if not callable(function):
        raise TypeError(
            f"capture takes a function, not a {type(function).__name__}. Pass `update`, not `update(batch)`."
        )
    return Captured(function, strict)
