"""Turns each recorded call into statements by the table of operations, or leaves it to torch."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from canter.capturing.lowering.ir import TYPES
from canter.capturing.lowering.operations import OPERATIONS, InTerms
from canter.capturing.lowering.statements import InTorch, Statements, Unsupported
from canter.capturing.recording.optimizers import step_in_torch
from canter.capturing.recording.tape import Tape, is_random, name_of
from canter.capturing.views import Buffer, Call, View, dense_strides, mapped, views_in

_CONSTANTS = ("arange", "linspace", "logspace", "eye", "iota", "tril_indices", "triu_indices")
# Where the operations on bare primitives, which torch's decompositions use, mean what ATen's do.
_PRIMITIVES = """convert_element_type where add sub mul neg abs exp expm1 log log1p tanh erf floor sign
    maximum minimum lt le gt ge eq ne bitwise_and bitwise_or bitwise_not clone""".split()


def lower(calls: Sequence[Call], buffers: Sequence[Buffer], lanes: int) -> Statements:
    to = Statements(buffers, lanes)
    for to.position, call in enumerate(calls):
        for each in _one_by_one(call):
            before = len(to.items)
            try:
                _lower(to, each)
            except Unsupported as reason:
                del to.items[before:]
                to.copies.clear()
                to.add(InTorch(each, str(reason), to.position))
    return to


def _one_by_one(call: Call) -> list[Call]:
    """An operation on lists of tensors, such as `_foreach_mul_`, as one call for each."""
    name = name_of(call.operation)
    single = name.removeprefix("_foreach_")
    if single == name or single not in OPERATIONS or (single.startswith("addc") and len(call.args) > 3):
        return [call]
    parts = []
    for place, out in enumerate(call.outputs or call.writes):
        args = tuple(each[place] if type(each) is tuple else each for each in call.args)
        args = args[:2] if single == "norm" else args
        operation = getattr(torch.ops.aten, "linalg_vector_norm" if single == "norm" else single)
        parts.append(Call(operation, args, call.options, (out,), call.writes[place : place + 1]))
    return parts


def _lower(to: Statements, call: Call) -> None:
    operation, name = call.operation, name_of(call.operation)
    if any(view.dtype not in TYPES for view in views_in(call[1:])):
        raise Unsupported("its dtype is not lowered")
    options = tuple(option for option in call.options if option[1] not in call.writes)  # Without `out=`.
    if name in _CONSTANTS and (out := call.outputs[0]) and not any(views_in(call.args)):
        values = (
            operation(*mapped(call.args, _same), **dict(mapped(options, _same))) if not call.writes else None
        )
        if values is not None and out.numel:
            to.copy(out, to.constant(values.numpy().tobytes(), out.dtype, out.shape))
            return
    entry = OPERATIONS.get(name) if _is_known(operation, name) else None
    if operation is step_in_torch:
        raise Unsupported("an optimiser other than Adam, AdamW, SGD and RMSprop")
    if entry is None and inspect.isfunction(operation):
        entry = InTerms(operation)
    if entry is None or (is_random(operation) and call.writes):
        if is_random(operation) or name in ("_standard_gamma_grad", "_dirichlet_grad"):
            raise Unsupported("a random draw" if is_random(operation) else "the gradient of a random draw")
        raise Unsupported(f"{name} is not in the table of operations")
    if isinstance(entry, InTerms):
        _compose(to, entry.function or _decomposition(operation), call._replace(options=options))
    else:
        entry(
            to,
            call.outputs[0] if call.outputs else None,
            *mapped(call.args, _same),
            **dict(mapped(options, _same)),
        )


def _same(view: View) -> View:
    return view


def _is_known(operation: Any, name: str) -> bool:
    namespace = getattr(operation, "namespace", "aten")
    return namespace == "aten" or (namespace == "prims" and name in _PRIMITIVES)


def _decomposition(operation: Any) -> Any:
    packet = getattr(torch.ops.aten, name_of(operation))
    for overload in getattr(operation, "_overloadname", "default"), "default":
        if function := decomposition_table.get(getattr(packet, overload, operation)):
            return function
    raise Unsupported("torch has no decomposition of it")


def _compose(to: Statements, function: Any, call: Call) -> None:
    """Lowers the calls that `function` makes, and copies its results to where those of `call` belong."""
    operands: list[View] = []

    def numbered(view: View) -> View:
        operands.append(view)
        return View(len(operands) - 1, 0, *view[2:])

    # By their text, which tells 1 from 1.0.
    arguments = mapped((call.args, call.options), numbered)
    calls, sizes, results = _trace(function, arguments, repr(arguments), torch.get_default_dtype())
    places = [(view.buffer, view.offset * view.dtype.itemsize) for view in operands]
    places += [(to.buffer(size), 0) for size in sizes[len(operands) :]]

    def placed(view: View) -> View:
        buffer, start = places[view.buffer]
        return View(buffer, view.offset + start // view.dtype.itemsize, *view[2:])

    for inner in calls:
        inner = Call(inner.operation, *mapped(inner[1:], placed))
        if is_random(inner.operation):
            to.add(InTorch(inner, "a random draw", to.position))
        else:
            _lower(to, inner)
    for out, result in zip(call.outputs, mapped(results, placed), strict=False):
        if out and result and out.numel:
            if out.shape != result.shape:  # The same elements in the same order, grouped in another way.
                result = to.copy(to.temporary(result.shape, result.dtype), result)
                result = result.laid(out.shape, dense_strides(out.shape))
            to.copy(out, result)


@functools.lru_cache(maxsize=1024)
def _trace(function: Any, arguments: Any, *_: Any) -> tuple[list[Call], list[int], tuple[View | None, ...]]:
    """What `function` does, learned from calling it on zeros."""
    tape = Tape(is_dry=True)

    def zeros(view: View) -> torch.Tensor:
        tensor = view.on(torch.zeros(view.span()[1], dtype=torch.uint8))
        tape.view(tensor)
        return tensor

    args, options = mapped(arguments, zeros)
    try:
        with tape:
            results = function(*args, **dict(options))
    except (RuntimeError, IndexError, ZeroDivisionError, AssertionError, TypeError) as error:
        raise Unsupported(f"an unusual form ({error})") from None
    results = results if isinstance(results, tuple | list) else [results]
    views = tuple(None if each is None else tape.view(each) for each in results)
    given = len(list(views_in(arguments)))
    if tape.problem or any(buffer.is_outside for buffer in tape.buffers[given:]):
        raise Unsupported("its decomposition cannot be recorded")
    return tape.calls, [buffer.size for buffer in tape.buffers], views
