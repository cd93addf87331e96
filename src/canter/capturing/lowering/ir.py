"""Writes LLVM's assembly language, in which every value is a vector of lanes."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from canter.capturing.views import View

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i1",
}


class Code:
    """One kernel, which does the share from `%begin` to `%end` of its work and returns a failed check or 0.

    It finds its memory through `links`: each is a buffer's place in a table of addresses, and an offset. So
    the text holds no address, and serves every kernel of the same form.
    """

    def __init__(self) -> None:
        self.links: dict[tuple[int, int], str] = {}
        self.declarations: set[str] = set()
        self._head = ["%failed = alloca i64", "store i64 0, ptr %failed"]
        self._lines: list[str] = []
        self.count = 0

    def emit(self, text: str, at_start: bool = False) -> str:
        """Add an instruction, and return the name of its value."""
        self.count += 1
        (self._head if at_start else self._lines).append(f"%v{self.count} = {text}")
        return f"%v{self.count}"

    def do(self, text: str) -> None:
        self._lines.append(text)

    @contextlib.contextmanager
    def loop(self, start: int | str, stop: int | str, step: int = 1) -> Iterator[str]:
        self.count += 1
        i = f"i{self.count}"
        self.do(f"br label %{i}.in\n{i}.in:\nbr label %{i}.test\n{i}.test:")
        self.do(f"%{i} = phi i64 [{start}, %{i}.in], [%{i}.next, %{i}.again]")
        self.do(f"%{i}.on = icmp slt i64 %{i}, {stop}\nbr i1 %{i}.on, label %{i}.body, label %{i}.out")
        self.do(f"{i}.body:")
        yield f"%{i}"
        self.do(f"br label %{i}.again\n{i}.again:\n%{i}.next = add nsw i64 %{i}, {step}")
        self.do(f"br label %{i}.test\n{i}.out:")

    @contextlib.contextmanager
    def only_if(self, comparison: str) -> Iterator[None]:
        test = self.emit(comparison)
        self.do(f"br i1 {test}, label {test}.yes, label {test}.on\n{test[1:]}.yes:")
        yield
        self.do(f"br label {test}.on\n{test[1:]}.on:")

    def address(self, view: View, index: Sequence[int | str], strides: Sequence[int] | None = None) -> str:
        link = view.buffer, view.offset * view.dtype.itemsize
        if link not in self.links:
            slot, offset = (self._word("%links", 2 * len(self.links) + part) for part in (0, 1))
            base = self.emit(f"inttoptr i64 {self._word('%table', slot)} to ptr", True)
            self.links[link] = self.emit(f"getelementptr i8, ptr {base}, i64 {offset}", True)
        pointer = self.links[link]
        for position, stride in zip(index, view.strides if strides is None else strides, strict=True):
            pointer = self.moved(pointer, position, stride * view.dtype.itemsize)
        return pointer

    def moved(self, pointer: str, steps: int | str, size: int) -> str:
        if not size or not steps:
            return pointer
        distance = steps * size if isinstance(steps, int) else self.emit(f"mul nsw i64 {steps}, {size}")
        return self.emit(f"getelementptr i8, ptr {pointer}, i64 {distance}")

    def load(self, pointer: str, dtype: torch.dtype, width: int, stride: int = 1) -> "Lanes":
        if dtype is torch.bool:
            return self.load(pointer, torch.uint8, width, stride).to(dtype)
        if stride == 1 or width == 1:
            return Lanes(
                self, self.emit(f"load <{width} x {TYPES[dtype]}>, ptr {pointer}, align 1"), dtype, width
            )
        if stride == 0:
            return self.load(pointer, dtype, 1).shuffle([0] * width)
        return self.gather(
            [self.moved(pointer, lane, stride * dtype.itemsize) for lane in range(width)], dtype
        )

    def gather(self, pointers: Sequence[str], dtype: torch.dtype) -> "Lanes":
        stored = torch.uint8 if dtype is torch.bool else dtype
        values = [self.emit(f"load {TYPES[stored]}, ptr {pointer}, align 1") for pointer in pointers]
        return self.joined(values, stored).to(dtype)

    def joined(self, values: Sequence[str], dtype: torch.dtype) -> "Lanes":
        lanes = Lanes(self, "poison", dtype, len(values))
        for lane, value in enumerate(values):
            lanes = lanes.new(f"insertelement {lanes}, {TYPES[dtype]} {value}, i32 {lane}")
        return lanes

    def store(self, value: "Lanes", pointer: str, stride: int = 1) -> None:
        value = value.to(torch.uint8) if value.dtype is torch.bool else value
        if stride == 1 or value.width == 1:
            return self.do(f"store {value}, ptr {pointer}, align 1")
        for lane in range(value.width):
            place = self.moved(pointer, lane, stride * value.dtype.itemsize)
            self.do(f"store {TYPES[value.dtype]} {value.lane(lane)}, ptr {place}, align 1")

    def variable(self, first: "Lanes") -> str:
        """A pointer to a value that loops change. LLVM keeps it in registers."""
        pointer = self.emit(f"alloca {first.type}", True)
        self.store(first, pointer)
        return pointer

    def constant(self, number: float, dtype: torch.dtype, width: int) -> "Lanes":
        if dtype is torch.float32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', number).hex()}" if dtype.is_floating_point else int(number)
        return Lanes(self, f"splat ({TYPES[dtype]} {text})", dtype, width)

    def call(self, result: str, name: str, *arguments: object) -> str:
        """Each argument prints as its type and its name."""
        texts = [str(each) for each in arguments]
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts]
        self.declarations.add(f"declare {result} @{name}({', '.join(types)})")
        return self.emit(f"call {result} @{name}({', '.join(texts)})")

    def text(self) -> str:
        start = "define i64 @KERNEL(ptr noalias %table, ptr noalias %links, i64 %begin, i64 %end) nounwind {"
        end = "%result = load i64, ptr %failed\nret i64 %result\n}"
        return "\n".join([*sorted(self.declarations), start, *self._head, *self._lines, end])

    def _word(self, array: str, position: int | str) -> str:
        place = self.emit(f"getelementptr i64, ptr {array}, i64 {position}", True)
        return self.emit(f"load i64, ptr {place}", True)


def _arithmetic(
    floats: str, integers: str, flags: str = "", reflected: bool = False
) -> Callable[..., "Lanes"]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        name = floats if self.dtype.is_floating_point else flags if self.dtype is torch.bool else integers
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        return self.new(f"{name} {a}, {b.name}")

    return method


def _comparison(floats: str, integers: str) -> Callable[..., Any]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        test = f"fcmp {floats}" if self.dtype.is_floating_point else f"icmp {integers}"
        test = test.replace("?", "s" if self.dtype.is_signed else "u")
        return self.new(f"{test} {self}, {self.like(other).name}", torch.bool)

    return method


class Lanes:
    """Several neighbouring elements of a tensor. Python's operators on it write the instructions."""

    __slots__ = ("code", "dtype", "name", "type", "width")

    def __init__(self, code: Code, name: str, dtype: torch.dtype, width: int) -> None:
        self.code, self.name, self.dtype, self.width = code, name, dtype, width
        self.type = f"<{width} x {TYPES[dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("fadd", "add", "or")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", "and")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", reflected=True)
    __mod__ = _arithmetic("frem", "srem")
    __and__, __or__, __xor__ = (_arithmetic("", name, name) for name in ("and", "or", "xor"))
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _comparison("olt", "?lt"), _comparison("ole", "?le")
    __gt__, __ge__ = _comparison("ogt", "?gt"), _comparison("oge", "?ge")
    __eq__, __ne__ = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> "Lanes":
        return self.new(f"fneg {self}") if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> "Lanes":
        return self ^ -1

    def __abs__(self) -> "Lanes":
        return self.intrinsic("fabs") if self.dtype.is_floating_point else (self < 0).pick(-self, self)

    def new(self, text: str, dtype: torch.dtype | None = None, width: int = 0) -> "Lanes":
        return Lanes(self.code, self.code.emit(text), dtype or self.dtype, width or self.width)

    def like(self, value: Any) -> "Lanes":
        return value if isinstance(value, Lanes) else self.code.constant(value, self.dtype, self.width)

    def pick(self, yes: Any, no: Any) -> "Lanes":
        model = yes if isinstance(yes, Lanes) else no
        return model.new(f"select {self}, {model.like(yes)}, {model.like(no)}")

    def to(self, dtype: torch.dtype) -> "Lanes":
        old = self.dtype
        if dtype is torch.bool and old is not dtype:
            return self != 0
        if TYPES[old] == TYPES[dtype]:
            return Lanes(self.code, self.name, dtype, self.width)
        grows = old is torch.bool or dtype.itemsize > old.itemsize
        if old.is_floating_point and not dtype.is_floating_point:
            whole = self._cast("fptosi", torch.int64)
            return whole.new(f"freeze {whole}").to(
                dtype
            )  # NaN must give some number, and not undefined behaviour.
        if old.is_floating_point:
            return self._cast("fpext" if grows else "fptrunc", dtype)
        if dtype.is_floating_point:
            return self._cast("sitofp" if old.is_signed else "uitofp", dtype)
        return self._cast(("sext" if old.is_signed else "zext") if grows else "trunc", dtype)

    def bits_as(self, dtype: torch.dtype) -> "Lanes":
        return self._cast("bitcast", dtype)

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        name = f"llvm.{name}.v{self.width}f{8 * self.dtype.itemsize}"
        value = self.code.call(self.type, name, self, *map(self.like, others))
        return Lanes(self.code, value, self.dtype, self.width)

    def lane(self, index: int) -> str:
        return self.code.emit(f"extractelement {self}, i32 {index}")

    def shuffle(self, order: Sequence[int], other: Any = None) -> "Lanes":
        """The lanes at `order`, in which those of `other` count on after these."""
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        second = f"{self.type} poison" if other is None else self.like(other)
        return self.new(f"shufflevector {self}, {second}, {mask}", width=len(order))

    def _cast(self, how: str, dtype: torch.dtype) -> "Lanes":
        return self.new(f"{how} {self} to <{self.width} x {TYPES[dtype]}>", dtype)
