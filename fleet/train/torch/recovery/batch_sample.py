"""A sample of a step's arguments, which shows whether a replacement's loop has come to its predecessor's batch."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy
import torch
import xxhash

from fleet.train.torch import shard_files
from fleet.train.torch.recovery import packing

_MOST_ARRAYS, _ELEMENTS, _MOST_MEMBERS, _MOST_DEPTH = 16, 31, 64, 6


class BatchSample(NamedTuple):
    skipped: tuple[int, ...]
    """The places of the arrays that named objects hold, which a replacement is given and does not have to find."""
    digest: int

    @classmethod
    def of(cls, arguments: object, named: Collection[int]) -> "BatchSample":
        """`named` has the ids of the named objects' tensors."""
        arrays = _arrays(arguments)
        skipped = tuple(at for at, each in enumerate(arrays) if id(each) in named)
        return cls(skipped, _digest(arrays, skipped))

    def matches(self, arguments: object) -> bool:
        return _digest(_arrays(arguments), self.skipped) == self.digest


def _arrays(arguments: object) -> list[Any]:
    return list(islice(_walk(arguments, _MOST_DEPTH), _MOST_ARRAYS))


def _walk(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | numpy.ndarray):
        # A step that is given the weights has other ones in a replacement, which is one step ahead.
        is_data = not value.dtype.hasobject if isinstance(value, numpy.ndarray) else shard_files.is_dense(value)
        yield from [value] if is_data and not isinstance(value, torch.nn.Parameter) else ()
    elif depth:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = [getattr(value, each.name, None) for each in dataclasses.fields(value)]
        members = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        for member in islice(members, _MOST_MEMBERS):
            yield from _walk(member, depth - 1)


def _digest(arrays: list[Any], skipped: tuple[int, ...]) -> int:
    """The elements are spread over each array, since batches often begin alike, with a prompt or a margin."""
    digest, tensors = xxhash.xxh3_64(), []
    for each in (each for at, each in enumerate(arrays) if at not in skipped):
        if isinstance(each, numpy.ndarray):
            digest.update(each.flat[:: each.size // _ELEMENTS + 1].tobytes())
        else:
            tensors.append(each.detach().reshape(-1)[:: each.numel() // _ELEMENTS + 1])
    return digest.intdigest() ^ packing.fingerprint_of(packing.by_kind(tensors))
