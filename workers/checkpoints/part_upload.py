"""Hashes one rank's part of a checkpoint and writes it to storage, from wherever its node has it."""

import contextlib
import contextvars
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from fleet.model import limits
from fleet.model.checkpoints import File
from fleet.store.checkpoints import block_hashes
from fleet.store.objects import transfers
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import SMALL_REQUESTS, in_parallel
from fleet.system import files
from workers.checkpoints.snapshot_reuse import StoredCopies
from workers.checkpoints.staged_files import StagedFiles

_SMALL_BYTES = 16 * limits.MIB
_LARGE_FILES_AT_ONCE = 8
"""A large file is sent in parts, by threads of its own."""


@dataclass
class StoredPart:
    originals: list[File]
    links: list[File]
    blocks: dict[str, bytes] = field(default_factory=dict)
    """The hashes of the large files' blocks, by each file's SHA-256."""

    @property
    def files(self) -> list[File]:
        return [*self.originals, *self.links]


def store(
    root: Storage,
    slot: str,
    staged: StagedFiles,
    prefix: Callable[[str], str],
    copies: StoredCopies | None = None,
    known_hashes: Mapping[str, str] | None = None,
) -> StoredPart:
    """`prefix` gives each file's folder in the slot. What `copies` has in storage is not sent. This blocks."""
    sizes, links = staged.scan()
    known_hashes, blocks = known_hashes or {}, dict[str, bytes]()
    transfers.expect("storing", sum(sizes.values()))
    mostly_small = sum(size > _SMALL_BYTES for size in sizes.values()) <= _LARGE_FILES_AT_ONCE

    def sha256(name: str) -> str:
        return known_hashes.get(name) or hashing[name].result()

    def hash_file(name: str) -> str:
        if sizes[name] < block_hashes.SMALLEST_FILE_BYTES:
            return files.sha256(staged.path(name), transfers.record_progress)
        digest, blocks[digest] = block_hashes.of_file(staged.path(name), transfers.record_progress)
        return digest

    def put(name: str) -> None:
        key, sources = f"{slot}/{prefix(name)}/{name}", copies.sources(root, name, sizes[name]) if copies else []
        if not any(copies and source.sha256 == sha256(name) and copies.copy(root, source, key) for source in sources):
            root.put_file(key, staged.path(name))

    with ThreadPoolExecutor(2) as hashers:
        # Hashing a large file can outlast its upload, so it counts as progress, and ends with the transfer.
        unknown = (name for name in sizes if name not in known_hashes)
        hashing = {name: hashers.submit(contextvars.copy_context().run, hash_file, name) for name in unknown}
        in_parallel(put, sizes, SMALL_REQUESTS if mostly_small else _LARGE_FILES_AT_ONCE)
        by_name = {name: File(name, size, sha256(name), f"{prefix(name)}/{name}") for name, size in sizes.items()}
    in_parallel(lambda digest: root.put(block_hashes.key(slot, digest), blocks[digest]), list(blocks))
    for name, lease in staged.in_memory.items():
        lease.buffer.sha256 = by_name[name].sha256
    return StoredPart([*by_name.values()], [replace(by_name[to], path=name) for name, to in links.items()], blocks)


def named_shards(path_of: Callable[[str], Path], names: list[str]) -> list[str]:
    """Return the shards that this part's indexes and file names refer to, and that the part itself lacks."""
    required: set[str] = set()
    for name in names:
        parent, slash, base = name.rpartition("/")
        siblings: set[str] = set()
        if base == ".metadata":  # torch.distributed.checkpoint's index is a pickle, so it is never loaded.
            siblings = {m.decode() for m in re.findall(rb"__\d+_\d+\.distcp", path_of(name).read_bytes())}
        elif base.endswith(".index.json"):  # This is Hugging Face's index.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                siblings = {str(shard) for shard in json.loads(path_of(name).read_bytes())["weight_map"].values()}
        elif match := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5})\..*)", base):
            # Numbering starts at 0 or at 1, so only the shards that both have can be insisted on.
            last = min(int(match[4]), limits.CHECKPOINT_FILES)
            siblings = {f"{match[1]}{number:05d}{match[3]}" for number in range(1, last)}
        required.update(parent + slash + sibling for sibling in siblings)
    return sorted(required.difference(names))
