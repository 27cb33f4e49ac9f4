"""Finding out which ranks hold the same tensor, by its contents.

Equal names do not mean equal weights: ranks may hold different experts or pipeline stages. torch.distributed.checkpoint
keeps one tensor for each key, so ranks may share a key only where their contents agree.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.tensor import DTensor

from fleet.system import torch_internals
from fleet.train.torch import host_group, shard_files

Key = tuple[str, str]
"""The name of the saved object that a tensor is part of, and the tensor's own key."""


class Fingerprint(NamedTuple):
    group: int
    """The lowest of the ranks that hold this tensor together. An unsharded tensor's group is its one rank."""
    form: str
    pieces: dict[tuple[int, ...], bytes]
    """The hash of each piece that this rank has, by its position in the tensor."""


class Replication(NamedTuple):
    holders: int
    """How many ranks have these contents."""
    variant: int | None = None
    """None for the contents that the lowest rank has. For any others, the lowest group that has them."""
    differs: bool = False
    """Another rank has other contents under this key."""
    drifted: bool = False
    """The tensor's placements say that some ranks have the same piece, but their contents differ."""


def compare(tensors: Mapping[Key, torch.Tensor]) -> tuple[dict[Key, Replication], set[str]]:
    """How each tensor is replicated, and the objects with a tensor that only some ranks have.

    Every rank must call it.
    """
    rank, world_size = dist.get_rank(), dist.get_world_size()
    ranks_of = functools.cache(lambda mesh: mesh.mesh.flatten().tolist())
    own = {key: _fingerprint(tensor, rank, world_size, ranks_of) for key, tensor in tensors.items()}
    # Under DDP and FSDP all ranks give the same account, which a hash shows without sending it.
    account = [
        (key, each._replace(group=-1) if shard_files.is_dense(tensors[key]) else each) for key, each in own.items()
    ]
    if host_group.all_agree(account):
        return dict.fromkeys(tensors, Replication(world_size)), set()
    # Through rank 0, since gathering on every rank would take the square of the world size.
    gathered: list[Any] | None = [None] * world_size if rank == 0 else None
    dist.gather_object(own, gathered, dst=0, group=host_group.get())
    answer: list[Any] = [None]
    dist.scatter_object_list(answer, _compare_ranks(gathered) if gathered else None, src=0, group=host_group.get())
    unusual, partial = answer[0]
    return {key: unusual.get(key, Replication(world_size)) for key in tensors}, partial


def _compare_ranks(ranks: list[dict[Key, Fingerprint]]) -> list[tuple[dict[Key, Replication], set[str]]]:
    """Each rank's answer, which leaves out the tensors that are the same on all ranks."""
    by_key: dict[Key, dict[int, Fingerprint]] = defaultdict(dict)
    for rank, fingerprints in enumerate(ranks):
        for key, fingerprint in fingerprints.items():
            by_key[key][rank] = fingerprint
    unusual: list[dict[Key, Replication]] = [{} for _ in ranks]
    for key, holders in by_key.items():
        for rank, result in _compare_key(holders).items():
            if result != Replication(len(ranks)):
                unusual[rank][key] = result
    partial = {name for (name, _), holders in by_key.items() if len(holders) < len(ranks)}
    return [(results, partial) for results in unusual]


def _compare_key(holders: Mapping[int, Fingerprint]) -> dict[int, Replication]:
    members: dict[int, list[int]] = defaultdict(list)
    for rank, fingerprint in holders.items():
        members[fingerprint.group].append(rank)
    drifted: set[int] = set()
    variants: dict[object, list[int]] = defaultdict(list)
    for group, ranks in sorted(members.items()):
        pieces = {piece for rank in ranks for piece in holders[rank].pieces.items()}
        if len(pieces) > len({position for position, _ in pieces}):
            drifted.add(group)
        variants[holders[ranks[0]].form, frozenset(pieces)].append(group)
    results = {}
    for number, groups in enumerate(variants.values()):
        count = sum(len(members[group]) for group in groups)
        for group in groups:
            result = Replication(count, groups[0] if number else None, len(variants) > 1, group in drifted)
            results.update(dict.fromkeys(members[group], result))
    return results


def _fingerprint(tensor: Any, rank: int, world_size: int, ranks_of: Any) -> Fingerprint:
    pieces: dict[tuple[int, ...], torch.Tensor]
    if isinstance(tensor, DTensor):
        ranks, coordinate = ranks_of(tensor.device_mesh), tensor.device_mesh.get_coordinate()
        split = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
        has_copies = any(
            tensor.device_mesh.size(axis) > 1 for axis in range(tensor.device_mesh.ndim) if axis not in split
        )
        pieces = {} if coordinate is None else {tuple(coordinate[axis] for axis in split): tensor.to_local()}
    elif torch_internals.is_sharded_tensor(tensor):
        ranks, has_copies = dist.get_process_group_ranks(torch_internals.group_of(tensor)), False
        pieces = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in tensor.local_shards()}
    else:
        ranks, has_copies, pieces = [rank], False, {(): tensor}
    if len(ranks) == world_size and not has_copies:
        pieces = {}  # Each piece is on one rank, so there is nothing to compare.
    form = f"{[*tensor.size()]} {tensor.dtype}"
    return Fingerprint(min(ranks), form, {position: digest(piece) for position, piece in pieces.items()})


def digest(tensor: torch.Tensor) -> bytes:
    hashed = xxhash.xxh3_128()
    for chunk in shard_files.chunks_of(tensor):
        hashed.update(chunk)
    return hashed.digest()
