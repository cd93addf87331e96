"""One file that holds a tree of plain values and arrays: checksummed, replaced atomically, without pickle.

A tree is made of dicts, lists, tuples, None, bools, ints, floats, strings, bytes, NumPy arrays and
scalars, and torch tensors. The file is the magic, the raw bytes of every array, a JSON index that
describes the tree, and a trailer that locates the index; `docs/replay.md` gives the details.
"""

import json
import math
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash

from canter.core.atomic import atomic_write
from canter.core.errors import UsageError

_MAGIC = b"\x89CANTER\n"
_TRAILER = struct.Struct("<QQ8s")  # The index's offset, its checksum, and the magic again.
_ALIGNMENT = 64
_CHUNK = 1 << 20  # Bytes that are hashed and then written while they are still in the cache.
_PLAIN_KINDS = "biufcSUMm"  # NumPy dtypes whose bytes are their whole meaning.


class DamagedArchiveError(UsageError):
    """The file is truncated or corrupt, or is no archive at all."""


def write_archive(path: str | os.PathLike[str], tree: Any, *, kind: str, version: int) -> None:
    """Save `tree` at `path`. Arrays are streamed from where they lie, so they must not change meanwhile."""
    path = Path(path)
    if path.is_dir():
        raise UsageError(f"{path} is a folder, and a {kind} is one file. Give a file's name.")
    blobs: list[Any] = []
    index = {"kind": kind, "version": version, "tree": _encode(tree, blobs, ())}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, sum(blob.nbytes for blob in blobs)) as file:
        digest, position = xxhash.xxh3_64(), file.write(_MAGIC)
        for blob in blobs:
            for chunk in _padded_chunks(blob, -position % _ALIGNMENT):
                digest.update(chunk)
                position += file.write(chunk)
        text = json.dumps({**index, "checksum": digest.hexdigest()}, separators=(",", ":")).encode()
        file.write(text + _TRAILER.pack(position, xxhash.xxh3_64_intdigest(text), _MAGIC))


def read_archive(path: str | os.PathLike[str], *, kind: str, version: int, mapped: bool = False) -> Any:
    """The tree saved at `path`, once every byte has been checked. Tensors come back on the CPU.

    `version` is the newest format of `kind` that the caller understands. With `mapped`, NumPy arrays
    are read-only views of the file, which cost no memory: copy them to their place and drop them.
    """
    path = Path(path)
    if path.is_dir():
        raise UsageError(f"{path} is a folder, and a {kind} is one file. Give the file's name.")
    with path.open("rb") as file:
        index, end = _read_index(file, path)
        if index["kind"] != kind:
            raise UsageError(f"{path} holds a {index['kind']}, not a {kind}.")
        if index["version"] > version:
            raise UsageError(
                f"{path} is a {kind} of format version {index['version']}, and this canter reads up to "
                f"version {version}. Upgrade canter."
            )
        reader = _BlobReader(file, end, mapped)
        try:
            tree = _decode(index["tree"], reader)
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(path, f"its index does not describe its data ({error})") from error
        if file.tell() != end or reader.digest.hexdigest() != index["checksum"]:
            raise _damaged(path, "its data does not match its checksum")
    return tree


