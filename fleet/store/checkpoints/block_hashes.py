"""The hashes of a large file's blocks, with which any range of it can be checked while it is being read.

They are an object of their own, `SLOT/.blocks/SHA256`, which holds 8 bytes of XXH3 for each block. The manifest's
SHA-256 stays the authority: if the object is missing, or a block does not match it, the whole file is read and hashed.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fleet.model.limits import KIB, MIB

BLOCK_BYTES = 256 * KIB
SMALLEST_FILE_BYTES = 4 * MIB
_HASH_BYTES = 8


class MismatchError(Exception):
    pass


def _xxhash() -> Any:
    """It is imported on first use, so that a rank can report and resume in an image whose Python lacks it."""
    import xxhash

    return xxhash


def key(slot: str, sha256: str) -> str:
    return f"{slot}/.blocks/{sha256}"


def count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def of_file(path: Path, on_block: Callable[[], object]) -> tuple[str, bytes]:
    """Return the file's SHA-256 and its blocks' hashes, from one pass."""
    whole, blocks = hashlib.sha256(), bytearray()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            whole.update(block)
            blocks += _xxhash().xxh3_64_digest(block)
            on_block()
    return whole.hexdigest(), bytes(blocks)


def blocks_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return b"".join(map(_xxhash().xxh3_64_digest, iter(lambda: file.read(BLOCK_BYTES), b"")))


class Checker:
    """Checks a run of whole blocks, whose bytes must arrive in order."""

    def __init__(self, hashes: bytes, size: int) -> None:
        self._hashes, self._size, self._block = hashes, size, _xxhash().xxh3_64()

    def add(self, data: bytes, offset: int) -> None:
        """Raises `MismatchError` at the end of a wrong block."""
        view = memoryview(data)
        while view:
            number = offset // BLOCK_BYTES
            end = min((number + 1) * BLOCK_BYTES, self._size)
            self._block.update(taken := view[: end - offset])
            view, offset = view[len(taken) :], offset + len(taken)
            if offset == end:
                if self._block.digest() != self._hashes[number * _HASH_BYTES : (number + 1) * _HASH_BYTES]:
                    raise MismatchError
                self._block.reset()
