"""The state of each copy as one row of a structured array, and back as the attributes of a Python object."""

import copy
import ctypes
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from canter.core.errors import UsageError

_MOST_BYTES = 2**20
_STREAM_WORDS = 5  # NumPy's SFC64: four words, and then a flag and 32 spare bits in the fifth.


def is_state(value: Any) -> bool:
    """Whether a row can hold it: a number, an array of numbers, or a tuple of those."""
    if type(value) is tuple:
        return all(map(is_state, value))
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return value.dtype.kind in "biuf" if is_numpy else isinstance(value, bool | int | float)


def fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A tuple has a field for each of its members."""
    if type(value) is tuple:
        for place, member in enumerate(value):
            yield from fields(f"{name}[{place}]", member)
    else:
        yield name, value


class Layout:
    """Made from `samples`: for each attribute, the values that it took. One that was ever a float is a float."""

    def __init__(self, owner: str, samples: Mapping[str, list[Any]]) -> None:
        self._owner, self.examples = owner, {name: values[-1] for name, values in samples.items()}
        columns: list[Any] = [("_stream", np.int64, (_STREAM_WORDS,)), ("_elapsed", np.int64)]
        for name, values in samples.items():
            seen = [dict(fields(name, value)) for value in values]
            if len({tuple((field, np.shape(part)) for field, part in each.items()) for each in seen}) > 1:
                raise self._misfit(name, "changes its shape", "Give it one shape throughout.")
            for field, example in seen[0].items():
                dtype = np.result_type(*{np.asarray(each[field]).dtype for each in seen})
                widest = {"b": np.bool_, "f": np.float64}.get(dtype.kind, np.int64)
                columns.append((field, dtype if np.ndim(example) else widest, np.shape(example)))
        self.dtype, self.names = np.dtype(columns, align=True), [column[0] for column in columns]
        self.flags = [
            name for name in self.names if self.dtype[name].shape and self.dtype[name].base.kind == "b"
        ]
        as_bytes = [
            (name, np.uint8 if name in self.flags else dtype, *shape) for name, dtype, *shape in columns
        ]
        self.machine_dtype = np.dtype(as_bytes, align=True)
        if self.dtype.itemsize > _MOST_BYTES:
            raise UsageError(
                f"{owner}'s attributes take {self.dtype.itemsize:,} bytes, and a copy may have {_MOST_BYTES:,}. "
                "Make a table that never changes a global array."
            )

    def write(self, row: Any, env: Any, names: Iterable[str] | None = None) -> None:
        """An attribute that is missing or None, as it may be before the first reset, is left as it is."""
        for name in self.examples if names is None else names:
            value = getattr(env, name, None)
            for field, part in () if value is None else fields(name, value):
                if not (is_state(part) and field in self.names and np.shape(part) == np.shape(row[field])):
                    raise self._misfit(name, f"has become {value!r}", "Keep its kind and its shape.")
                row[field] = part
                if row[field].dtype.kind != "f" and np.any(row[field] != part):
                    raise self._misfit(
                        name, f"has become {value!r}", "To hold floats, start it as one, such as 0.0."
                    )

    def in_python(self, row: Any, env: Any) -> Any:
        """A copy of `env` in the state of `row`."""
        single = copy.copy(env)
        vars(single).update({name: _read(row, name, example) for name, example in self.examples.items()})
        single._elapsed, single.np_random = int(row["_elapsed"]), np.random.Generator(np.random.SFC64(0))
        stream_of(single.np_random.bit_generator)[:] = row["_stream"]
        return single

    def _misfit(self, name: str, fault: str, remedy: str) -> UsageError:
        return UsageError(f"{self._owner}.{name} {fault}, which a compiled copy cannot hold. {remedy}")


def _read(row: Any, field: str, example: Any) -> Any:
    if type(example) is tuple:
        return tuple(_read(row, f"{field}[{place}]", member) for place, member in enumerate(example))
    return row[field].copy() if np.ndim(example) else row[field].item()


def fresh_streams(seed: Any, count: int) -> np.ndarray:
    streams = np.zeros((count, _STREAM_WORDS), np.uint64)
    streams[:, :3], streams[:, 3] = (
        np.random.default_rng(seed).integers(2**64, size=(count, 3), dtype=np.uint64),
        1,
    )
    return streams.view(np.int64)


def stream_of(bits: Any) -> np.ndarray:
    """The very memory of an SFC64's state."""
    return np.ctypeslib.as_array((ctypes.c_int64 * _STREAM_WORDS).from_address(bits.ctypes.state_address))


@functools.cache
def stream_functions() -> list[int]:
    """The addresses of NumPy's own C functions that draw 64 bits, 32 bits and a double from a row's stream."""
    bits = np.random.SFC64(0)
    np.random.Generator(bits).random(dtype=np.float32)
    state, stream = bits.state, stream_of(bits)
    expected = [*state["state"]["state"], state["has_uint32"], state["uinteger"]]
    if [*stream[:4].view(np.uint64), *stream[4:].view(np.uint32)] != expected:
        raise UsageError(
            f"KernelEnv does not know how NumPy {np.__version__} lays out a generator. Upgrade canter."
        )
    functions = bits.ctypes.next_uint64, bits.ctypes.next_uint32, bits.ctypes.next_double
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