def checksum(tensors: Mapping[str, torch.Tensor], description: Any = None) -> str:
    digest = xxhash.xxh3_64(json.dumps(description).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _encode(value: Any, blobs: list[Any], where: tuple[Any, ...]) -> Any:
    """The JSON form of `value`. Its arrays are appended to `blobs`, in the order in which they are met."""
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str):
        if value.dtype.kind in _PLAIN_KINDS:
            blobs.append(np.asarray(value))
            return {"array" if isinstance(value, np.ndarray) else "scalar": [value.dtype.str, value.shape]}
    elif isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not (value.is_quantized or value.is_nested or value.is_meta):
            blobs.append(value.detach())
            return {"tensor": [str(value.dtype).removeprefix("torch."), list(value.shape)]}
    elif isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    elif value is None or isinstance(value, bool | int | float | str):
        return value
    elif isinstance(value, bytes | bytearray):
        blobs.append(np.frombuffer(value, np.uint8))
        return {"bytes": len(value)}
    elif isinstance(value, list | tuple):
        items = [_encode(item, blobs, (*where, place)) for place, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    elif isinstance(value, Mapping) and not hasattr(value, "batch_size"):  # Not a TensorDict.
        pairs = value.items()
        return {"dict": [[_encode(k, blobs, where), _encode(v, blobs, (*where, k))] for k, v in pairs]}
    place = "".join(f"[{part!r}]" for part in where)
    raise TypeError(
        f"tree{place} is a {type(value).__name__} that cannot be saved without pickle. Use dicts, lists, "
        "tuples, numbers, strings, bytes, and dense arrays or tensors of numbers."
    )


def _padded_chunks(blob: Any, padding: int) -> Iterator[Any]:
    yield bytes(padding)
    yield from _chunks(blob)


def _chunks(blob: Any) -> Iterator[Any]:
    """The bytes of an array or tensor in C order, never copying more than a chunk at a time."""
    if blob.nbytes > _CHUNK and blob.ndim:
        rows = _CHUNK * len(blob) // blob.nbytes
        for start in range(0, len(blob), max(rows, 1)):
            yield from _chunks(blob[start : start + rows] if rows else blob[start, ...])
    elif blob.nbytes and isinstance(blob, torch.Tensor):
        dense = torch.empty(blob.shape, dtype=blob.dtype, device="cpu").copy_(blob)
        yield dense.view(-1).view(torch.uint8).numpy().data
    elif blob.nbytes:
        yield np.ascontiguousarray(blob).reshape(-1).view(np.uint8).data


def _read_index(file: BinaryIO, path: Path) -> tuple[dict[str, Any], int]:
    """The checked index, and the offset at which it starts."""
    size = os.fstat(file.fileno()).st_size
    if not _MAGIC.startswith(file.read(len(_MAGIC))):
        raise DamagedArchiveError(f"{path} was not saved by canter, or its first bytes are damaged.")
    if size < len(_MAGIC) + _TRAILER.size:
        raise _damaged(path, "it is truncated")
    file.seek(size - _TRAILER.size)
    start, checksum, magic = _TRAILER.unpack(file.read())
    if magic != _MAGIC or not len(_MAGIC) <= start <= size - _TRAILER.size:
        raise _damaged(path, "it is truncated, or its last bytes were overwritten")
    file.seek(start)
    text = file.read(size - _TRAILER.size - start)
    if xxhash.xxh3_64_intdigest(text) != checksum:
        raise _damaged(path, "its index does not match its checksum")
    file.seek(len(_MAGIC))
    return json.loads(text), start


def _damaged(path: Path, reason: str) -> DamagedArchiveError:
    return DamagedArchiveError(f"{path} is damaged: {reason}. Use another copy or an earlier save.")


class _BlobReader:
    """Reads one array after another, and hashes all that it passes."""

    def __init__(self, file: BinaryIO, end: int, mapped: bool) -> None:
        self.digest = xxhash.xxh3_64()
        self._file: Any = file
        self._end = end
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if mapped else None
        self._scratch = memoryview(bytearray(_CHUNK if mapped else 0))

    def array(self, dtype: np.dtype, shape: list[int], may_map: bool = False) -> np.ndarray:
        if dtype.kind not in _PLAIN_KINDS:
            raise ValueError(f"dtype {dtype}")
        size = math.prod(shape) * dtype.itemsize
        start = self._start_blob(size)
        if may_map and size and self._map is not None:
            for done in range(0, size, _CHUNK):
                self._fill(self._scratch[: size - done])
            return np.frombuffer(self._map, dtype, math.prod(shape), start).reshape(shape)
        array = np.empty(shape, dtype)
        if size:
            self._fill(array.reshape(-1).view(np.uint8).data)
        return array

    def tensor(self, dtype: Any, shape: list[int]) -> torch.Tensor:
        if not isinstance(dtype, torch.dtype):
            raise ValueError("an unknown tensor dtype")
        self._start_blob(math.prod(shape) * dtype.itemsize)
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if tensor.numel():
            self._fill(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor

    def _start_blob(self, size: int) -> int:
        self.digest.update(self._file.read(-self._file.tell() % _ALIGNMENT))
        if not 0 <= size <= self._end - self._file.tell():
            raise ValueError("an array does not fit in the file")
        return self._file.tell()

    def _fill(self, target: memoryview) -> None:
        for start in range(0, len(target), _CHUNK):
            chunk = target[start : start + _CHUNK]
            self._file.readinto(chunk)
            self.digest.update(chunk)


def _decode(node: Any, reader: _BlobReader) -> Any:
    if isinstance(node, list):
        return [_decode(item, reader) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    match tag:
        case "dict":
            return {_decode(key, reader): _decode(value, reader) for key, value in content}
        case "tuple":
            return tuple(_decode(content, reader))
        case "float":
            return float(content)
        case "bytes":
            return reader.array(np.dtype(np.uint8), [content]).tobytes()
        case "array":
            return reader.array(np.dtype(content[0]), content[1], may_map=True)
        case "scalar":
            return reader.array(np.dtype(content[0]), [])[()]
        case "tensor":
            return reader.tensor(vars(torch).get(content[0]), content[1])
    raise ValueError(f"an unknown tag {tag!r}")
