"""Transforms that join, rename, drop or cast entries."""

import functools
from typing import Any

import torch
from tensordict import TensorDictBase

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import FLAGS, Array, Key, Record, as_key, as_keys, key_parts
from canter.core.specs import Composite, TensorSpec, Unbounded
from canter.envs.base import EnvBase
from canter.envs.transforms.dtypes import cast, torch_dtype
from canter.envs.transforms.keys import (
    INPUTS,
    OUTPUTS,
    find_spec,
    live_key_pairs,
    put_spec,
    require_keys,
    spec_keys,
    stored_key_pairs,
)
from canter.envs.transforms.on_arrays import ArrayTransform


class CatTensors(ArrayTransform):
    """Joins `in_keys`, by default all observations, along `dim` into `out_key`.

    Args:
        del_keys: remove the entries that were joined.
        unsqueeze_if_oor: give `dim` to an entry that lacks it, such as a scalar.
        sort: join in the order of the keys' names, not as listed.
    """

    def __init__(
        self,
        in_keys: Any = None,
        out_key: Key = "observation_vector",
        dim: int = -1,
        *,
        del_keys: bool = True,
        unsqueeze_if_oor: bool = False,
        sort: bool = True,
    ) -> None:
        super().__init__()
        if dim >= 0:
            raise UsageError(f"Count dim from the end, so that it suits any batch: got {dim}.")
        self.dim, self._del_keys, self.unsqueeze_if_oor, self._sort = dim, del_keys, unsqueeze_if_oor, sort
        self._value_dims = -dim - unsqueeze_if_oor
        self.out_keys = [as_key(out_key)]
        self._joins_all = in_keys is None
        self._choose([] if in_keys is None else as_keys(in_keys))

    def _choose(self, keys: list[Key]) -> None:
        self.in_keys = sorted(keys, key=key_parts) if self._sort else keys

    def _attach(self, parent: EnvBase) -> None:
        self.parent = parent
        if self._joins_all:
            self._choose(parent.observation_keys)
        require_keys(self, self.in_keys, parent.observation_keys)

    def _fit_to(self, env: EnvBase) -> None:
        joined = self.forward(env.observation_spec.zero())[self.out_keys[0]]
        for key in set(self.in_keys) if self._del_keys else ():
            put_spec(env, "observation", key, None)
        put_spec(env, "observation", self.out_keys[0], Unbounded(joined.shape, dtype=joined.dtype))

    def _apply_record(self, record: Record) -> Record:
        joined = self._join([record[key] for key in self.in_keys], 1)
        for key in self.in_keys if self._del_keys else ():
            record.pop(key, None)
        record[self.out_keys[0]] = joined
        return record

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.in_keys:
            raise UsageError("Outside an env, CatTensors cannot tell which keys to join: give it in_keys.")
        require_keys(self, self.in_keys, list(tensordict.keys(True, True)))
        parts = {key: tensordict.get(key) for key in self.in_keys}
        for key, part in parts.items():
            self._check_dims(key, part.shape, tensordict.ndim)
        try:
            joined = self._join([parts[key] for key in self.in_keys], tensordict.ndim)
        except RuntimeError as error:
            shapes = {key: list(part.shape[tensordict.ndim :]) for key, part in parts.items()}
            raise UsageError(f"CatTensors cannot join the shapes {shapes} along {self.dim}.") from error
        if self._del_keys:
            tensordict.exclude(*self.in_keys, inplace=True)
        return tensordict.set(self.out_keys[0], joined)

    def _join(self, parts: list[Array], batch_dims: int) -> Array:
        if self.unsqueeze_if_oor:
            index = (..., None, *[slice(None)] * (-self.dim - 1))
            parts = [part[index] if part.ndim - batch_dims < -self.dim else part for part in parts]
        dtypes = {part.dtype for part in parts}
        if len(dtypes) > 1:  # NumPy would make float64 of int64 and float32.
            dtype = functools.reduce(torch.promote_types, map(torch_dtype, dtypes))
            parts = [cast(part, dtype) for part in parts]
        return arrays.concatenate(parts, self.dim)


