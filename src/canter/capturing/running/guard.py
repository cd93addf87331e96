"""Tests before each replay that the watched Python state is as it was: some hundred slots in a few microseconds."""

import collections
import ctypes
import sys
import types
from typing import Any

from canter.capturing.recording.state import MISSING, Digest, Slot
from canter.capturing.recording.trees import equal
from canter.capturing.running.runtime import address_of, runtime, words

_SIZE, _OF_DICT, _OF_LIST = (
    address_of(getattr(ctypes.pythonapi, name))
    for name in ("PyObject_Size", "PyDict_GetItem", "PyList_GetItem")
)
_CELL_CONTENTS = object.__basicsize__
# Up to Python 3.13, the second word after a dict's header changes whenever the dict does (PEP 509).
_DICT_VERSION = (
    object.__basicsize__ + 8 if sys.version_info < (3, 14) and "t" not in getattr(sys, "abiflags", "") else 0
)


class Guard:
    def __init__(self, slots: dict[Slot, Any], sizes: list[tuple[Any, int]], digests: list[Digest]) -> None:
        self._slots, self._sizes, self._digests = slots, sizes, digests
        self._unchanged = runtime().unchanged
        self._prepare()

    def _prepare(self) -> None:
        """The look-ups hold addresses of objects that `_slots` and `_sizes` keep alive."""
        by_owner = collections.defaultdict(list)
        for container, length in self._sizes:
            by_owner[id(container)].append((_SIZE, id(container), 0, length))
        dicts, self._others = {id(each) for each, _ in self._sizes if isinstance(each, dict)}, []
        for slot, value in self._slots.items():
            owner, answer = id(slot.owner), 0 if value is MISSING else id(value)
            if isinstance(slot.owner, dict):
                dicts.add(owner)
                by_owner[owner].append((_OF_DICT, owner, id(slot.key), answer))
            elif isinstance(slot.owner, list) and slot.is_item:  # Its length is tested first.
                by_owner[owner].append((_OF_LIST, owner, slot.key, answer))
            elif isinstance(slot.owner, types.CellType):
                by_owner[owner].append((0, owner + _CELL_CONTENTS, 0, answer))
            else:
                self._others.append((slot.get, value))
        lookups = []
        for owner, tests in by_owner.items():
            lookups += [(0, owner + _DICT_VERSION, len(tests), -1)] * bool(
                _DICT_VERSION and owner in dicts
            ) + tests
        self._lookups = words([word for lookup in lookups for word in lookup])
        self._address, self._count = ctypes.addressof(self._lookups), len(lookups)

    def holds(self) -> bool:
        for summarize, thing, value in self._digests:
            if summarize(thing) != value:
                return False
        if self._unchanged(self._address, self._count):
            for get, value in self._others:
                if get() is not value:
                    break
            else:
                return True
        is_equal = not self.changed() and all(len(container) == length for container, length in self._sizes)
        if is_equal:  # The same values, in new objects.
            self._slots = {slot: slot.get() for slot in self._slots}
        self._prepare()
        return is_equal

    def changed(self) -> list[Slot]:
        return [slot for slot, value in self._slots.items() if not equal(value, slot.get())]
