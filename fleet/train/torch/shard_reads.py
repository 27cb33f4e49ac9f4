"""Reads tensors from the files that `shard_files` writes, with one copy of each and no `torch.load`.

An archive is read in this way only if it begins exactly as this torch would write the wanted tensor. That proves its
type, its shape and where its bytes are. Any other, such as one that is being resharded, is left to torch.
"""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Mapping
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlanner, ReadItem

from fleet.model.errors import DamagedCheckpointError
from fleet.model.limits import MIB
from fleet.train.torch import shard_files

_LIBC = ctypes.CDLL(None)
_POPULATE_WRITE = 23
"""From linux/mman.h. A kernel before 5.14 refuses it, which costs only time."""


def read(folder: Path, places: Mapping[Any, Any], items: list[ReadItem], planner: LoadPlanner) -> list[ReadItem]:
    """Load what can be loaded directly, and return the other items. `places` is the index's `storage_data`."""
    by_file: dict[str, list[ReadItem]] = defaultdict(list)
    for item in items:
        by_file[places[item.storage_index].relative_path].append(item)
    reader, left = _Reader(planner), list[ReadItem]()
    for name, wanted in by_file.items():
        with FileIO(folder / name) as file:
            left += [item for item in wanted if not reader.read(file, places[item.storage_index], item)]
    return left


class _Reader:
    def __init__(self, planner: LoadPlanner) -> None:
        self._planner = planner
        self._spare = torch.empty(0, dtype=torch.uint8, device="cpu")
        """Takes the bytes for a tensor that is on a GPU or is laid out otherwise. New memory is slow, so it is kept."""

    def read(self, file: FileIO, place: Any, item: ReadItem) -> bool:
        if item.type is LoadItemType.BYTE_IO or any(item.storage_offsets):
            return False
        target = self._planner.resolve_tensor(item).detach()
        if not (shard_files.is_dense(target) and target.numel() and target.size() == item.lengths):
            return False
        head, tail = shard_files.envelope(target.dtype, target.size())
        file.seek(place.offset)
        if place.length != len(head) + target.nbytes + len(tail) or file.read(len(head)) != head:
            return False
        if target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg()):
            _fill(shard_files.as_bytes(target), file)
            torch.autograd.graph.increment_version(target)
        else:
            if len(self._spare) < target.nbytes:
                self._spare = torch.empty(target.nbytes, dtype=torch.uint8, device="cpu")
            _fill(data := self._spare[: target.nbytes], file)
            target.copy_(data.view(target.dtype).view(target.size()))
        self._planner.commit_tensor(item, target)
        return True


def _fill(data: torch.Tensor, file: FileIO) -> None:
    address, size = data.data_ptr(), data.numel()
    if sys.platform == "linux" and size >= MIB:  # A new model has no pages yet, and one call is cheaper than faults.
        before = address % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(before + size), _POPULATE_WRITE)
    rest = memoryview((ctypes.c_ubyte * size).from_address(address))
    while rest:
        if not (count := file.readinto(rest)):
            raise DamagedCheckpointError(f"{file.name} ends in the middle of a tensor")
        rest = rest[count:]
