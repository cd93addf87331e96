"""The machine code round a user's kernels: it goes through the rows, and checks what goes in and comes out.

Where anything fails it only says in which row. Plain Python then takes that row's step again, and explains.
"""

import contextlib
import hashlib
import linecache
import re
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from canter.core import addresses
from canter.core.addresses import pointer
from canter.core.cache import cache_folder
from canter.core.errors import UsageError
from canter.envs.kernel.forms import LARGEST
from canter.envs.kernel.stand_ins import RANKS, by_types, checked

# The words of the table that `_advance` is given, by their places. All but the first two are addresses.
# After them come NumPy's three functions for a stream, and the row that failed last.
TABLE = "count limit rows resetting action observation mask reward terminated truncated done scratch".split()

_PLACE = re.compile(r'File "(.*)", line (\d+)| at (\S.*) \((\d+)\)')

# Each env has its own of these, in the globals of its copy of the functions below.
OPEN: Any = None
CLOSE: Any = None
RESET: Any = None
STEP: Any = None
MASKS: Any = None
ROW: Any = None
OBSERVED: Any = None
ACTED: Any = None
OBSERVATION_DTYPE: Any = None
ACTION_DTYPE: Any = None
ACTION_SHAPE: Any = None
OPTIONS: Any = None


def compiled(constants: Mapping[str, Any], fingerprint: Any, files: Collection[str]) -> Any:
    """A C function of the table, the first row and whether to reset. It returns the failed row plus 1, or 0."""
    own = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    text = repr((fingerprint, own, numba.__version__, np.__version__))
    # numba keeps a function's machine code beside its file, so each env gets an empty one of its own.
    file = cache_folder() / "envs" / f"env_{hashlib.sha256(text.encode()).hexdigest()[:40]}.py"
    with contextlib.suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(exist_ok=False)
    namespace = {**globals(), **constants}
    for function in _observe, _reset_row, _step_row:
        namespace[function.__name__] = checked(types.FunctionType(function.__code__, namespace))
    entry = types.FunctionType(_advance.__code__.replace(co_filename=str(file)), namespace)
    try:
        with _checking_numbas_own_indices():
            try:
                return numba.cfunc(addresses.SIGNATURE, cache=True)(entry)
            except NumbaError:
                raise
            except Exception:  # A cache that is damaged or cannot be written costs time alone.
                return numba.cfunc(addresses.SIGNATURE)(entry)
    except Exception as error:
        raise _at_users_line(error, files) from error


@contextlib.contextmanager
def _checking_numbas_own_indices() -> Iterator[None]:
    with global_compiler_lock:
        before, numba.config.BOUNDSCHECK = numba.config.BOUNDSCHECK, 1
        try:
            yield
        finally:
            numba.config.BOUNDSCHECK = before


def _at_users_line(error: Exception, files: Collection[str]) -> UsageError:
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    places = [(found[1] or found[3], found[2] or found[4]) for found in _PLACE.finditer(text)]
    file, line = next(
        ((file, int(line)) for name, line in places for file in files if Path(name).name == Path(file).name),
        ("", 0),
    )
    said = [each.strip() for each in text.splitlines() if each.strip() and not each.startswith("Failed in")]
    own, call = re.search(r"canter: (.*)", text), re.search(r">>> (.*)", text)
    cause = (
        own[1]
        if own
        else f"numba knows no {call[1]}."
        if call
        else f"{(said or [repr(error)])[0][:300].rstrip('.')}."
    )
    place = f"{file}:{line}, `{linecache.getline(file, line).strip()}`," if line else "The env"
    return UsageError(
        f"{place} cannot be compiled. {cause} A kernel takes numbers, tuples and NumPy arrays, with the "
        "functions of `math` and NumPy that numba supports, and each variable keeps one type."
    )


def _advance(address: int, first: int, resets: int, _: int, __: int) -> int:
    table = numba.carray(pointer(address), 16, np.int64)
    count = table[0]
    rows = numba.carray(pointer(table[2]), count + 1, ROW)
    resetting = numba.carray(pointer(table[3]), count, np.bool_)
    for row in range(first, count):
        if resets and not resetting[row]:
            continue
        start = table[2] + row * rows.itemsize
        addresses.move(table[2] + count * rows.itemsize, start, rows.itemsize)  # For Python to start from.
        generator = _generator(start, table[12], table[13], table[14])
        try:
            own = OPEN(rows[row : row + 1])  # numba cannot put a row itself into a tuple.
            fits = _reset_row(table, row, own, generator) if resets else _step_row(table, row, own, generator)
        except Exception:
            fits = False
        if not fits:
            table[15] = row + 1
            return row + 1
    return 0


