"""Storages that hold one Python object a row, and so take items of any shape or class.

An item made only of tensors is kept as the raw bytes of each, which join into a batch far faster than
tensors stack, and which compress.
"""

import itertools
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import zstandard

from canter.core.errors import UsageError
from canter.core.record import Key, Record
from canter.data import objects
from canter.data.arrays import Column, from_bytes, to_bytes, to_device, to_numpy
from canter.data.batch import Batch, Structure, join
from canter.data.storages.base import Storage

_OBJECT = -1  # In place of a layout's number, for an item that is kept as it came.
_SMALLEST_COMPRESSED = 128  # Bytes. Below that, zstandard's header costs about what it saves.


class _Layout(NamedTuple):
    columns: tuple[tuple[Key, Column], ...]
    structure: tuple[Any, ...]
    device: torch.device


class ListStorage(Storage):
    """Up to `max_size` items of any kind. Tensors are copied in, and stacked on sampling where they are alike.

    Args:
        max_size: the number of items; by default there is no limit.
    """

    _takes_any_item = True

    def __init__(self, max_size: int | None = None) -> None:
        super().__init__(sys.maxsize if max_size is None else max_size)
        self._rows: list[tuple[Any, ...]] = []  # (layout's number, bytes of each key) or (_OBJECT, item).
        self._layouts: list[_Layout] = []
        self._numbers: dict[_Layout, int] = {}
        self._has_objects = False

    def _prepare(self, batch: Batch) -> tuple[_Layout | None, list[Any]]:
        if batch.objects is not None:
            return None, [[objects.copy_tensors(item) for item in batch.objects]]
        record = batch.record
        if record.keys() == self._columns.keys():  # The order of keys makes no new layout.
            record = {key: record[key] for key in self._columns}
        columns = tuple((key, Column.of(array)) for key, array in record.items())
        device = next((a.device for a in record.values() if isinstance(a, torch.Tensor)), self.device)
        parts = [self._pack(to_bytes(record[key]), column) for key, column in columns]
        return _Layout(columns, tuple(batch.structure.items()), device), parts

    def _put(self, prepared: Any, start: int, first: int, count: int) -> None:
        layout, parts = prepared
        rows = zip(itertools.repeat(self._number(layout)), *parts)
        self._rows[start : start + count] = itertools.islice(rows, first, first + count)

    def _replace(self, rows: np.ndarray, prepared: Any) -> None:
        for first, row in enumerate(rows.tolist()):
            self._put((prepared[0], [part[first : first + 1] for part in prepared[1]]), row, 0, 1)

    def _structure_of(self, rows: np.ndarray) -> tuple[Structure, torch.device] | None:
        layout = self._shared_layout(rows)
        return None if layout is None else (dict(layout.structure), layout.device)

    def _gather(self, rows: np.ndarray, keys: Iterable[Key] | None = None) -> Record:
        layout = self._shared_layout(rows)
        if layout is None:
            raise UsageError("Flat sampling and multi_step need items that are tensors of the same shapes.")
        wanted = None if keys is None else set(keys)
        picked = list(map(self._rows.__getitem__, rows.tolist()))
        parts = list(zip(*picked, strict=True))[1:] or [()] * len(layout.columns)
        record = {
            key: from_bytes(self._unpack(part, column), column)
            for (key, column), part in zip(layout.columns, parts, strict=True)
            if wanted is None or key in wanted
        }
        on_host = layout.device.type == "cpu"
        return record if on_host else {key: to_device(array, layout.device) for key, array in record.items()}

    def _items(self, rows: np.ndarray) -> list[Any]:
        return [self._item(row) for row in rows.tolist()]

    def _clear(self) -> None:
        super()._clear()
        self._rows, self._layouts, self._numbers, self._has_objects = [], [], {}, False
        self._columns, self._structure = {}, {}

    def _settings(self) -> dict[str, Any]:
        return {"storage": "list", "max_size": self.max_size}

    def _state(self) -> dict[str, Any]:
        parts = [part for row in self._rows if row[0] != _OBJECT for part in row[1:]]
        return {
            "written": self._written,
            "layouts": [
                (
                    [(key, *column.plain()) for key, column in layout.columns],
                    layout.structure,
                    str(layout.device),
                )
                for layout in self._layouts
            ],
            "layout_of_row": np.array([row[0] for row in self._rows], np.int64),
            "sizes": np.fromiter(map(len, parts), np.int64, len(parts)),
            "bytes": np.frombuffer(b"".join(parts), np.uint8),
            "objects": [objects.encode(row[1]) for row in self._rows if row[0] == _OBJECT],
        }

    def _restore(self, state: dict[str, Any], allow_pickle: bool) -> None:
        layouts = [
            _Layout(
                tuple((key, Column.from_plain(*plain)) for key, *plain in columns),
                structure,
                objects.usable_device(device),
            )
            for columns, structure, device in state["layouts"]
        ]
        items = (objects.decode(node, allow_pickle) for node in state["objects"])
        raw, ends = to_numpy(state["bytes"]).data, to_numpy(state["sizes"]).cumsum().tolist()
        parts = (bytes(raw[start:end]) for start, end in itertools.pairwise([0, *ends]))
        rows = [
            (number, next(items))
            if number == _OBJECT
            else (number, *itertools.islice(parts, len(layouts[number].columns)))
            for number in state["layout_of_row"].tolist()
        ]
        self._clear()
        for layout in layouts:
            self._add_layout(layout)
        self._rows, self._has_objects, self._written = rows, bool(state["objects"]), state["written"]

    def _pack(self, parts: list[bytes], column: Column) -> list[bytes]:
        return parts

    def _unpack(self, parts: Sequence[bytes], column: Column) -> Sequence[bytes]:
        return parts

    def _number(self, layout: _Layout | None) -> int:
        if layout is None:
            self._has_objects = True
            return _OBJECT
        number = self._numbers.get(layout)
        return self._add_layout(layout) if number is None else number

    def _add_layout(self, layout: _Layout) -> int:
        if not self._layouts:
            self._columns, self._structure = dict(layout.columns), dict(layout.structure)
        self._numbers[layout] = len(self._layouts)
        self._layouts.append(layout)
        return self._numbers[layout]

    def _shared_layout(self, rows: np.ndarray) -> _Layout | None:
        if len(self._layouts) == 1 and not self._has_objects:
            return self._layouts[0]
        numbers = {self._rows[row][0] for row in rows.tolist()}
        return self._layouts[numbers.pop()] if len(numbers) == 1 and _OBJECT not in numbers else None

    def _item(self, row: int) -> Any:
        if self._rows[row][0] == _OBJECT:
            return objects.copy_tensors(self._rows[row][1])
        layout = self._layouts[self._rows[row][0]]
        record = {key: array[0, ...] for key, array in self._gather(np.array([row])).items()}
        return join(record, dict(layout.structure), (), layout.device)


