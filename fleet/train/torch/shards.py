"""Tensors in torch.distributed.checkpoint's files, and the outlines of the states that they were taken from.

An outline is a state with each stored tensor replaced by a reference, a dict that has its key. Loading follows the
outline, not the object that is being restored, so it needs no key to exist beforehand.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.tensor import DTensor, Replicate

from fleet.system import torch_internals
from fleet.train import upgrades
from fleet.train.link import Link
from fleet.train.torch import replication, shard_files, shard_reads
from fleet.train.torch.shard_files import is_dense as is_dense

KeyPath = tuple[Any, ...]
"""The keys and positions that lead to a value in a nested state."""

Role = Literal["weight", "replica", "buffer", "own"]
"""How an unsharded tensor is saved.

A `weight` is stored once for all the ranks that have the same contents. If some ranks differ, it cannot be loaded at
another world size. A `replica` then can: DDP treats it as the same everywhere, so all ranks get rank 0's. An `own`
tensor stays in the rank's outline. So does a `buffer`, except that rank 0's makes a whole model for other tools.
"""


class StoredTensor(NamedTuple):
    """A stored tensor that is about to be loaded."""

    size: torch.Size
    dtype: torch.dtype
    layout: str | None
    """How it was sharded, if it was a DTensor."""


Allocator = Callable[[KeyPath, StoredTensor], torch.Tensor | None]
"""Gives the tensor to load a stored one into, laid out as its owner needs it. None asks for a whole one."""

Fetch = Callable[[Mapping[str, Sequence[tuple[int, int]]]], dict[str, Path]]
"""`PartialCheckpoint.fetch`."""

_KEY = "__fleet_tensor__"


def is_sharded(value: object) -> bool:
    return isinstance(value, DTensor) or torch_internals.is_sharded_tensor(value)


class _Entry(NamedTuple):
    name: str
    tensor: torch.Tensor
    role: Role
    reference: dict[str, Any]


class Writer:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._entries: dict[str, _Entry] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self.size = 0
        """About how many bytes fall to this rank."""
        self.held_bytes = 0
        """How many bytes this rank has, and so would load."""
        self.split: set[str] = set()
        """The names of the objects of which the ranks hold different parts, such as the stages of a pipeline."""

    def outline(self, name: str, state: Any, role_of: Callable[[KeyPath, torch.Tensor], Role]) -> Any:
        """Replace the state's tensors with references. The outline is complete once `deduplicate` has been called."""

        def take(key_path: KeyPath, value: Any) -> Any:
            role = "weight" if is_sharded(value) else role_of(key_path, value) if is_dense(value) else "own"
            if role == "own" or (role == "buffer" and self._rank):
                return value
            key = ".".join(map(str, (name, *key_path)))
            while key in self._entries:  # {"a.b": x} and {"a": {"b": y}} spell the same.
                key += "'"
            reference: dict[str, Any] = {_KEY: key}
            if isinstance(value, DTensor):
                reference["layout"] = _layout(value)
                value = _reduced(value)
            elif not is_sharded(value):
                reference["on_device"] = not value.is_cpu
                value = value.detach()
            self._entries[key] = _Entry(name, value, role, reference)
            return reference

        return _map(state, (), take)

    def deduplicate(self) -> None:
        """Give a key of its own to whatever differs from other ranks' of the same name. Every rank must call it."""
        compared = {key: entry for key, entry in self._entries.items() if entry.role != "buffer"}
        if upgrades.has_older_peers() and not all(
            entry.role == "replica" or _is_on_all_ranks(entry.tensor) for entry in compared.values()
        ):
            upgrades.require_upgraded_peers("saving weights that may differ by rank")
        # Older ranks would not take part in the comparison.
        if self._world_size > 1 and not upgrades.has_older_peers():
            replications, self.split = replication.compare(
                {(each.name, key): each.tensor for key, each in compared.items()}
            )
        else:
            replications = {}
        for key, (name, tensor, role, reference) in self._entries.items():
            copies = replications.get((name, key), replication.Replication(self._world_size))
            if copies.variant is not None:
                reference[_KEY] = f"{key}@rank{copies.variant}"
            if copies.differs:
                reference["resized"] = key if role == "replica" else None
            if copies.drifted and isinstance(tensor, DTensor):
                reference["piece"] = tensor.to_local()
            self._tensors[reference[_KEY]] = tensor
            self.size += tensor.size().numel() * tensor.dtype.itemsize // copies.holders
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            self.held_bytes += local.size().numel() * tensor.dtype.itemsize

    def write(self, folder: Path, link: Link | None) -> None:
        shard_files.write(self._tensors, folder, link, is_alone=self._world_size == 1)


class _FileReader(FileSystemReader):
    """Reads the index once. It lists every rank's shards, and torch asks for it again for each object that it loads."""

    _index: Metadata | None = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._index = self._index or super().read_metadata(*args, **kwargs)
        return self._index

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Any:
        left = shard_reads.read(Path(self.path), self.storage_data, plan.items, planner)
        return super().read_data(replace(plan, items=left), planner)


class _FetchingReader(_FileReader):
    """Has the worker fetch the byte ranges that a plan needs, and reads them from wherever it has put them."""

    def __init__(self, folder: Path, fetch: Fetch) -> None:
        super().__init__(folder)
        self._fetch = fetch

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Any:
        needed = {item.storage_index: self.storage_data[item.storage_index] for item in plan.items}
        spans: dict[str, list[tuple[int, int]]] = {}
        for stored in needed.values():
            spans.setdefault(stored.relative_path, []).append((stored.offset, stored.length))
        paths = self._fetch(spans)
        self.storage_data = {at: replace(each, relative_path=paths[each.relative_path]) for at, each in needed.items()}
        return super().read_data(plan, planner)


