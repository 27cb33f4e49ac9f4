"""Lists the tensors and values in a checkpoint's file. It needs no torch, and reads a tensor only when asked to."""

import contextlib
import functools
import io
import json
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy

from fleet.admin.resume_check import inert_pickle
from fleet.admin.resume_check.inert_pickle import Inert
from fleet.model import limits

Entries = dict[tuple[str, ...], Any]
"""Each tensor and plain value, by the keys that lead to it."""

Fetch = Callable[[], Path]
"""Gives a local copy of a file, which lasts until another file of its checkpoint is fetched."""

_ReadStorage = Callable[[str, int, int], bytes]

_IN_MEMORY_BYTES = 256 * limits.MIB
"""A larger pickle or JSON file would have to be loaded whole, so it is compared by its hash."""

_MEMBER_HEADER = struct.Struct("<26xHH")
"""The start of a zip's member, with the lengths of the name and the padding that come before its data."""

_TORCH_TYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64",
    "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
    "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip
_SAFETENSORS_TYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I64": "int64", "I32": "int32",
    "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool",
}  # fmt: skip


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], bytes]
    """Its elements, in row-major order."""

    def numbers(self, data: bytes) -> Any:
        if self.dtype == "bfloat16":
            return (numpy.frombuffer(data, numpy.uint16).astype(numpy.uint32) << 16).view(numpy.float32)
        return numpy.frombuffer(data, _numpy_type(self.dtype))


def entries(name: str, fetch: Fetch) -> Entries | None:
    """None if the file is of no known kind. A file that only looks like one may raise any exception."""
    path = fetch()
    with path.open("rb") as file:
        if name.endswith(".safetensors"):
            return _safetensors(file, fetch)
        start = file.read(2)
        file.seek(0)
        if start == b"PK":
            return _Archive(fetch, 0, path.stat().st_size).entries()
        if name.endswith(".npy"):
            return {(): _array(lambda: fetch().open("rb"))}
        if path.stat().st_size > _IN_MEMORY_BYTES:
            return None
        if name.endswith(".json"):
            return dict(_flatten(json.load(file)))
        if start[:1] == b"\x80":
            loaded = inert_pickle.load(file)
            return None if file.read(1) else dict(_flatten(loaded))  # torch's old format is several pickles.
    return None


def distributed_entries(index: Path, fetch: Callable[[str], Path]) -> Entries:
    """The entries of a torch.distributed.checkpoint folder, in the order of its files. `index` is its `.metadata`."""
    with index.open("rb") as file:
        metadata = inert_pickle.load(file).state
    found: Entries = {}
    places = [(key.state, place.state) for key, place in metadata["storage_data"].items()]
    for key, place in sorted(places, key=lambda pair: (pair[1]["relative_path"], pair[1]["offset"])):
        shard = functools.partial(fetch, place["relative_path"])
        record = _Archive(shard, place["offset"], place["length"])
        offset = list(key["offset"].arguments[0]) if key.get("offset") else []
        name = f"{key['fqn']}{offset}" if any(offset) else key["fqn"]
        found |= {(name, *keys): value for keys, value in (record.entries() or {}).items()}
    return found


