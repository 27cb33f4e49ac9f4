"""Writes torch.distributed.checkpoint's files with one copy of each tensor, and plans a save only once.

A rank's file is one `torch.save` archive after another. All but a tensor's own bytes depends only on its shape and
type. So once torch has planned a state, later saves only confirm that plan, and copy the tensors to known places.
"""

import contextlib
import functools
import io
import itertools
import math
import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.utils.serialization import config

from fleet.system import torch_internals
from fleet.train import shared_buffers, upgrades
from fleet.train.link import Link
from fleet.train.torch import host_group

_INDEX = ".metadata"
_ALIGNMENT = 64
_CHUNK_BYTES = 64 << 20
"""How much of a GPU's tensor is in the rank's own memory at a time."""


class _Record(NamedTuple):
    """One tensor's archive."""

    item: WriteItem
    offset: int
    head: bytes
    size: int
    tail: bytes
    """It ends with the padding before the next archive."""
    length: int
    """Without that padding."""

    @property
    def end(self) -> int:
        return self.offset + len(self.head) + self.size + len(self.tail)


@dataclass
class _Layout:
    """What torch has planned for this rank."""

    number: int
    """The same on all ranks that took part in that planning."""
    forms: list[object]
    file_name: str = ""
    records: Sequence[_Record] = ()
    index: bytes = b""
    """Only rank 0 has it."""


_last: _Layout | None = None
_plannings = itertools.count(1)


def write(tensors: dict[str, torch.Tensor], folder: Path, link: Link | None, *, is_alone: bool) -> None:
    """Of the ranks that have a key, one writes it. Every rank must call this."""
    global _last
    if not is_alone and upgrades.has_older_peers():  # They take part only in torch's own steps.
        _save(tensors, FileSystemWriter(folder, sync_files=False), None, is_alone=False)
        return
    group = None if is_alone else host_group.get()
    forms = [group, *(_form(key, tensor) for key, tensor in tensors.items())]
    known = _last if _last and _last.forms == forms else None
    is_shared = is_alone or host_group.all_agree(known and known.number)
    if known and is_shared:
        planner = DefaultSavePlanner()
        planner.set_up_planner(tensors)
        _write_records(folder / known.file_name, known.records, planner, link)
        if known.index:
            _write_index(folder / _INDEX, known.index, link)
        return
    _last, layout = None, _Layout(next(_plannings), forms)
    _save(tensors, _Writer(folder, layout, link), group, is_alone=is_alone)
    if layout.file_name:
        layout.index = (folder / _INDEX).read_bytes() if (folder / _INDEX).exists() else b""
        _last = layout


def chunks_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The tensor's bytes, in row-major order."""
    for chunk in as_bytes(tensor).split(_CHUNK_BYTES) if tensor.numel() else ():
        # Tensor.numpy() would leave the storage unable to be resized, which FSDP and offloading need.
        yield numpy.from_dlpack(chunk.cpu()).data


@contextlib.contextmanager
def unwrapped_errors() -> Iterator[None]:
    """Hide torch's warning about a single process, and raise the real error, since torch's wrapper is no Exception."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as wrapper:
        raise wrapper.failures[min(wrapper.failures)][0] from None


class _Writer(FileSystemWriter):
    """Writes this rank's file for torch, and fills in the layout."""

    def __init__(self, folder: Path, layout: _Layout, link: Link | None) -> None:
        super().__init__(folder, sync_files=False)
        self._folder, self._layout, self._link = folder, layout, link

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Any:
        pieces: list[Any] = [planner.resolve_data(item) for item in plan.items]
        if not all(map(is_dense, pieces)):  # A subclass's archive may hold anything.
            return super().write_data(plan, planner)
        name, records = f"{plan.storage_data.prefix}0.distcp", list[_Record]()
        for item, piece in zip(plan.items, pieces, strict=True):
            head, tail = envelope(piece.dtype, piece.size())
            length, offset = len(head) + piece.nbytes + len(tail), records[-1].end if records else 0
            records.append(_Record(item, offset, head, piece.nbytes, tail + bytes(-length % _ALIGNMENT), length))
        _write_records(self._folder / name, records, planner, self._link)
        self._layout.file_name, self._layout.records = name, records
        places = (torch_internals.place_in_file(name, record.offset, record.length) for record in records)
        results: Any = torch.futures.Future()
        results.set_result(
            [WriteResult(each.item.index, each.length, at) for each, at in zip(records, places, strict=True)]
        )
        return results


