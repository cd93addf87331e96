"""Matrix products in float32, in tiles of registers that are made for their very sizes."""

import functools
from typing import Any, NamedTuple

import torch

from canter.capturing.lowering.ir import Code, Lanes
from canter.capturing.lowering.statements import Statement, Statements, Unsupported
from canter.capturing.views import View

_TURNED = (0, 2, 1)


class Tile(NamedTuple):
    """What fits a CPU's vector registers: `rows` × `vectors` sums, beside the factors."""

    lanes: int
    rows: int
    vectors: int


def tile_for(triple: str, features: str) -> Tile:
    names = features.split(",")
    if "+avx512f" in names:
        return Tile(16, 6, 4)
    if triple.startswith(("aarch64", "arm64")):
        return Tile(4, 6, 4)
    return Tile(8 if "+avx" in names else 4, 6, 2)


def product(to: Statements, out: View, left: View, right: View, addend: View | None = None) -> None:
    """out = left @ right + addend, for matrices or for batches of them."""
    if len(out.shape) == 2:
        out, left, right = out.unsqueeze(0), left.unsqueeze(0), right.unsqueeze(0)
    (batch, rows, depth), columns = left.shape, right.shape[2]
    if out.dtype is not torch.float32:
        raise Unsupported(f"a product in {out.dtype}")
    is_wide = max(*left.strides[1:], *right.strides[1:], columns) >= 512
    if (
        is_wide and min(rows, depth, columns) >= 64 and rows * depth * columns >= 2**26
    ):  # torch's packing wins.
        raise Unsupported("a large product")
    if not out.numel or not depth:
        raise Unsupported("an empty product")
    is_direct = (columns == 1 or out.strides[2] == 1) and not to.buffers[out.buffer].is_outside
    is_direct = is_direct and all(out.buffer != each.buffer for each in (left, right, addend) if each)
    result = out if is_direct else to.temporary(out.shape, out.dtype)
    is_dots = left.strides[2] == right.strides[1] == 1 and min(rows, columns) <= 2 and depth >= to.lanes
    # Turning a few rows and their result costs less than turning the weights. A narrow result wastes lanes.
    has_few_rows = right.strides[2] != 1 and 2 * rows * (depth + columns) <= depth * columns
    is_narrow = left.strides[1] == 1 and 2 * columns <= to.lanes <= depth
    if is_dots and columns == 2 < rows:  # Apart, each multiplication fuses into its sum.
        for column in range(columns):
            own = addend and addend.expand(out.shape).narrow(2, column, 1)
            product(to, result.narrow(2, column, 1), left, right.narrow(2, column, 1), own)
    elif depth == 1 or is_dots:
        terms = to.temporary((batch, rows, columns, depth), out.dtype)
        to.map(Lanes.__mul__, terms, left.unsqueeze(2), right.permute(_TURNED).unsqueeze(1))
        if depth == 1:
            to.copy(result.unsqueeze(3), terms)
        else:
            to.add(Statement("reduce", "sum", result.unsqueeze(3).expand(terms.shape), (terms,)))
        if addend:
            to.map(Lanes.__add__, result, result, addend)
    elif rows >= to.lanes and (has_few_rows or is_narrow):
        turned = to.temporary((batch, columns, rows), out.dtype)
        addend = addend and addend.expand(out.shape).permute(_TURNED)
        product(to, turned, right.permute(_TURNED), left.permute(_TURNED), addend)
        result = _by_rows(to, turned.permute(_TURNED))
    else:
        right = right if columns == 1 or right.strides[2] == 1 else _by_rows(to, right)
        to.add(
            Statement("product", None, result, (left, right, *([addend.expand(out.shape)] if addend else [])))
        )
    to.copy(out, result)


def _by_rows(to: Statements, matrix: View) -> View:
    known = to.copies.setdefault(matrix.buffer, {})
    if matrix not in known:
        known[matrix] = copy = to.temporary(matrix.shape, matrix.dtype)
        if matrix.strides[1] == 1 and matrix.shape[1] % 4 == 0 and matrix.shape[2] % to.lanes == 0:
            to.add(Statement("transpose", None, copy, (matrix,)))
        else:
            to.copy(copy, matrix)
    return known[matrix]


