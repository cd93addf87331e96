"""One call of a function as plain torch, and all that a replay needs to know of it."""

import contextlib
import copy
import gc
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.capturing.recording.arguments import StandIns
from canter.capturing.recording.arrays import IN_NUMPY
from canter.capturing.recording.monitor import Monitor
from canter.capturing.recording.numbers import Numbers, is_unknown, unwrapped
from canter.capturing.recording.optimizers import step_in_torch
from canter.capturing.recording.results import Recipe, Recipes
from canter.capturing.recording.state import MISSING, Slot, Watch, random_state
from canter.capturing.recording.tape import READS_VALUE, RETURN_IT, Problem, Tape, is_random
from canter.capturing.recording.trees import Identity, Leaves, entries, equal
from canter.capturing.views import View

_NO_NAMES = (lambda: None).__code__
_GLOBAL_HOOKS = [
    hooks
    for module in (sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"])
    for name, hooks in vars(module).items()
    if name.startswith("_global_") and name.endswith("hooks")
]


class Stores:
    """What a call leaves in Python: entries written into its arguments, and attributes or variables assigned."""

    def __init__(self) -> None:
        self.entries: list[
            tuple[int, Any, Recipe | None]
        ] = []  # The container's place, the key; None to delete.
        self.slots: list[tuple[Slot, Recipe]] = []

    def apply(self, tensors: list[Any], leaves: Leaves) -> None:
        for place, key, recipe in self.entries:
            container = leaves.containers[place]
            parts: Any = container if type(container) is list else entries(container)
            if recipe is None:
                parts.pop(key, None)
            else:
                parts[key] = recipe(tensors, leaves)
        for slot, recipe in self.slots:
            slot.set(recipe(tensors, leaves))


class Recording:
    """Making one calls the function, once. If there is a `problem`, that call stands, and `value` is its result."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], inputs: Sequence[Slot]
    ) -> None:
        self.tape = tape = Tape()
        self.numbers, self.watch = Numbers(tape), Watch(tape)
        self.monitor = Monitor(self.watch, self.numbers)
        self.given = StandIns(args, kwargs, inputs, self.numbers)
        self.stores, self.unsettled = Stores(), ""  # The second names a change that a replay could not make.
        self._start(function)
        drawn, results = [random_state(random), random_state(np.random)], [None]
        try:
            with self.monitor.listening():
                results[0] = function(*self.given.args, **self.given.kwargs)
        except BaseException:
            tape.refuse("raised an error", "")
            raise
        finally:
            self.numbers.is_open = False
            tape.adopt, tape.lasting = lambda _: None, tuple
            self._finish(results, drew=drawn != [random_state(random), random_state(np.random)])

    @property
    def problem(self) -> Problem | None:
        return self.tape.problem

    def undo(self) -> None:
        """Puts tensors, gradients, generators and optimisers back. Python's own state stays as the call left it."""
        with torch.no_grad():
            self.tape.undo()
        for weight, gradient in self.tape.gradients.values():
            weight.grad = gradient
        for step in reversed(self.monitor.steps):
            step.undo()

    @contextlib.contextmanager
    def first_gradients(self) -> Iterator[None]:
        """Within the block, each `.grad` is the tensor that it was before the call."""
        last = [(weight, weight.grad) for weight, _ in self.tape.gradients.values()]
        for weight, gradient in self.tape.gradients.values():
            weight.grad = gradient
        yield
        for weight, gradient in last:
            weight.grad = gradient

    def reschedule(self) -> None:
        """After the first replay, puts back the rates that schedulers had set and `undo` took away."""
        for step in self.monitor.steps:
            for group, after in zip(step.optimizer.param_groups, step.undone, strict=False):
                group.update(after)

    def _start(self, function: Any) -> None:
        for slot, (value, stand_in) in self.given.slots.items():
            if stand_in is not value:
                slot.set(stand_in)
        for root in (
            function,
            *_GLOBAL_HOOKS,
            *(each.thing for each in self.given.leaves.form if type(each) is Identity),
        ):
            self.watch.reach(root, _NO_NAMES)
        generators = [torch.default_generator, *torch.cuda.default_generators]
        self.tape.generators.update({generator: generator.get_state() for generator in generators})
        self.tape.lasting = lambda: (*generators, *self.watch.known.values())
        self.tape.adopt = self._adopt

    def _adopt(self, tensor: Tensor) -> Tensor | None:
        adopted = self.given.in_array(tensor)
        if adopted is None and self.given.arrays and not tensor.untyped_storage().resizable():
            array = tensor.numpy()
            if not any(
                isinstance(each, np.ndarray) and np.may_share_memory(each, array)
                for each in self.watch.known.values()
            ):
                self.tape.refuse(*IN_NUMPY)
        return adopted

    def _refuse(self, cause: str, remedy: str, place: str = "", may_pass: bool = False) -> None:
        self.tape.refuse(cause, remedy, place, may_pass)

    def _finish(self, results: list[Any], drew: bool) -> None:
        recipes = Recipes(self.given, self.numbers, self.watch.known, self.monitor.arrays)
        self.result = recipes.of(results.pop(), is_result=True)
        self.results = len(recipes.tensors)  # The first so many of the tensors.
        if recipes.strangers:
            self._refuse(
                f"returns a {recipes.strangers[0].__name__}", "Return tensors, or containers of them."
            )
        self._find_stores(recipes)
        self._check_python(recipes, drew)
        self._check_tensors(recipes)
        self.form, self.has_formulas, tensors = recipes.form, bool(recipes.formulas), recipes.tensors
        if not self.problem:
            self.outputs: list[View] = [self.tape.view(tensor) for tensor in tensors]
            self.gradients = self._new_gradients()
            # Copies, so that only a tensor that was stored where we cannot see it keeps its memory alive.
            tensors = [
                t.detach() if self.tape.buffers[v.buffer].is_outside else t.detach().clone()
                for t, v in zip(tensors, self.outputs, strict=True)
            ]
        leaves = copy.copy(self.given.leaves)
        leaves.numbers = None  # type: ignore[assignment]
        self.stores.apply(tensors, leaves)
        self.value = self.result(tensors, leaves)
        recipes.tensors.clear()
        self.monitor.arrays.clear()
        self.given.containers.clear()
        self.given.args = self.given.kwargs = self.given.entries = None  # type: ignore[assignment]
        self.given.slots = dict.fromkeys(self.given.slots, (None, None))
        if not self.problem and self._has_escapes():
            self._refuse("keeps a tensor where a replay could not put the next one", RETURN_IT, may_pass=True)

    def _find_stores(self, recipes: Recipes) -> None:
        given, watch = self.given, self.watch
        for place, (container, before) in enumerate(zip(given.containers, given.entries, strict=True)):
            after = entries(container) or {}
            if type(container) is list and len(after) != len(before):
                self.stores.entries.append((place, slice(None), recipes.of(list(container))))
                continue
            self.stores.entries += [(place, key, None) for key in before.keys() - after.keys()]
            changed = [key for key, value in after.items() if before.get(key, MISSING) is not value]
            self.stores.entries += [(place, key, recipes.of(after[key])) for key in changed]
        # The stand-ins for containers are not state.
        copies = {id(each) for container in given.containers for each in (container, entries(container))}
        watch.slots = {slot: value for slot, value in watch.slots.items() if id(slot.owner) not in copies}
        for key in copies:
            watch.sizes.pop(key, None)
        before = watch.slots | {slot: stand_in for slot, (_, stand_in) in given.slots.items()}
        for container, keys in watch.sizes.values():
            if isinstance(container, dict) and (added := dict.keys(container) - set(keys)):
                self.unsettled = "adds to a dict, or gives an object a new attribute"
                before |= {
                    Slot(container, key, True): MISSING for key in added if type(container[key]) is Tensor
                }
            elif len(container) > len(keys):
                self._refuse(f"appends to a {type(container).__name__}", RETURN_IT)
            elif len(container) < len(keys):
                self.unsettled = f"removes from a {type(container).__name__}"
        for slot, old in before.items():
            self._find_store(slot, old, recipes)
        for step_or_scheduler in self.monitor.schedulers + self.monitor.steps:
            for group in step_or_scheduler.optimizer.param_groups:
                group.update({key: unwrapped(value) for key, value in group.items()})

    def _find_store(self, slot: Slot, old: Any, recipes: Recipes) -> None:
        new, strangers = slot.get(), len(recipes.strangers)
        if is_unknown(new):
            slot.set(unwrapped(new))
        elif new is old and slot in self.given.slots:
            if self.given.slots[slot][0] is not old:
                slot.set(self.given.slots[slot][0])
        elif new is MISSING and old is not MISSING:
            self.unsettled = f"deletes {slot}"
        elif slot in self.given.slots or not equal(old, new):
            self.stores.slots.append((slot, recipes.of(new)))
            if len(recipes.strangers) > strangers:
                self.stores.slots.pop()
                self.unsettled = f"assigns a new {recipes.strangers[-1].__name__} to {slot}"

    def _check_python(self, recipes: Recipes, drew: bool) -> None:
        if recipes.strangers and not self.unsettled:
            self._refuse(f"writes a {recipes.strangers[0].__name__} into an argument", "Write tensors only.")
        for key in self.monitor.arrays.keys() - recipes.returned_arrays:
            self._refuse(*READS_VALUE, self.monitor.arrays[key][2])
        changed = [each for each in self.watch.digests.values() if each.summarize(each.thing) != each.value]
        if drew or any(each.summarize is random_state for each in changed):
            self._refuse(
                "draws from Python's or NumPy's random numbers", "Draw with torch, or pass the draws in."
            )
        elif changed:
            self._refuse(f"changes a {type(changed[0].thing).__name__}", RETURN_IT, may_pass=True)
        stepped = {id(vars(scheduler)) for scheduler in self.monitor.schedulers}
        reads = [
            slot
            for slot in self.watch.slots
            if id(slot.owner) in stepped and slot.key in ("last_epoch", "_last_lr")
        ]
        try:
            for formula in (
                *recipes.formulas,
                *(each for each, _ in self.numbers.conditions + self.numbers.feeds),
            ):
                formula(self.given.leaves.numbers)
        except LookupError:
            self.numbers.conditions.clear()
            reads.append(Slot(None, "lr", False))
        if reads:
            self._refuse("uses a rate that its scheduler's step sets", "Step the scheduler last, or outside.")

    def _check_tensors(self, recipes: Recipes) -> None:
        tape = self.tape
        for original, tensor, view in zip(
            self.given.leaves.tensors, self.given.tensors, self.given.views, strict=True
        ):
            if type(original) is Tensor and (tensor.requires_grad or tensor.stride() != view.strides):
                original.data = tensor.data if tensor.stride() != view.strides else original.data
                original.requires_grad_(tensor.requires_grad and tensor.is_leaf).grad = (
                    tensor.grad if tensor.is_leaf else None
                )
                self._refuse("makes an argument require a gradient", "Use `x = x.detach().requires_grad_()`.")
        if self.problem:
            return
        if not tape.went_backward and any(tensor.grad_fn for tensor in recipes.tensors):
            remedy = "Call backward inside it, or detach the result, or call it under torch.no_grad()."
            self._refuse("hands back a tensor that a backward pass could still go through", remedy)
        if any(tensor.requires_grad != before for tensor, before in tape.outsiders.values()):
            self.unsettled = "changes which tensors require a gradient"
        if tape.constants & tape.written_buffers():
            self._refuse("writes into a NumPy array", "Keep that state in a tensor.")
        if not any(is_random(call.operation) or call.operation is step_in_torch for call in tape.calls):
            tape.generators.clear()  # Another thread's draws are not ours to take back.

    def _new_gradients(self) -> list[tuple[Tensor, View | None]]:
        """Each weight whose `.grad` is another tensor than before, and where that lies."""
        changed = [weight for weight, before in self.tape.gradients.values() if weight.grad is not before]
        views = [None if weight.grad is None else self.tape.view(weight.grad) for weight in changed]
        if any(view and self.tape.buffers[view.buffer].is_outside for view in views):
            self._refuse(
                "makes a lasting tensor a weight's `.grad`",
                "Do that once, outside the function.",
                may_pass=True,
            )
        if any(weight.grad is not None and weight.grad.requires_grad for weight in changed):
            self._refuse("leaves gradients that have gradients", "Use torch.autograd.grad for those.")
        return list(zip(changed, views, strict=True))

    def _has_escapes(self) -> bool:
        lent = {view.buffer for _, view in self.gradients if view}
        made = [
            storage
            for i, storage in enumerate(self.tape.storages)
            if not self.tape.buffers[i].is_outside and i not in lent
        ]
        for generation in 0, 2:
            if all(storage.expired() for storage in made):
                return False
            gc.collect(generation)
        return not all(storage.expired() for storage in made)
