"""Gymnasium's spaces as specs, and their values as flat records."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core import arrays
from canter.core.errors import EnvOutputError, UsageError
from canter.core.record import Key, Record, as_key
from canter.core.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
    Unbounded,
)

Path = tuple[str | int, ...]


class SpaceCodec:
    """Translates the values of one env's space, for any number of rows.

    A plain space goes under `name` (an RGB observation under `pixels`), a Dict's entries under their own
    names, and a Tuple's under `(name, "0")`, `(name, "1")` and so on. Choices are counted from 0, whatever
    the space's `start`, and are one-hot unless `categorical`.
    """

    def __init__(self, space: spaces.Space, name: str, categorical: bool) -> None:
        self._space = space
        if name == "observation" and is_rgb(space):
            name = "pixels"
        prefix = () if isinstance(space, spaces.Dict) else (name,)
        self._leaves = {
            path: _leaf(as_key((*prefix, *map(str, path))), part, categorical)
            for path, part in walk_space(space)
        }
        self._plain = self._leaves.get(())
        self.keys = [leaf.key for leaf in self._leaves.values()]
        self.spec = Composite({leaf.key: leaf.spec for leaf in self._leaves.values()})

    def encode(self, values: Sequence[Any]) -> Record:
        """New arrays from one value for each row."""
        if leaf := self._plain:
            return {leaf.key: leaf.encode(values)}
        record = {}
        for path, leaf in self._leaves.items():
            picked = values
            try:
                for name in path:
                    picked = list(map(operator.itemgetter(name), picked))
            except (KeyError, IndexError, TypeError):
                picked = [pick(value, path) for value in values]  # This says what is missing.
            record[leaf.key] = leaf.encode(picked)
        return record

    def view(self, values: Sequence[Any]) -> Record:
        """`encode`, but a lone array that is already as the space says is not copied."""
        if len(values) == 1 and type(leaf := self._plain) is _Array:
            value = values[0]
            if type(value) is np.ndarray and value.shape == leaf._shape and value.dtype is leaf._viewed_dtype:
                return {leaf.key: value[None]}
        return self.encode(values)

    def encode_batch(self, batch: Any) -> Record:
        """New arrays from a vector env's container of batched arrays."""
        return {leaf.key: leaf.encode(pick(batch, path)) for path, leaf in self._leaves.items()}

    def key_at(self, path: Path) -> Key:
        return self._leaves[path].key

    def undeclared(self, value: Any) -> list[Any]:
        """The keys of `value` that its Dict spaces lack, and that `encode` therefore drops."""
        return _undeclared(self._space, value)

    def decode(self, record: Record) -> Sequence[Any]:
        """One new value of the space for each row."""
        if leaf := self._plain:
            return leaf.decode(record[leaf.key])
        columns = {path: leaf.decode(record[leaf.key]) for path, leaf in self._leaves.items()}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [assemble(self._space, (), row.__getitem__) for row in rows]

    def decode_batch(self, record: Record) -> Any:
        """A vector env's container of new batched arrays."""
        columns = {path: np.asarray(leaf.decode(record[leaf.key])) for path, leaf in self._leaves.items()}
        return assemble(self._space, (), columns.__getitem__)