class Reader:
    def __init__(
        self, folder: Path, device: torch.device, saved_world_size: int, world_size: int, fetch: Fetch | None
    ) -> None:
        self._files, self._device = _FetchingReader(folder, fetch) if fetch else _FileReader(folder), device
        self._stored = self._files.read_metadata().state_dict_metadata
        self._saved_world_size = saved_world_size
        self.is_resized = saved_world_size != world_size

    def fill(self, outline: Any, allocate: Allocator) -> Any:
        """The state that `outline` was made from."""
        tensors: dict[str, torch.Tensor] = {}
        pieces: list[tuple[DTensor, torch.Tensor]] = []

        def place(key_path: KeyPath, value: Any) -> Any:
            if not _is_key(value):
                return value
            key = value.get("resized", value[_KEY]) if self.is_resized else value[_KEY]
            if key is None:
                raise self.cannot_reshard(value[_KEY].partition("@rank")[0])
            stored = self._stored[key]
            assert isinstance(stored, TensorStorageMetadata)
            tensor = allocate(key_path, StoredTensor(stored.size, stored.properties.dtype, value.get("layout")))
            if tensor is None:
                device = self._device if value.get("on_device") else "cpu"
                tensor = torch.empty(stored.size, dtype=stored.properties.dtype, device=device)
            elif tensor.size() != stored.size:
                raise ValueError(f"{key} was saved with shape {[*stored.size]}, and now has {[*tensor.size()]}")
            if "piece" in value and not self.is_resized and _layout(tensor) == value["layout"]:
                pieces.append((cast(DTensor, tensor), value["piece"]))
            tensors[key] = tensor
            return tensor

        state = _map(outline, (), place)
        if tensors:
            # Each rank can get any file, so none needs to wait for another.
            with shard_files.unwrapped_errors():
                planner = DefaultLoadPlanner(flatten_state_dict=False)
                load(tensors, storage_reader=self._files, planner=planner, no_dist=True)
        with torch.no_grad():
            for tensor, piece in pieces:  # The stored tensor has only one of the replicas that had drifted apart.
                tensor.to_local().copy_(piece)
        return state

    def cannot_reshard(self, what: str) -> ValueError:
        return ValueError(
            f"{what} differed between the {self._saved_world_size} ranks that saved it, and there is no telling how "
            f"to divide it among another number; load it on {self._saved_world_size} ranks"
        )


@dataclass(frozen=True)
class Saved:
    """What a checkpoint has under one name."""

    name: str
    reader: Reader
    outline: Any
    """This rank's outline, or rank 0's if this rank is new."""
    outlines: Callable[[], list[Any]]
    """Gives every rank's outline, which takes reading each rank's file."""
    is_regrouped: bool
    """The ranks held different parts of the object, and their number has changed."""


def in_place(current: Any) -> Allocator:
    """Load straight into the tensors that the object has now."""

    def allocate(key_path: KeyPath, wanted: StoredTensor) -> torch.Tensor | None:
        try:
            tensor: torch.Tensor = functools.reduce(operator.getitem, key_path, current)
        except (LookupError, TypeError):
            return None
        if is_sharded(tensor):
            return tensor
        # A whole tensor of another shape is for the object to judge: lazy layers and some buffers take it.
        fits = is_dense(tensor) and (tensor.size(), tensor.dtype) == (wanted.size, wanted.dtype)
        return tensor.detach() if fits else None

    return allocate


def laid_out_as(parameters: Iterable[torch.Tensor]) -> Allocator:
    """Load what was sharded like one of these parameters into a new tensor that is sharded like it now."""
    models = {(each.size(), _layout(each)): each for each in parameters if isinstance(each, DTensor)}

    def allocate(_: KeyPath, wanted: StoredTensor) -> torch.Tensor | None:
        model = models.get((wanted.size, wanted.layout))
        return None if model is None else torch.empty_like(model, dtype=wanted.dtype)

    return allocate


def _is_on_all_ranks(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh.size() == torch.distributed.get_world_size()


def _layout(tensor: torch.Tensor) -> str | None:
    return f"{tensor.device_mesh.mesh_dim_names} {tensor.placements}" if isinstance(tensor, DTensor) else None


def _reduced(tensor: DTensor) -> DTensor:
    """A partial sum means nothing without the other ranks' terms."""
    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return tensor if tuple(placements) == tensor.placements else tensor.redistribute(placements=placements)


def _is_key(value: object) -> bool:
    return type(value) is dict and _KEY in value


def _map(value: Any, key_path: KeyPath, change: Callable[[KeyPath, Any], Any]) -> Any:
    if isinstance(value, dict) and not _is_key(value):
        changed = {key: _map(item, (*key_path, key), change) for key, item in value.items()}
        if all(changed[key] is item for key, item in value.items()):
            return value
        same_kind = copy.copy(value)  # With its attributes: a module's state keeps its layers' versions in one.
        same_kind.update(changed)
        return same_kind
    if type(value) in (list, tuple):
        return type(value)(_map(item, (*key_path, position), change) for position, item in enumerate(value))
    return change(key_path, value)