class DoubleToFloat(ArrayTransform):
    """Casts `in_keys` from float64 to float32, and `in_keys_inv` back. Without keys, all that are float64."""

    def __init__(
        self, in_keys: Any = None, out_keys: Any = None, in_keys_inv: Any = None, out_keys_inv: Any = None
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self._casts_all = in_keys is None and in_keys_inv is None
        if self._casts_all and (self.out_keys or self.out_keys_inv):
            raise UsageError("DoubleToFloat has out_keys: give it the in_keys that they come from.")

    def _attach(self, parent: EnvBase) -> None:
        if self._casts_all:
            inputs = parent.full_action_spec.leaves() | parent.full_state_spec.leaves()
            doubles = [key for key, spec in inputs.items() if spec.dtype is torch.float64]
            self.in_keys_inv = self.out_keys_inv = doubles
        super()._attach(parent)

    def _fit_to(self, env: EnvBase) -> None:
        super()._fit_to(env)
        for key in spec_keys(env, ("observation", "reward")) if self._casts_all else ():
            kind, spec = find_spec(self, env, key, OUTPUTS)
            if spec.dtype is torch.float64:
                put_spec(env, kind, key, self.apply_spec(spec))

    def apply_spec(self, spec: Any) -> TensorSpec:
        return spec.to(torch.float32)

    def apply_array(self, array: Array) -> Array:
        return cast(array, torch.float32)

    def invert_array(self, array: Array) -> Array:
        return cast(array, torch.float64)

    def _apply_record(self, record: Record) -> Record:
        if not self._casts_all:
            return super()._apply_record(record)
        for key, array in record.items():
            if torch_dtype(array.dtype) is torch.float64:
                record[key] = cast(array, torch.float32)
        return record

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._casts_all:
            return super().forward(tensordict)
        return _cast_all(tensordict, torch.float64, torch.float32)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._casts_all and self.parent is None:
            return _cast_all(tensordict.copy(), torch.float32, torch.float64)
        return super().inv(tensordict)


def _cast_all(data: TensorDictBase, source: torch.dtype, target: torch.dtype) -> TensorDictBase:
    for key, value in list(data.items(True, True)):
        if value.dtype is source:
            data.set(key, value.to(target))
    return data


class RenameTransform(ArrayTransform):
    """Renames `in_keys` to `out_keys`, or copies them with `create_copy`. Whole groups can be renamed.

    The policy writes `out_keys_inv`, which the env takes as `in_keys_inv`.
    """

    def __init__(
        self,
        in_keys: Any,
        out_keys: Any,
        in_keys_inv: Any = None,
        out_keys_inv: Any = None,
        create_copy: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.create_copy = create_copy
        self._moves: dict[Key, Key] = {}

    def _fit_to(self, env: EnvBase) -> None:
        assert self.parent is not None
        pairs, inverse = (
            list(live_key_pairs(self)),
            list(zip(self.in_keys_inv, self.out_keys_inv, strict=True)),
        )
        self._moves = _leaf_moves(pairs, spec_keys(env, OUTPUTS))
        if not self.create_copy and (flags := self._moves.keys() & set(FLAGS)):
            raise UsageError(f"Every env must give {min(flags)!r}. Copy it with create_copy=True.")
        moved = []
        for kinds, chosen in ((OUTPUTS, pairs), (INPUTS, inverse)):
            for source, target in chosen:
                require_keys(self, [source], spec_keys(env, kinds, leaves_only=False))
                for kind in kinds:  # A group may have entries of several kinds.
                    if (spec := getattr(env, f"full_{kind}_spec").get(source)) is not None:
                        moved.append((kind, source, target, spec))
        for kind, source, _, _ in moved:
            if kind in INPUTS or not self.create_copy:
                put_spec(env, kind, source, None)
        for kind, _, target, spec in moved:
            is_flag = kind == "done" and not isinstance(spec, Composite)
            put_spec(env, "observation" if is_flag else kind, target, spec.clone())
        actions = _leaf_moves(inverse, self.parent.action_keys)
        masks = env._mask_keys.items()
        env._mask_keys = {actions.get(key, key): self._moves.get(mask, mask) for key, mask in masks}

    def _apply_record(self, record: Record) -> Record:
        return _move(record, self._moves, self.create_copy)

    def _invert_record(self, record: Record) -> Record:
        if not self.in_keys_inv:
            return record
        moves = _leaf_moves(list(zip(self.out_keys_inv, self.in_keys_inv, strict=True)), list(record))
        return _move(dict(record), moves, self.create_copy)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        moves = dict(stored_key_pairs(self, tensordict))
        values = {target: tensordict.get(source) for source, target in moves.items()}
        if not self.create_copy:
            tensordict.exclude(*moves, inplace=True)
        for key, value in values.items():
            tensordict.set(key, value.clone() if self.create_copy else value)
        return tensordict


class ExcludeTransform(ArrayTransform):
    """Drops entries, or whole groups, from what an env gives or from stored data. A key that is absent is no error.

    Args:
        inverse: drop them from what the env is given, or from what is written to a buffer, instead.
    """

    def __init__(self, *excluded_keys: Key, inverse: bool = False) -> None:
        super().__init__()
        self.excluded_keys, self.inverse = as_keys(list(excluded_keys)), inverse

    def _fit_to(self, env: EnvBase) -> None:
        if self.inverse:
            return
        if flags := set(self.excluded_keys) & set(FLAGS):
            raise UsageError(f"Every env must give {min(flags)!r}. Drop it from the collected data instead.")
        for kind in ("observation", "reward"):
            for key in self.excluded_keys:
                if key in getattr(env, f"full_{kind}_spec"):
                    put_spec(env, kind, key, None)

    def _without(self, record: Record) -> Record:
        dropped = _leaf_moves([(key, key) for key in self.excluded_keys], list(record))
        return {key: array for key, array in record.items() if key not in dropped}

    def _apply_record(self, record: Record) -> Record:
        return record if self.inverse else self._without(record)

    def _invert_record(self, record: Record) -> Record:
        return self._without(record) if self.inverse else record

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict if self.inverse else tensordict.exclude(*self.excluded_keys)


def _leaf_moves(pairs: list[tuple[Key, Key]], leaves: list[Key]) -> dict[Key, Key]:
    """The new name of each of `leaves` that is renamed, itself or with its group."""
    moves = {}
    for source, target in pairs:
        prefix = key_parts(source)
        for leaf in leaves:
            if leaf == source:
                moves[leaf] = target
            elif leaf[: len(prefix)] == prefix:
                moves[leaf] = (*key_parts(target), *leaf[len(prefix) :])
    return moves


def _move(record: Record, moves: dict[Key, Key], keep: bool) -> Record:
    take = record.__getitem__ if keep else record.pop
    record.update({target: take(source) for source, target in moves.items() if source in record})
    return record
