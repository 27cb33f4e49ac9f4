"""Keeps the last archives of large folders in FLEET_HOME, so that sending one again does not compress it again.

Every file is still read and hashed. Sizes and times would be quicker to compare, but NFS can show stale ones.
"""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import xxhash

from fleet.model import limits
from fleet.store.jobs import code
from fleet.system import files

_FEWEST_FILES, _MOST_BYTES, _KEPT = 100, 64 * limits.MIB, 4
_CHECKSUM_BYTES = 16


def pack(root: Path, names: Collection[str], size: int, home: Path) -> bytes:
    """Return what `code.pack` would, for files whose sizes add up to `size`."""
    if len(names) < _FEWEST_FILES or size > _MOST_BYTES:
        return code.pack(root, names)
    members, digest = list(code.read(root, names)), xxhash.xxh3_128()
    for name, mode, data in members:
        digest.update(f"{name}\0{mode}\0{len(data)}\0".encode())
        digest.update(data)
    kept = home / "archives" / digest.hexdigest()
    with contextlib.suppress(OSError), open(kept, "rb", buffering=0) as file:
        checksum, archive = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == xxhash.xxh3_128_digest(archive):
            os.utime(kept)
            return archive
    archive = code.zipped(members)
    with contextlib.suppress(OSError):  # A home that is full or read-only only costs time.
        _keep(kept, archive)
    return archive


def _keep(path: Path, archive: bytes) -> None:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with files.replacing(path, mode=0o600) as temporary:
        temporary.write_bytes(xxhash.xxh3_128_digest(archive) + archive)
    for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
        old.unlink()
