"""Notes each of torch's operations while it really runs, and can take back what they wrote."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from canter.capturing.recording.frames import caller, library_of, unhooked, users_line
from canter.capturing.views import Buffer, Call, Exact, View, views_in

aten = torch.ops.aten
PLAIN = (Tensor, torch.nn.Parameter)
_SIMPLE = (int, str, type(None), complex, torch.dtype, torch.device, torch.layout, torch.memory_format, type)
# torch's functions whose only reads of a tensor are checks that raise.
_CHECKERS = ("distributions/distribution.py", "distributions/uniform.py", "distributions/geometric.py")
_ABOUT_FORM = (
    "promote_types",
    "result_type",
    "can_cast",
    "is_same_size",
    "_has_compatible_shallow_copy_type",
)
READS_VALUE = (
    "reads a tensor's value in Python",
    "Return the tensor and read it outside, or choose with torch.where.",
)
RETURN_IT = "Return the value, and keep it outside the function."


class Problem(NamedTuple):
    """Why a function cannot be captured."""

    cause: str
    remedy: str
    place: str = ""
    may_pass: bool = False  # As when something is set up on the first call.


@functools.cache
def name_of(operation: Any) -> str:
    return operation.__name__.split(".")[0].removesuffix("_")


@functools.cache
def _tags(operation: Any) -> set[str]:
    return {tag.name for tag in getattr(operation, "tags", ())}


@functools.cache
def is_random(operation: Any) -> bool:
    return "nondeterministic_seeded" in _tags(operation)


@functools.cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operation._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def flat(results: Any) -> list[Any]:
    if isinstance(results, tuple | list):
        return [each for part in results for each in flat(part)]
    return [results]


def is_traced() -> bool:
    """Whether `capture` or `torch.compile` is recording. Code with a NumPy short cut must then stay in torch."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and isinstance(_get_current_dispatch_mode(), Tape)


def require(test: Tensor, expected: bool, kind: type[Exception], message: str) -> None:
    """On a tape, a check that every replay makes."""
    tape: Any = _get_current_dispatch_mode()
    tape.note(require, test, expected, kind, message)