class CompressedListStorage(ListStorage):
    """A `ListStorage` that compresses items made of tensors alone, without loss.

    Args:
        max_size: the number of items.
        compression_level: zstandard's, from 1 (fastest) to 22 (smallest).
    """

    def __init__(self, max_size: int, *, compression_level: int = 3) -> None:
        super().__init__(max_size)
        if not isinstance(compression_level, int) or compression_level > zstandard.MAX_COMPRESSION_LEVEL:
            raise UsageError(f"compression_level is a whole number up to 22, not {compression_level!r}.")
        self.compression_level = compression_level

    def _prepare(self, batch: Batch) -> tuple[_Layout | None, list[Any]]:
        if objects.largest_array(batch.objects) >= _SMALLEST_COMPRESSED:
            warnings.warn(
                "This item is stored uncompressed, since it holds more than tensors. Make tensors of its "
                "NumPy arrays and numbers, and leave out text.",
                stacklevel=2,
            )
        return super()._prepare(batch)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "storage": "compressed list"}

    def _pack(self, parts: list[bytes], column: Column) -> list[bytes]:
        if column.nbytes < _SMALLEST_COMPRESSED:
            return parts
        return list(map(zstandard.ZstdCompressor(self.compression_level).compress, parts))

    def _unpack(self, parts: Sequence[bytes], column: Column) -> Sequence[bytes]:
        if column.nbytes < _SMALLEST_COMPRESSED:
            return parts
        return list(map(zstandard.ZstdDecompressor().decompress, parts))
