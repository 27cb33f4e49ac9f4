"""Hashing a sample by its value, so that the hash is the same in any process."""

import hashlib
import pickle
from typing import Any

import torch


def fingerprint(item: Any) -> str:
    return Digest(item).text


class Digest:
    """A hash of an item's value, which is the same in any process."""

    def __init__(self, item: Any) -> None:
        self._hash, self.size = hashlib.blake2b(digest_size=8), 0
        pickler = _ValuePickler(self)
        pickler.fast = True  # Otherwise equal values pickle differently when they are one object.
        try:
            pickler.dump(item)
        except (TypeError, ValueError, RecursionError, pickle.PicklingError):
            self.write(repr(item).encode())
        self.text = self._hash.hexdigest()

    def write(self, data: Any) -> None:
        self._hash.update(data)
        self.size += memoryview(data).nbytes


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # Its own pickle holds an address, and the whole of its storage.
            flat = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            return str, (tuple(value.shape), flat.view(torch.uint8).numpy().tobytes())
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return str, (value.__qualname__,)
        return NotImplemented