def is_rgb(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.shape[2:] == (3,)


class _Array:
    """A Box or MultiBinary. A scalar one gets the shape `[1]`."""

    def __init__(self, key: Key, space: Any, spec: TensorSpec) -> None:
        self.key, self.spec = key, spec
        self._native_shape, self._native_dtype, self._shape = space.shape, space.dtype, tuple(spec.shape)
        self._holds_floats = space.dtype.kind == "f"
        self._viewed_dtype = np.dtype(space.dtype.str) if space.shape else None

    def encode(self, values: Any) -> np.ndarray:
        array = self._stack(values)
        return array if self._native_shape else array[:, None]

    def decode(self, array: Any) -> Any:
        native = self._checked(array).astype(self._native_dtype)
        return native if self._native_shape else [row.reshape(()) for row in native]

    def _stack(self, values: Any) -> np.ndarray:
        try:
            # Whole numbers are not cast at once, which would round fractions and wrap large values around.
            array = np.array(values, self._native_dtype) if self._holds_floats else np.array(values)
            if array.shape[1:] == self._native_shape:
                if array.dtype is self._native_dtype:
                    return array
                return arrays.exactly_as(array, self._native_dtype, self.key)
        except EnvOutputError:
            raise
        except (TypeError, ValueError, OverflowError, RuntimeError):
            if any(hasattr(value, "detach") for value in values):  # Tensors with gradients, or on a GPU.
                return self._stack([arrays.to_host(value) for value in values])
        shapes = (np.asarray(value, object).shape for value in values)
        wrong = next((shape for shape in shapes if shape != self._native_shape), None)
        found = f"values that are no {self._native_dtype}" if wrong is None else f"the shape {list(wrong)}"
        raise EnvOutputError(
            f"The env gave {self.key!r} {found}, but its space has shape {list(self._native_shape)}."
        )

    def _checked(self, array: Any) -> np.ndarray:
        if type(array) is not np.ndarray:
            array = arrays.to_host(array)
        if array.shape[1:] == self._shape:
            return array
        if (*array.shape[1:], 1) == self._shape or (array.shape[1:] == (1,) and not self._shape):
            return array.reshape((-1, *self._shape))
        raise UsageError(
            f"The env takes {self.key!r} as {self.spec}, but each row has shape {list(array.shape[1:])}. "
            "Discrete actions are one-hot unless the env is made with categorical_action_encoding=True."
        )


class _Indices(_Array):
    """A Discrete or MultiDiscrete, as indices."""

    def __init__(self, key: Key, space: Any, spec: TensorSpec) -> None:
        super().__init__(key, space, spec)
        self._start = np.asarray(space.start, np.int64) if np.any(space.start) else None
        self._counts = int(space.n) if isinstance(space, spaces.Discrete) else space.nvec
        self._is_plain = self._start is None and not space.shape

    def encode(self, values: Any) -> np.ndarray:
        indices = self._stack(values).astype(np.int64, copy=False)
        return indices if self._start is None else indices - self._start

    def decode(self, array: Any) -> Any:
        if self._is_plain and type(array) is np.ndarray and array.ndim == 1 and array.dtype.kind == "i":
            indices = array.tolist()  # The commonest case, on every step.
            if min(indices) >= 0 and max(indices) < self._counts:
                return indices
        array = self._checked(array)
        if array.dtype.kind == "f" and (array % 1).any():
            raise UsageError(f"The env takes {self.key!r} as whole numbers, but got {array.tolist()}.")
        # Some simulators read a wrong index as another action, or past the end of a table.
        if not ((array >= 0).all() and (array < self._counts).all()):
            raise UsageError(
                f"The env takes {self.key!r} as {self.spec}, counted from 0, but got {array.tolist()}."
            )
        return self._native(array)

    def _native(self, indices: np.ndarray) -> Any:
        native = (indices if self._start is None else indices + self._start).astype(self._native_dtype)
        return native if self._native_shape else native.tolist()


class _OneHots(_Indices):
    """A Discrete or MultiDiscrete, as one-hot vectors joined end to end."""

    def __init__(self, key: Key, space: Any, spec: TensorSpec) -> None:
        super().__init__(key, space, spec)
        counts = np.ravel(self._counts)
        self._parts = [slice(end - count, end) for count, end in zip(counts, counts.cumsum(), strict=True)]
        self._choice_of_column = np.repeat(np.arange(len(counts)), counts)
        self._option_of_column = np.concatenate([np.arange(count) for count in counts])

    def encode(self, values: Any) -> np.ndarray:
        indices = super().encode(values).reshape(len(values), -1)
        return (indices[:, self._choice_of_column] == self._option_of_column).astype(np.int64)

    def decode(self, array: Any) -> Any:
        array = self._checked(array)
        if not self._native_shape:
            return array.argmax(1).tolist() if self._start is None else self._native(array.argmax(1))
        indices = np.stack([array[:, part].argmax(1) for part in self._parts], 1)
        return self._native(indices.reshape((-1, *self._native_shape)))


def _leaf(key: Key, space: spaces.Space, categorical: bool) -> _Array:
    long = arrays.torch_dtype(np.int64)
    match space:
        case spaces.Box():
            shape, dtype = space.shape or (1,), arrays.torch_dtype(space.dtype)
            if _is_unbounded(space):
                return _Array(key, space, Unbounded(shape, dtype=dtype))
            return _Array(key, space, Bounded(space.low.copy(), space.high.copy(), shape, dtype=dtype))
        case spaces.MultiBinary():
            return _Array(key, space, Binary(shape=space.shape))
        case spaces.Discrete() if categorical:
            return _Indices(key, space, Categorical(int(space.n)))
        case spaces.Discrete():
            return _OneHots(key, space, OneHot(int(space.n), dtype=long))
        case spaces.MultiDiscrete() if categorical:
            return _Indices(key, space, MultiCategorical(space.nvec.astype(np.int64)))
        case spaces.MultiDiscrete():
            return _OneHots(key, space, MultiOneHot(space.nvec.ravel(), dtype=long))
    raise UsageError(
        f"{key!r} is a {type(space).__name__} space, which has no fixed shape. "
        "Wrap the env so that it uses Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple. Gymnasium's "
        "FilterObservation leaves an entry out, and its FlattenObservation takes Text and OneOf."
    )


def _is_unbounded(box: spaces.Box) -> bool:
    if box.low.dtype.kind != "f":
        return False
    limits = np.finfo(box.low.dtype.name)
    # The second is envpool's spelling: C++ calls the smallest positive float `min`.
    spellings = ((-np.inf, np.inf), (limits.tiny, limits.max))
    return any((box.low == low).all() and (box.high == high).all() for low, high in spellings)


def members_of(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def walk_space(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    members = members_of(space)
    if members is None:
        yield path, space
    for name, member in (members or {}).items():
        yield from walk_space(member, (*path, name))


def assemble(space: spaces.Space, path: Path, value_at: Callable[[Path], Any]) -> Any:
    members = members_of(space)
    if members is None:
        return value_at(path)
    values = {name: assemble(member, (*path, name), value_at) for name, member in members.items()}
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def _undeclared(space: spaces.Space, value: Any) -> list[Any]:
    members = members_of(space) or {}
    own = [name for name in value if name not in members] if members and isinstance(value, Mapping) else []
    return own + [key for name, member in members.items() for key in _undeclared(member, value[name])]


def pick(value: Any, path: Path) -> Any:
    try:
        return functools.reduce(operator.getitem, path, value)
    except (KeyError, IndexError, TypeError) as error:
        raise EnvOutputError(f"The env's observation lacks {as_key(tuple(map(str, path)))!r}.") from error
