"""Copies a peer's part of a memory snapshot to this node, and checks it as it arrives. The functions block."""

import hashlib
import os
from collections.abc import Callable
from io import FileIO

from fleet.model import limits
from fleet.model.checkpoints import File
from fleet.model.errors import DamagedCheckpointError
from fleet.model.memory_snapshots import ShareLocation
from fleet.store.checkpoints import block_hashes
from fleet.store.objects.transfers import in_parallel
from fleet.system import files
from workers.checkpoints.staged_files import StagedFiles
from workers.memory_snapshots.client import Client
from workers.memory_snapshots.parts import HeldPart, Listing
from workers.memory_snapshots.protocol import Request
from workers.node.shared_memory import Lease

_STREAMS = 4


def copy_part(
    client: Client, share: ShareLocation, rank: int, staged: StagedFiles, take: Callable[[int, int], Lease | None]
) -> HeldPart:
    """Fill `staged`. `take` is given a large file's position among them and its size, and may find memory for it."""
    listed = client.list(share.holders, share.snapshot_id, rank)
    originals = [file for file in listed if file.path == file.key]
    large = [file for file in originals if file.size >= limits.SMALLEST_IN_MEMORY][: limits.FILES_IN_MEMORY]
    for position, file in enumerate(large):
        if lease := take(position, file.size):
            staged.in_memory[file.path] = lease
    for file in listed:
        (path := staged.folder / file.path).parent.mkdir(parents=True, exist_ok=True)
        if file.path == file.key:
            path.touch()
        else:
            path.symlink_to(os.path.relpath(staged.folder / file.key, path.parent))
    blocks = in_parallel(lambda file: _copy_file(client, share, rank, file, staged), originals, _STREAMS)
    by_name = {file.path: hashes for file, hashes in zip(originals, blocks, strict=True) if hashes}
    return HeldPart(staged, listing=Listing(listed, by_name))


def _copy_file(client: Client, share: ShareLocation, rank: int, file: File, staged: StagedFiles) -> bytes:
    """Return the hashes of its blocks, if it is large."""
    is_large = file.size >= block_hashes.SMALLEST_FILE_BYTES
    blocks = client.blocks(share.holders, share.snapshot_id, rank, file.path) if is_large else b""
    checker, digest = block_hashes.Checker(blocks, file.size), hashlib.sha256(blocks)
    with FileIO(staged.path(file.path), "r+") as target:

        def write(data: bytes, offset: int) -> None:
            if is_large:
                checker.add(data, offset)
            else:
                digest.update(data)
            files.write_at(target, data, offset)

        try:
            client.read(share.holders, Request("bytes", share.snapshot_id, rank, file.path, 0, file.size), write)
            if digest.hexdigest() != file.sha256:
                raise block_hashes.MismatchError
        except block_hashes.MismatchError:
            raise DamagedCheckpointError(f"rank {rank}'s {file.path} does not match its hash") from None
    return blocks