class Product:
    """Its `parts` are strips of rows. No sum crosses them, so threads cannot change a result."""

    failures = ()

    def __init__(self, kernel: Any, tile: Tile) -> None:
        self.code, self.lanes, self.kernel, (statement,) = Code(), tile.lanes, kernel, kernel.statements
        self.out, (self.left, self.right, *addend) = statement.target, statement.sources
        (batch, rows, depth), columns = self.left.shape, self.out.shape[2]
        vectors, sums = -(-columns // tile.lanes), tile.rows * tile.vectors
        # A narrow result takes more rows at once, and a flat one more columns.
        self.vectors = min(vectors, max(tile.vectors, min(8, sums // rows)))
        self.height = min(rows, tile.rows if self.vectors >= tile.vectors else 8)
        self.strips = -(-rows // self.height)
        self.parts = batch * self.strips
        # A deep product is summed in blocks that stay in the cache. Rows that lie far apart share few of its sets.
        block = 256 if max(self.left.strides[2], self.right.strides[1]) < 128 else 128
        first = (depth - 1) % block + 1
        last = depth - block if kernel.epilogue else depth
        self.is_last = depth == first
        self._strips(0, first, addend[0] if addend else None)
        if last > first:
            with self.code.loop(first, last, block) as start:
                self._strips(start, block, self.out)
        if depth > first and kernel.epilogue:
            self.is_last = True
            self._strips(last, block, self.out)

    def _strips(self, start: int | str, depth: int, addend: View | None) -> None:
        code, (_, rows, columns) = self.code, self.out.shape
        whole, rest = divmod(rows, self.height)
        width = self.vectors * self.lanes
        with code.loop("%begin", "%end") as part:
            member, strip = (code.emit(f"{name} i64 {part}, {self.strips}") for name in ("udiv", "urem"))
            row = code.emit(f"mul i64 {strip}, {self.height}")
            for height, test in [(self.height, "ult"), (rest, "eq")][: 2 if rest else 1]:
                with code.only_if(f"icmp {test} i64 {strip}, {whole}"):
                    if columns >= width:
                        with code.loop(0, columns - columns % width, width) as column:
                            self._tile((member, row, column), height, width, start, depth, addend)
                    if columns % width:
                        corner = member, row, columns - columns % width
                        self._tile(corner, height, columns % width, start, depth, addend)

    def _tile(
        self, corner: Any, height: int, width: int, start: Any, depth: int, addend: View | None
    ) -> None:
        code, (member, row, column), float32 = self.code, corner, torch.float32
        spans = [(first, min(self.lanes, width - first)) for first in range(0, width, self.lanes)]
        sums = [[code.variable(code.constant(0, float32, size)) for _, size in spans] for _ in range(height)]
        left, right = (
            code.address(self.left, (member, row, start)),
            code.address(self.right, (member, start, column)),
        )
        unrolled = next(count for count in (4, 2, 1) if depth % count == 0)

        def at(view: View, pointer: str, down: int | str, across: int | str) -> str:
            size = view.dtype.itemsize
            return code.moved(
                code.moved(pointer, down, size * view.strides[1]), across, size * view.strides[2]
            )

        with code.loop(0, depth, unrolled) as step:
            left, right = at(self.left, left, 0, step), at(self.right, right, step, 0)
            for k in range(unrolled):
                factors = [code.load(at(self.right, right, k, first), float32, size) for first, size in spans]
                for down, cells in enumerate(sums):
                    number = code.load(at(self.left, left, down, k), float32, 1)
                    for cell, factor in zip(cells, factors, strict=True):
                        total = code.load(cell, float32, factor.width)
                        code.store(
                            number.shuffle([0] * factor.width).intrinsic("fmuladd", factor, total), cell
                        )
        epilogue = self.kernel.epilogue if self.is_last else None
        maps, corners = (
            epilogue.statements if epilogue else (),
            functools.cache(lambda view: code.address(view, corner)),
        )
        stored = epilogue.stored | self.kernel.stored if epilogue else {self.out}
        for down, cells in enumerate(sums):
            for cell, (first, size) in zip(cells, spans, strict=True):

                def load(view: View, down: int = down, first: int = first, size: int = size) -> Lanes:
                    return code.load(at(view, corners(view), down, first), view.dtype, size, view.strides[2])

                total = code.load(cell, float32, size)
                values = {self.out: total + load(addend) if addend else total}
                for each in maps:
                    sources = [values[view] if view in values else load(view) for view in each.sources]
                    values[each.target] = each.formula(*sources).to(each.target.dtype)
                for view in (view for view in values if view in stored):
                    code.store(
                        values[view],
                        at(view, corners(view), down, first),
                        is_update=view != self.out or bool(maps),
                    )


class Transpose:
    """Turns blocks of 4 × 4 numbers, as many side by side as a vector holds."""

    failures = ()

    def __init__(self, statement: Statement, tile: Tile) -> None:
        self.code = code = Code()
        out, (source,), lanes = statement.target, statement.sources, tile.lanes
        batch, rows, columns = out.shape
        self.parts = rows // 4

        def shuffled(a: Lanes, b: Lanes, picks: tuple[int, ...]) -> Lanes:
            return a.shuffle(
                [at + pick % 4 + pick // 4 * lanes for at in range(0, lanes, 4) for pick in picks], b
            )

        with (
            code.loop(0, batch) as member,
            code.loop("%begin", "%end") as part,
            code.loop(0, columns, lanes) as column,
        ):
            corner = member, code.emit(f"mul i64 {part}, 4"), column
            first, place = code.address(source, corner), code.address(out, corner)
            loaded = [
                code.load(code.moved(first, i, 4 * source.strides[2]), out.dtype, 4) for i in range(lanes)
            ]
            while len(loaded) > 4:
                pairs = [(loaded[i], loaded[i + 4]) for i in range(len(loaded)) if i % 8 < 4]
                loaded = [a.shuffle(range(2 * a.width), b) for a, b in pairs]
            for half, picks in enumerate([(0, 4, 1, 5), (2, 6, 3, 7)]):
                upper, lower = (shuffled(loaded[at], loaded[at + 1], picks) for at in (0, 2))
                for down, halves in enumerate([(0, 1, 4, 5), (2, 3, 6, 7)], 2 * half):
                    code.store(shuffled(upper, lower, halves), code.moved(place, down, 4 * out.strides[1]))