def _save(tensors: dict[str, torch.Tensor], writer: FileSystemWriter, group: Any, *, is_alone: bool) -> None:
    # The worker hashes the files and makes them durable, off the training's clock.
    with unwrapped_errors(), config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
        save(tensors, storage_writer=writer, process_group=group, no_dist=is_alone)


def _form(key: str, tensor: Any) -> object:
    """All that torch's plan for this tensor depends on."""
    where: object = None
    if isinstance(tensor, DTensor):
        piece = torch_internals.local_piece(tensor)
        where = tensor.device_mesh, tensor.placements, piece.size(), type(piece)
    elif torch_internals.is_sharded_tensor(tensor):
        where = [
            (shard.metadata.shard_offsets[:], shard.tensor.size(), type(shard.tensor))
            for shard in tensor.local_shards()
        ]
    return key, type(tensor), tensor.dtype, tensor.size(), where


def is_dense(value: Any) -> bool:
    plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return plain and not (value.is_quantized or value.is_meta or value.is_nested)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)


def _write_records(path: Path, records: Sequence[_Record], planner: Any, link: Link | None) -> None:
    pieces = [planner.resolve_data(record.item) for record in records]
    if link and records and (mapping := shared_buffers.borrow(link, path, records[-1].end)):
        _fill(mapping, records, pieces)
        return
    with path.open("wb") as file:
        for record, piece in zip(records, pieces, strict=True):
            file.writelines(itertools.chain([record.head], chunks_of(piece), [record.tail]))


def _fill(mapping: shared_buffers.Mapping, records: Sequence[_Record], pieces: list[torch.Tensor]) -> None:
    memory, gpus = mapping.memory, {piece.device for piece in pieces if piece.is_cuda}
    window = torch.frombuffer(memory, dtype=torch.uint8)
    if gpus and mapping.is_pinned is None:
        mapping.is_pinned = _pin(mapping, window, min(gpus, key=str))
    try:
        for record, piece in zip(records, pieces, strict=True):
            start = record.offset + len(record.head)
            memory[record.offset : start], memory[start + record.size : record.end] = record.head, record.tail
            if record.size:
                is_queued = bool(piece.is_cuda and mapping.is_pinned)
                window[start : start + record.size].copy_(as_bytes(piece), non_blocking=is_queued)
    finally:
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()


def _pin(mapping: shared_buffers.Mapping, window: torch.Tensor, gpu: torch.device) -> bool:
    """Let a GPU write straight into the buffer. Where CUDA refuses, copies are slower and just as right."""
    runtime, address, owner = torch.cuda.cudart(), window.data_ptr(), os.getpid()
    with torch.cuda.device(gpu):
        if int(runtime.cudaHostRegister(address, window.numel(), 0)):
            with contextlib.suppress(RuntimeError):  # CUDA reports the refusal again at the next kernel's launch.
                torch.ones(1, device=gpu)
            return False

    def unpin(_memory: object) -> None:
        if os.getpid() == owner:
            runtime.cudaHostUnregister(address)

    weakref.finalize(mapping, unpin, mapping.memory).atexit = False
    return True


def _write_index(path: Path, index: bytes, link: Link | None) -> None:
    if link and (mapping := shared_buffers.borrow(link, path, len(index))):
        mapping.memory[:] = index
    else:
        path.write_bytes(index)


class _Envelope(io.BytesIO):
    """Takes an archive in which torch seeks past the tensor's bytes, and keeps only what is around them."""

    gap_at: int | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        assert (whence, self.gap_at) == (os.SEEK_CUR, None)
        self.gap_at = self.tell()
        return self.gap_at


@functools.lru_cache(maxsize=4096)
def envelope(dtype: torch.dtype, size: torch.Size) -> tuple[bytes, bytes]:
    """What `torch.save` writes before and after the bytes of such a tensor."""
    sink = _Envelope()
    with torch.serialization.skip_data(), config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
        torch.save(torch.empty(size, dtype=dtype, device="cpu"), sink)
    assert sink.gap_at is not None or not math.prod(size)
    return sink.getvalue()[: sink.gap_at or 0], sink.getvalue()[sink.gap_at or 0 :]
