"""The kinds of rule by which an operation becomes statements. Each takes the list, the result and the arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from canter.capturing.lowering import maths
from canter.capturing.lowering.ir import Lanes
from canter.capturing.lowering.statements import Statement, Statements, Unsupported
from canter.capturing.views import View

Rule = Callable[..., None]
_LONGEST_SCAN = 256


class IndexOutOfRange(IndexError, RuntimeError):
    """torch raises the one for some operations, and the other for the rest."""


def pointwise(formula: Callable[..., Lanes], *, compares: bool = False, floats: bool = False) -> Rule:
    """`formula` gets lanes for tensors and numbers: of the result's dtype, or if it `compares`, of their own."""

    def rule(to: Statements, out: View, *args: Any, **options: Any) -> None:
        given = [*args, *options.values()]
        places = [place for place, each in enumerate(given) if isinstance(each, View | int | float)]
        dtype = _common_dtype([given[place] for place in places]) if compares else out.dtype
        if floats and not dtype.is_floating_point:
            raise Unsupported(f"it is given {dtype}")

        def bound(*lanes: Lanes) -> Lanes:
            values = list(given)
            for place, each in zip(places, lanes, strict=True):
                values[place] = each.to(dtype)
            return formula(*values[: len(args)], **dict(zip(options, values[len(args) :], strict=True)))

        to.map(bound, out, *[to.operand(given[place], dtype) for place in places])

    return rule


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    models = [
        torch.empty(each.shape and 1, dtype=each.dtype) if isinstance(each, View) else each
        for each in operands
    ]
    return torch.result_type(models[0], models[-1])


def where(to: Statements, out: View, test: View, yes: Any, no: Any) -> None:
    choices = to.operand(yes, out.dtype), to.operand(no, out.dtype)
    to.map(
        lambda test, yes, no: test.to(torch.bool).pick(yes.to(out.dtype), no.to(out.dtype)),
        out,
        test,
        *choices,
    )


def logical(formula: Callable[..., Lanes]) -> Rule:
    return lambda to, out, *args: to.map(
        lambda *lanes: formula(*(x.to(torch.bool) for x in lanes)), out, *args
    )


def power(to: Statements, out: View, base: Any, exponent: Any) -> None:
    cheap = {0: lambda x: x.like(1), 1: lambda x: x, 2: lambda x: x * x, 3: lambda x: x * x * x}
    cheap |= {-1: lambda x: 1 / x, -2: lambda x: 1 / (x * x), -3: lambda x: 1 / (x * x * x)}
    cheap |= {0.5: lambda x: x.intrinsic("sqrt"), -0.5: lambda x: 1 / x.intrinsic("sqrt")}  # type: ignore[dict-item]
    if exponent in cheap:
        return pointwise(cheap[exponent])(to, out, base)
    pointwise(maths.library("pow"), floats=True)(to, out, base, exponent)


def division(to: Statements, out: View, a: Any, b: Any, rounding_mode: str | None = None) -> None:
    """The modes "fmod" and "remainder" give what "trunc" and "floor" leave over."""
    if rounding_mode is None:
        return pointwise(Lanes.__truediv__)(to, out, a, b)
    is_float = out.dtype.is_floating_point
    if is_float and rounding_mode == "floor":
        raise Unsupported("floor division of floats")
    working = out.dtype if is_float else torch.int64

    def formula(a: Lanes, b: Lanes) -> Any:
        a, b = a.to(out.dtype).to(working), b.to(out.dtype).to(working)
        safe = b if is_float else ((b == 0) | (b == -1)).pick(1, b)  # Either could stop the process.
        quotient, rest = (a / b).intrinsic("trunc") if is_float else (b == -1).pick(-a, a / safe), a % safe
        if rounding_mode in ("floor", "remainder"):
            is_past = (rest != 0) & ((rest < 0) ^ (b < 0))
            quotient, rest = is_past.pick(quotient - 1, quotient), is_past.pick(rest + b, rest)
        result = quotient if rounding_mode in ("floor", "trunc") else rest
        return result if is_float else (result, b != 0)

    failure = None if is_float else to.failure(RuntimeError, "ZeroDivisionError: an integer is divided by 0")
    to.map(formula, out, to.operand(a, out.dtype), to.operand(b, out.dtype), failure=failure)


def require(to: Statements, _: Any, test: View, expected: bool, kind: type[Exception], message: str) -> None:
    scratch, failure = to.temporary(test.shape, torch.bool), to.failure(kind, message)
    to.map(lambda x: (x, x.to(torch.bool) == expected), scratch, test, failure=failure)


def reduction(operator: str) -> Rule:
    def rule(to: Statements, out: View, x: View, dims: Any = None, keepdim: bool = False, **_: Any) -> None:
        rank = len(x.shape)
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        reduced = sorted(dim % rank for dim in dims) if rank else []
        if not x.numel:
            raise Unsupported("its input is empty")
        is_direct = out.buffer != x.buffer and not to.buffers[out.buffer].is_outside
        target = result = out if is_direct else to.temporary(out.shape, out.dtype)
        for dim in reduced if len(out.shape) < rank else ():
            target = target.unsqueeze(dim)
        if target.numel == x.numel:
            to.copy(target, x)
        else:
            to.add(Statement("reduce", operator, target.expand(x.shape), (x,)))
        to.copy(out, result)

    return rule


def truth(operator: str) -> Rule:
    def rule(to: Statements, out: View, x: View, dims: Any = None, *_: Any) -> None:
        if out.dtype is not torch.bool or dims == ():
            raise Unsupported("an unusual form")
        reduction(operator)(to, out, x, dims)

    return rule


