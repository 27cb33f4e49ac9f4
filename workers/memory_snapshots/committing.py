"""Uploads the parts of a memory snapshot that is to be committed. The functions block."""

from collections.abc import Callable

from fleet.model import layout, limits
from fleet.model.errors import DamagedCheckpointError
from fleet.model.memory_snapshots import SnapshotUpload
from fleet.store.checkpoints import manifests, part_lists
from fleet.store.objects import transfers
from fleet.store.objects.storage import open_storage
from fleet.system import files
from workers.checkpoints import part_upload
from workers.memory_snapshots.parts import HeldPart, digest_of


def offer_names(order: SnapshotUpload, parts: list[HeldPart]) -> dict[int, list[str] | None]:
    """Return each rank's names for the coordinator to compare. Long lists are stored instead."""

    def offer(rank_and_part: tuple[int, HeldPart]) -> list[str] | None:
        rank, part = rank_and_part
        names = list(files.walk(part.staged.folder, strict=True))
        limit = limits.INLINE_FILES // (order.compared_parts if rank else 1)
        return part_lists.offer_names(open_storage(order.root), order.snapshot_id, rank, names, limit)

    manifests.require_mounted(order.anchor, "the worker")
    return dict(zip(order.ranks, transfers.in_parallel(offer, zip(order.ranks, parts, strict=True)), strict=True))


def upload(order: SnapshotUpload, parts: list[HeldPart]) -> list[int]:
    """Store each of the order's parts and its list of files. Return how many files each has."""

    def prefixes(rank: int) -> Callable[[str], str]:
        if order.disjoint or rank == 0:
            return lambda _: order.folder
        return part_lists.prefixes(root, rank, order.clashes)

    def store(rank_and_part: tuple[int, HeldPart]) -> int:
        rank, part = rank_and_part
        expected = {file.path: file.sha256 for file in part.listing().files}
        stored = part_upload.store(root, slot, part.staged, prefixes(rank))
        blocks = {digest: digest_of(hashes) for digest, hashes in stored.blocks.items()}
        if {file.path: blocks.get(file.sha256, file.sha256) for file in stored.files} != expected:
            raise DamagedCheckpointError(f"rank {rank}'s part has changed since it was saved")
        requires = part_upload.named_shards(part.staged.path, [*expected])
        part_lists.put_files(root, order.snapshot_id, rank, stored.files, requires)
        return len(stored.files)

    root, slot = open_storage(order.root), layout.slot(order.snapshot_id)
    manifests.require_mounted(order.anchor, "the worker")
    return transfers.in_parallel(store, zip(order.ranks, parts, strict=True))
