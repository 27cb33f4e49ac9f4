"""Tensors in torch.distributed.checkpoint's files, and the outlines of the states that they were taken from.

An outline is a state with each stored tensor replaced by its key. Loading follows the outline, not the
object that is being restored, so it needs no key to exist beforehand.
"""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor
from torch.utils.serialization import config

Trail = tuple[Any, ...]
"""The keys and positions that lead to a value in a nested state."""

Blank = Callable[[Trail, torch.Size, torch.dtype], torch.Tensor | None]
"""Gives the tensor to load a stored one into, laid out as its owner needs it. None asks for a whole one."""

_KEY = "__fleet_tensor__"


def is_sharded(value: object) -> bool:
    return isinstance(value, DTensor | ShardedTensor)


class Writer:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._tensors: dict[str, torch.Tensor] = {}

    def outline(self, name: str, state: Any, store: Callable[[Trail], bool]) -> Any:
        """Take the sharded tensors, and the whole ones that `store` picks. Of ranks that offer one, one writes it."""

        def take(trail: Trail, value: Any) -> Any:
            if not (is_sharded(value) or (_is_dense(value) and store(trail))):
                return value
            key = ".".join(map(str, (name, *trail)))
            while key in self._tensors:  # {"a.b": x} and {"a": {"b": y}} spell the same.
                key += "'"
            self._tensors[key] = value
            return {_KEY: key}

        return _map(state, (), take)

    @property
    def size(self) -> int:
        """About how many bytes fall to this rank."""
        total = sum(tensor.size().numel() * tensor.dtype.itemsize for tensor in self._tensors.values())
        return total // self._world_size

    def write(self, folder: Path) -> None:
        # The worker hashes the files and makes them durable, off the training's clock.
        with _plainly(), config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            writer = FileSystemWriter(folder, sync_files=False)
            save(self._tensors, storage_writer=writer, no_dist=self._world_size == 1)


class Reader:
    def __init__(self, folder: Path) -> None:
        self._files = FileSystemReader(folder)
        self._stored = self._files.read_metadata().state_dict_metadata

    def fill(self, outline: Any, blank: Blank) -> Any:
        """The state that `outline` was made from."""
        tensors: dict[str, torch.Tensor] = {}

        def place(trail: Trail, value: Any) -> Any:
            if not _is_key(value):
                return value
            stored = self._stored[value[_KEY]]
            assert isinstance(stored, TensorStorageMetadata)
            tensor = blank(trail, stored.size, stored.properties.dtype)
            if tensor is None:
                tensor = torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
            elif tensor.size() != stored.size:
                raise ValueError(f"{value[_KEY]} was saved with shape {[*stored.size]}, and now has {[*tensor.size()]}")
            tensors[value[_KEY]] = tensor
            return tensor

        state = _map(outline, (), place)
        if tensors:
            # Each rank has every file, so none needs to wait for another.
            with _plainly():
                planner = DefaultLoadPlanner(flatten_state_dict=False)
                load(tensors, storage_reader=self._files, planner=planner, no_dist=True)
        return state


def _is_dense(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_quantized


def _is_key(value: object) -> bool:
    return type(value) is dict and _KEY in value


def _map(value: Any, trail: Trail, change: Callable[[Trail, Any], Any]) -> Any:
    if isinstance(value, dict) and not _is_key(value):
        changed = {key: _map(item, (*trail, key), change) for key, item in value.items()}
        if all(changed[key] is item for key, item in value.items()):
            return value
        same_kind = copy.copy(value)  # With its attributes: a module's state keeps its layers' versions in one.
        same_kind.update(changed)
        return same_kind
    if type(value) in (list, tuple):
        return type(value)(_map(item, (*trail, position), change) for position, item in enumerate(value))
    return change(trail, value)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Without the warning about a single process, and with the real error: the wrapper is not an Exception."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as wrapper:
        raise wrapper.failures[min(wrapper.failures)][0] from None