def scan(formula: Callable[[Lanes, Lanes], Lanes]) -> Rule:
    def rule(to: Statements, out: View, x: View, dim: int, **_: Any) -> None:
        if not x.shape or x.shape[dim] > _LONGEST_SCAN:
            raise Unsupported("a long scan")
        to.copy(out, x)
        for step in range(1, x.shape[dim]):
            to.map(formula, out.narrow(dim, step, 1), out.narrow(dim, step - 1, 1), out.narrow(dim, step, 1))

    return rule


def cat(to: Statements, out: View, parts: Sequence[View], dim: int = 0) -> None:
    start = 0
    for part in parts:
        if part.numel:
            to.copy(out.narrow(dim, start, part.shape[dim]), part)
            start += part.shape[dim]


def stack(to: Statements, out: View, parts: Sequence[View], dim: int = 0) -> None:
    cat(to, out, [part.unsqueeze(dim % len(out.shape)) for part in parts], dim)


def flip(to: Statements, out: View, x: View, dims: Sequence[int]) -> None:
    for dim in dims if x.shape else ():
        strides = list(x.strides)
        strides[dim] *= -1
        x = x.laid(x.shape, strides, (x.shape[dim] - 1) * x.strides[dim])
    to.copy(out, x)


def along(to: Statements, x: View, dim: int, index: View) -> tuple[View, View]:
    """For `gather` and `scatter`: a view of `x` in the shape of `index`, and the offsets to move it on by."""
    if len(x.shape) != len(index.shape) or not x.shape:
        raise Unsupported("an unusual form")
    strides = [0 if each == dim % len(x.shape) else stride for each, stride in enumerate(x.strides)]
    return x.laid(index.shape, strides), _offsets(to, x, dim, index, wraps=False)


def indexed(to: Statements, x: View, indices: Sequence[View | None], wraps: bool = True) -> tuple[View, View]:
    """The same for `x[indices]`, by NumPy's rules."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not x.shape or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("an unusual form")
    shape = tuple(torch.broadcast_shapes(*(index.shape for index in given.values())))
    offsets = functools.reduce(
        lambda a, b: to.map(Lanes.__add__, to.temporary(shape, torch.int64), a, b),
        [_offsets(to, x, dim, index, wraps) for dim, index in given.items()],
    )
    others = x.permute([dim for dim in range(len(x.shape)) if dim not in given])
    place = min(given) if max(given) - min(given) < len(given) else 0
    for _ in others.shape[place:]:
        offsets = offsets.unsqueeze(len(offsets.shape))
    sizes = (*others.shape[:place], *shape, *others.shape[place:])
    return x.laid(
        sizes, (*others.strides[:place], *[0] * len(shape), *others.strides[place:])
    ), offsets.expand(sizes)


def _offsets(to: Statements, x: View, dim: int, index: View, wraps: bool) -> View:
    """The only source of offsets. One that is out of range fails the kernel, and counts as 0 until it ends."""
    size, stride = x.shape[dim], x.strides[dim]
    if not x.numel:
        raise Unsupported("its input is empty")

    def formula(index: Lanes) -> tuple[Lanes, Lanes]:
        index = index.to(torch.int64)
        index = (index < 0).pick(index + size, index) if wraps else index
        is_valid = (index >= 0) & (index < size)
        return is_valid.pick(index, 0) * stride, is_valid

    failure = to.failure(IndexOutOfRange, f"an index is out of bounds for dimension {dim} with size {size}")
    return to.map(formula, to.temporary(index.shape, torch.int64), index, failure=failure)


def take(to: Statements, out: View, x: View, table: View, offsets: View) -> None:
    result = to.temporary(table.shape, x.dtype)
    if out.numel:
        to.add(Statement("take", None, result, (offsets, table), reach=x))
        to.copy(out, result.laid((), ()) if not out.shape else result)


def put(to: Statements, out: View, x: View, place: tuple[View, View], values: Any, accumulates: bool) -> None:
    """`place` is from `along` or `indexed`, on `out`."""
    table, offsets = place
    values = to.operand(values, out.dtype)
    values = values.permute(range(max(len(values.shape) - len(table.shape), 0), len(values.shape)))
    if values.buffer == out.buffer:
        values = to.copy(to.temporary(values.shape, values.dtype), values)
    to.copy(out, x)
    if table.numel:
        to.add(Statement("put", accumulates, table, (offsets, values.expand(table.shape)), reach=out))


def scatter(to: Statements, out: View, x: View, dim: int, index: View, values: Any, reduce: str = "") -> None:
    if reduce not in ("", "add"):
        raise Unsupported(f"reduce={reduce}")
    place = along(to, out, dim, index)
    put(
        to,
        out,
        x,
        place,
        values.laid(index.shape, values.strides) if isinstance(values, View) else values,
        bool(reduce),
    )


def index_put(
    to: Statements, out: View, x: View, indices: Any, values: View, accumulate: bool = False, *_: Any
) -> None:
    *skipped, mask = indices
    if mask is None or mask.dtype is not torch.bool or any(skipped) or values.numel != 1 or accumulate:
        return put(to, out, x, indexed(to, out, indices), values, accumulate)
    while len(mask.shape) < len(x.shape) - len(skipped):
        mask = mask.unsqueeze(len(mask.shape))
    where(to, out, mask, values.laid((), ()), x)


def one_dimension(x: View, dim: int, index: View) -> list[View | None]:
    """The indices of `index_select` and its kin, for `indexed`."""
    return [*[None] * (dim % max(len(x.shape), 1)), index if index.shape else index.unsqueeze(0)]