class _Window(io.RawIOBase):
    """A span of a file, as a file."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._at)
        self._file.seek(self._start + self._at)
        data = self._file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


class _Archive:
    """What `torch.save` or `numpy.savez` has written to a span of a file."""

    def __init__(self, fetch: Fetch, start: int, length: int) -> None:
        self._fetch, self._span = fetch, (start, length)
        with self._open() as file, zipfile.ZipFile(file) as archive:
            self._members = {member.filename: member for member in archive.infolist()}

    def entries(self) -> Entries | None:
        if all(name.endswith(".npy") for name in self._members):
            return {(name[:-4],): _array(functools.partial(self._open_member, name)) for name in self._members}
        if (pickled := next((name for name in self._members if name.endswith("/data.pkl")), None)) is None:
            return None
        loaded, folder = inert_pickle.load(self._open_member(pickled)), pickled.removesuffix(".pkl")
        return dict(_flatten(loaded, lambda key, first, end: self._read(f"{folder}/{key}", first, end)))

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with self._fetch().open("rb") as file:
            yield _Window(file, *self._span)

    def _open_member(self, name: str) -> IO[bytes]:
        return io.BytesIO(self._read(name, 0, self._members[name].file_size))

    def _read(self, name: str, first: int, end: int) -> bytes:
        """A tensor may be a small view of a huge storage, and torch may leave out the checksums that zipfile wants."""
        member = self._members[name]
        with self._open() as file:
            if member.compress_type != zipfile.ZIP_STORED:
                with zipfile.ZipFile(file) as archive:
                    return archive.read(name)[first:end]
            file.seek(member.header_offset)
            file.seek(sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))) + first, io.SEEK_CUR)
            return bytes(file.read(end - first))


def _array(open_file: Callable[[], IO[bytes]]) -> Tensor:
    def load() -> Any:
        with open_file() as file:
            return numpy.load(file, allow_pickle=False)

    array = load()
    return Tensor(array.dtype.name, array.shape, lambda: bytes(load().tobytes()))


def _safetensors(file: IO[bytes], fetch: Fetch) -> Entries:
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(length, _IN_MEMORY_BYTES)))

    def read(first: int, end: int) -> bytes:
        with fetch().open("rb") as again:
            again.seek(8 + length + first)
            return again.read(end - first)

    found: Entries = dict(_flatten(header.pop("__metadata__", {})))
    for name, each in header.items():
        dtype = _SAFETENSORS_TYPES.get(each["dtype"], each["dtype"])
        found[name,] = Tensor(dtype, tuple(each["shape"]), functools.partial(read, *each["data_offsets"]))
    return found


def _flatten(root: object, read_storage: _ReadStorage | None = None) -> Iterator[tuple[tuple[str, ...], Any]]:
    seen: set[int] = set()

    def walk(keys: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
        if isinstance(value, Inert):
            if id(value) not in seen or value.name.startswith(("torch._utils.", "numpy.")):
                seen.add(id(value))
                yield from walk_object(keys, value)
        elif isinstance(value, dict) and value:
            for key, item in value.items():
                yield from walk((*keys, str(key)), item)
        elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
            yield from walk(keys, dict(enumerate(value)))
        elif isinstance(value, set | frozenset):
            yield keys, sorted(map(repr, value))
        elif isinstance(value, type) and issubclass(value, Inert):
            yield keys, value.name
        else:
            yield keys, list(value) if isinstance(value, tuple) else value

    def walk_object(keys: tuple[str, ...], value: Inert) -> Iterator[tuple[tuple[str, ...], Any]]:
        if read_storage and value.name in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            yield keys, _torch_tensor(value.arguments, read_storage)
        elif value.name.startswith("torch._utils._rebuild_parameter"):
            yield from walk(keys, value.arguments[0])
        elif value.name.startswith("numpy.") and (array := _pickled_array(value)):
            yield keys, array
        elif not value.name.startswith("cloudpickle."):  # That is code, and holds the path of its working folder.
            for part in (dict(enumerate(value.arguments)), value.items, value.state):
                if part is not None and part != {}:
                    yield from walk(keys, part)

    return walk((), root)


def _torch_tensor(arguments: Sequence[Any], read_storage: _ReadStorage) -> Tensor:
    (_, storage_type, key, *_), offset, shape, strides, _, _, *rest = arguments
    named = storage_type.name.rpartition(".")[2].removesuffix("Storage")
    dtype = _TORCH_TYPES.get(named) or rest[0].name.rpartition(".")[2]

    def read() -> bytes:
        if 0 in shape:
            return b""
        size = 2 if dtype == "bfloat16" else _numpy_type(dtype).itemsize
        last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        data = read_storage(key, offset * size, (last + 1) * size)
        return numpy.ndarray(shape, f"V{size}", data, 0, [stride * size for stride in strides]).tobytes()

    return Tensor(dtype, tuple(shape), read)


def _pickled_array(value: Inert) -> Tensor | None:
    if value.name.endswith("._reconstruct"):
        _, shape, dtype, _, data = value.state
    elif value.name.endswith("._frombuffer"):
        data, dtype, shape, *_ = value.arguments
    elif value.name.endswith(".scalar"):
        (dtype, data), shape = value.arguments, ()
    else:
        return None
    if not isinstance(data, bytes | bytearray):  # An array of objects.
        return None
    return Tensor(numpy.dtype(dtype.arguments[0]).name, tuple(shape), lambda: bytes(data))


def _numpy_type(name: str) -> Any:
    """The types that numpy lacks, such as the 8-bit floats, are read as bytes."""
    return numpy.dtype(name if name in numpy.sctypeDict else "uint8")