class Tape(TorchDispatchMode):
    """A dry tape serves to learn a decomposition: it draws no random number, and needs no undoing."""

    def __init__(self, is_dry: bool = False) -> None:
        super().__init__()
        self.is_dry = is_dry
        self.calls: list[Call] = []
        self.places: list[str] = []
        self.buffers: list[Buffer] = []
        self.storages: list[
            Any
        ] = []  # Of outside buffers the storage, and of the others a weak reference to it.
        self.outsiders: dict[
            int, tuple[Tensor, bool]
        ] = {}  # Each that was used, and whether it needed a gradient.
        self.gradients: dict[int, tuple[Tensor, Tensor | None]] = {}  # Each weight, and its `.grad` at first.
        self.generators: dict[torch.Generator, Tensor] = {}
        self.constants: set[int] = set()  # The outside buffers that the function made from Python's data.
        self.adopt: Callable[[Tensor], Tensor | None] = lambda _: None  # Knows the memory of NumPy's arrays.
        self.lasting: Callable[[], Iterable[Any]] = tuple  # Objects from before the call.
        self.problem: Problem | None = None
        self.went_backward = self.saw_gradients = False
        self.pauses = 0  # While above 0, nothing is noted.
        self._numbers: dict[int, int] = {}
        self._derived: dict[int, Any] = {}
        self._journal: dict[Any, tuple[Tensor, Tensor]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would cost a second of imports.

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    def refuse(self, cause: str, remedy: str, place: str | None = None, may_pass: bool = False) -> None:
        """The function goes on to its end as plain torch, so that this call still has its results."""
        self.problem = self.problem or Problem(
            cause, remedy, users_line() if place is None else place, may_pass
        )

    def view(self, tensor: Tensor, is_made: bool = False) -> View:
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(storage._cdata, len(self.buffers))
        if number == len(self.buffers):
            self.buffers.append(Buffer(storage.nbytes(), not is_made, storage.device))
            self.storages.append(StorageWeakRef(storage) if is_made else storage)
        elif storage.nbytes() > self.buffers[number].size:
            self.buffers[number] = self.buffers[number]._replace(size=storage.nbytes())
        return View(number, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)  # type: ignore[arg-type]

    def buffer_of(self, tensor: Tensor) -> int | None:
        return self._numbers.get(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else None

    def note(self, operation: Any, *args: Any, writes: Any = ()) -> None:
        """Puts a function of ours on the tape, without calling it."""
        with self.paused(), torch._C.DisableTorchFunction():
            self._append(Call(operation, self._operand(args), (), (), tuple(views_in(self._operand(writes)))))

    def meet(self, tensor: Tensor, for_gradient: bool = False) -> None:
        """Remembers how a tensor from before the call stands, the first time that it is seen."""
        key = id(tensor)
        self.saw_gradients |= for_gradient
        if (key in self._derived and self._derived[key]() is tensor) or not self._is_plain(tensor):
            return
        if key in self.outsiders or self.buffers[self.view(tensor).buffer].is_outside:
            self.outsiders.setdefault(key, (tensor, tensor.requires_grad))
            if key not in self.gradients and tensor.is_leaf and (tensor.requires_grad or for_gradient):
                self.gradients[key] = tensor, tensor.grad

    def undo(self) -> None:
        for place, before in reversed(self._journal.values()):
            place.copy_(before)
        for generator, state in self.generators.items():
            generator.set_state(state)
        self._journal.clear()

    @unhooked
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "profiler" or name_of(operation) in _ABOUT_FORM:
            return operation(*args, **kwargs)
        self.pauses += 1
        try:
            with torch._C.DisableTorchFunction():
                return self._run(operation, args, kwargs, is_noted=self.pauses == 1 and not self.problem)
        finally:
            self.pauses -= 1

    def _run(self, operation: Any, args: Any, kwargs: dict[str, Any], is_noted: bool) -> Any:
        places = _written_arguments(operation)
        written: Any = places and flat(
            [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
        )
        if operation is aten.native_batch_norm.default and args[5]:  # Its schema does not say so.
            written = args[3:5]
        written = [each for each in written if each is not None]
        if is_noted and operation is aten.lift_fresh.default:
            return self._lift(args[0])
        if is_noted:
            operands = self._operand(args), self._operand(tuple(kwargs.items()))
            self._inspect(operation, args)
        if self.is_dry and is_random(operation):
            result = args[0]
        else:
            if not self.is_dry and (written or is_random(operation)):
                self._prepare_undoing(operation, args, kwargs, written)
            result = operation(*args, **kwargs)
        if not is_noted or self.problem:
            return result
        tensors = (
            [] if result is None else [each if isinstance(each, Tensor) else None for each in flat(result)]
        )
        if not all(each is None or self._is_plain(each) for each in tensors):
            return result
        known = len(self.buffers)
        outputs = tuple(None if each is None else self.view(each, is_made=True) for each in tensors)
        self._derived.update((id(each), weakref.ref(each)) for each in tensors if each is not None)
        self.went_backward |= torch._C._current_graph_task_id() != -1
        is_view = not written and len(self.buffers) == known and any(outputs)
        if not (
            is_view or "inplace_view" in _tags(operation) or operation is aten._local_scalar_dense.default
        ):
            writes = tuple(map(self.view, written))
            if "out" in kwargs:  # It may have been resized.
                operands = operands[0], self._operand(tuple(kwargs.items()))
            self._append(Call(operation, *operands, outputs, writes))
        return result

    def _lift(self, tensor: Tensor) -> Tensor:
        """A tensor that was made from a list, a number or an array, before we could see it."""
        if (adopted := self.adopt(tensor)) is not None:
            self._derived[id(adopted)] = weakref.ref(adopted)
            return adopted
        self.constants.add(self.view(tensor).buffer)
        if not tensor.untyped_storage().resizable():  # It shares an array's memory.
            self._derived[id(tensor)] = weakref.ref(tensor)
            return tensor
        copy = self._run(aten.clone.default, (tensor,), {}, True)  # Each call starts from the same numbers.
        self.outsiders.pop(id(tensor), None)
        return copy

    def _append(self, call: Call) -> None:
        self.calls.append(call)
        self.places.append("" if self.is_dry else users_line())

    def _operand(self, value: Any) -> Any:
        if type(value) is int or value is None:
            return value
        if isinstance(value, Tensor):
            self.meet(value)
            return None if self.problem else self.view(value)
        if isinstance(value, tuple | list):
            return tuple([self._operand(each) for each in value])
        if isinstance(value, torch.Generator) and not self.is_dry:  # It comes in a new wrapper each time.
            for each in self.lasting():
                if isinstance(each, torch.Generator) and each._cdata == value._cdata:  # type: ignore[attr-defined]
                    return each
            self.refuse("makes a generator of its own", "Make it once, outside the function.")
        if not isinstance(value, (*_SIMPLE, float, torch.Generator, torch.optim.Optimizer)):
            self.refuse(f"gives torch a {type(value).__name__}", "Make that call outside the function.")
        return Exact(value) if isinstance(value, float) else value

    def _is_plain(self, tensor: Tensor) -> bool:
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if (
            type(tensor) not in PLAIN
            or not is_dense
            or tensor.is_conj()
            or tensor.is_neg()
            or tensor._is_zerotensor()
        ):
            self.refuse(
                f"uses a {type(tensor).__name__} that is not a plain dense tensor", "Use plain tensors."
            )
        elif not (tensor.is_cpu or tensor.is_cuda):
            self.refuse(f"runs on {tensor.device}", "")
        return not self.problem

    def _inspect(self, operation: Any, args: Any) -> None:
        tags, name = _tags(operation), name_of(operation)
        if self.problem:
            return
        if _gives_python_values(operation):
            code = caller().f_code
            is_check = (
                code.co_filename.replace("\\", "/").endswith(_CHECKERS) or code.co_name == "gaussian_nll_loss"
            )
            if is_check and library_of(code.co_filename) == "torch" and args[0].dtype is torch.bool:
                message = "torch's check of the values failed; call the function uncaptured to see them"
                self._append(
                    Call(require, (self.view(args[0]), bool(args[0]), ValueError, message), (), (), ())
                )
            else:
                self.refuse(*READS_VALUE)
        elif "dynamic_output_shape" in tags:
            if name != "index" or any(each is not None and each.element_size() == 1 for each in args[1]):
                self.refuse(
                    "makes a tensor whose shape depends on data", "Keep the shape, and mask with torch.where."
                )
        elif "inplace_view" in tags and name != "detach" and id(args[0]) in self.outsiders:
            self.refuse(
                f"changes the shape of a tensor from outside, with {name}_",
                "Use the form that is not in place.",
            )

    def _prepare_undoing(
        self, operation: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]
    ) -> None:
        for generator in (*args, *kwargs.values()) if is_random(operation) else ():
            if isinstance(generator, torch.Generator) and generator not in self.generators:
                self.generators[generator] = generator.get_state()
        for tensor in written:
            if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
                continue
            storage = tensor.untyped_storage()
            number = self._numbers.get(storage._cdata)
            if number is None or self.buffers[number].is_outside:
                sizes = [
                    size if stride else min(size, 1)
                    for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
                ]
                offset = int(tensor.storage_offset())
                view = View(storage._cdata, offset, tuple(sizes), tensor.stride(), tensor.dtype)
                if view not in self._journal:
                    place = view.on(bytes_of(storage))
                    self._journal[view] = place, place.clone()

    def written_buffers(self) -> set[int]:
        return {view.buffer for call in self.calls for view in call.writes}

    def used_buffers(self) -> set[int]:
        return {view.buffer for call in self.calls for view in views_in(call[1:])}


def bytes_of(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@functools.cache
def _gives_python_values(operation: Any) -> bool:
    return not all("Tensor" in str(result.type) for result in operation._schema.returns)