def _reset_row(table: np.ndarray, row: int, own: Any, generator: Any) -> bool:
    own[0][0]["_elapsed"] = 0
    for flag in range(8, 11):
        numba.carray(pointer(table[flag]), table[0], np.bool_)[row] = False
    return _observe(table, row, RESET(own, generator), own, generator)


def _step_row(table: np.ndarray, row: int, own: Any, generator: Any) -> bool:
    count, (low, high, start, _) = table[0], ACTED
    given = numba.carray(pointer(table[4]), (count, len(low)), ACTION_DTYPE[0])
    action = numba.carray(pointer(table[11]), len(low), ACTION_DTYPE[1])
    for place in range(len(low)):
        action[place] = given[row, place] + start[place]
        if not low[place] <= action[place] <= high[place]:
            return False
    result = STEP(own, generator, _shaped(action, ACTION_SHAPE))
    own[0][0]["_elapsed"] += 1
    terminated = bool(result[2])
    truncated = (len(result) > 3 and bool(result[-1])) or 0 < table[1] <= own[0][0]["_elapsed"]
    numba.carray(pointer(table[7]), count, np.float32)[row] = result[1]
    numba.carray(pointer(table[8]), count, np.bool_)[row] = terminated
    numba.carray(pointer(table[9]), count, np.bool_)[row] = truncated
    numba.carray(pointer(table[10]), count, np.bool_)[row] = terminated or truncated
    return -LARGEST <= result[1] <= LARGEST and _observe(table, row, result[0], own, generator)


def _observe(table: np.ndarray, row: int, observation: Any, own: Any, generator: Any) -> bool:
    count, (low, high, start, is_whole) = table[0], OBSERVED
    numbers = numba.carray(pointer(table[11] + 8 * len(ACTED[0])), len(low), np.float64)
    observations = numba.carray(pointer(table[5]), (count, len(low)), OBSERVATION_DTYPE)
    if _put(numbers, 0, observation) != len(low):
        return False
    for place in range(len(low)):
        number = numbers[place]
        if not low[place] <= number <= high[place] or (is_whole and number != np.floor(number)):
            return False
        observations[row, place] = number - start[place]
    masks = numba.carray(pointer(table[6]), (count, OPTIONS), np.bool_)
    flags = _put(masks[row], 0, MASKS(own, generator))
    CLOSE(own)
    return flags == OPTIONS


@by_types
def _put(target: Any, place: Any, value: Any) -> Any:
    """Writes the numbers in `value` from `place` on, and returns the place after them."""

    def number(target: Any, place: int, value: Any) -> int:
        target[place] = value
        return place + 1

    def members(target: Any, place: int, value: Any) -> int:
        for member in value:
            place = _put(target, place, member)
        return place

    if isinstance(value, numba.types.BaseTuple) and not isinstance(value, numba.types.UniTuple):
        if not len(value):
            return lambda target, place, value: place
        return lambda target, place, value: _put(target, _put(target, place, value[0]), value[1:])
    if isinstance(value, numba.types.Array) and not value.ndim:
        return lambda target, place, value: _put(target, place, value.item())
    return number if isinstance(value, tuple(RANKS)) else members


@by_types
def _shaped(action: Any, shape: Any) -> Any:
    """One number, if the space has no dimensions."""
    return (lambda action, shape: action.reshape(shape)) if len(shape) else lambda action, shape: action[0]


@intrinsic
def _generator(_: Any, stream: Any, next_uint64: Any, next_uint32: Any, next_double: Any) -> Any:
    """A NumPy generator as numba holds one, on the stream at that address and with no Python object behind it."""
    kind, bits_kind = numba.typeof(np.random.default_rng()), numba.typeof(np.random.SFC64())

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = cgutils.create_struct_proxy(bits_kind)(context, builder)
        bits.state_address = bits.state = values[0]
        bits.fnptr_next_uint64, bits.fnptr_next_uint32, bits.fnptr_next_double = values[1:]
        generator = cgutils.create_struct_proxy(kind)(context, builder)
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()

    return kind(*[numba.int64] * 4), generate
