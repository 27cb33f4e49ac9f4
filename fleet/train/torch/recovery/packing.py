"""Turns tensors, and values that hold them, into bytes and fingerprints quickly enough to do at every step."""

import contextvars
import functools
import io
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from fleet.system import pickles, torch_internals
from fleet.train.torch import shard_files
from fleet.train.torch.state import pickle_module

Key = tuple[Any, ...]
Packed = list[tuple[list[Key], list[tuple[int, ...]], torch.dtype, bool, bytes]]
"""For each type of tensor: the keys, their shapes, the type, whether they are on the host, and their bytes."""

_SAMPLE_ELEMENTS = 16
_CHECKED_AT_ONCE = 1 << 22

_being_loaded: contextvars.ContextVar[list[Tensor]] = contextvars.ContextVar("tensors")


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.on_host else device)


def sample_views(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The first few elements of each tensor, in lists that can be joined."""
    rows = (each.detach()[(0,) * (each.dim() - 1) if each.numel() else ()] for each in tensors)
    return by_kind(row.reshape(-1)[:_SAMPLE_ELEMENTS] for row in rows)


def by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    alike: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        alike.setdefault((tensor.is_cpu, tensor.dtype), []).append(tensor)
    return list(alike.values())


def fingerprint_of(samples: list[list[Tensor]]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(_bytes_of(torch.cat(alike)) for alike in samples))


def checksum(tensors: Iterable[Tensor]) -> list[int]:
    """Of every element. It is worked out on the tensors' own device, and so takes about as long as reading them."""
    sums = []
    for tensor in tensors:
        flat = tensor.detach().contiguous().view(-1)
        words = flat.view(torch.int32 if flat.element_size() % 4 == 0 else torch.uint8)
        sums += [piece.sum(dtype=torch.int64) for piece in words.split(_CHECKED_AT_ONCE)]
    return [number for alike in by_kind(sums) for number in torch.stack(alike).tolist()]


@functools.cache
def _pickler_class() -> Any:
    class Pickler(pickle_module().Pickler):  # type: ignore[misc]
        tensors: list[Tensor]

        def reducer_override(self, obj: object) -> Any:
            if isinstance(obj, Tensor) and shard_files.is_dense(obj):
                self.tensors.append(obj)
                return _tensor_at, (len(self.tensors) - 1,)
            return NotImplemented if obj is _tensor_at else super().reducer_override(obj)

    return Pickler


def dumps(value: object, tensors: list[Tensor]) -> bytes:
    """Pickle a value without its tensors, which are added to the list."""
    pickler = _pickler_class()(file := io.BytesIO())
    pickler.tensors = tensors
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes, tensors: list[Tensor]) -> Any:
    token = _being_loaded.set(tensors)
    try:
        return pickles.loads(data)
    finally:
        _being_loaded.reset(token)


def _tensor_at(number: int) -> Tensor:
    return _being_loaded.get()[number]


def _bytes_of(flat: Tensor) -> bytes:
    return b"".join(shard_files.chunks_of(flat))


def pack(tensors: dict[Key, Tensor]) -> Packed:
    """Tensors of one type go together, so that a GPU is waited for once and not for each."""
    kinds: dict[tuple[torch.dtype, torch.device], list[Key]] = {}
    for key, tensor in tensors.items():
        kinds.setdefault((tensor.dtype, tensor.device), []).append(key)
    packed = []
    with torch.no_grad():
        for (dtype, device), keys in kinds.items():
            alike = [tensors[key] for key in keys]
            data = _bytes_of(torch_internals.flatten_tensors(alike))
            packed.append((keys, [tuple(each.shape) for each in alike], dtype, device.type == "cpu", data))
    return packed


def unpack(packed: Packed, device: torch.device) -> dict[Key, Tensor]:
    tensors = {}
    for keys, shapes, dtype, on_host, data in packed:
        flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
        ends = itertools.accumulate(torch.Size(shape).numel() for shape in shapes)
        for key, shape, (start, end) in zip(keys, shapes, itertools.pairwise([0, *ends]), strict=True):
            tensors[key] = flat[start:end].view(shape).to("cpu" if on_host else device, copy=True)
    return tensors
