"""Reading some rows of a block that can only be decoded from its start, such as a row group or a gzip file.

A block that is read in many slices would be decoded again for each. So once a process has decoded twice a block's rows
in vain, it decodes the block into the node's cache, and takes later slices from there.
"""

import bisect
import functools
import hashlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple, Protocol

import pyarrow as pa

from fleet.data.blocks import Block, Columns
from fleet.data.formats import cache
from fleet.data.formats.files import File


class Piece(NamedTuple):
    start: int
    stop: int
    columns: Columns


class SequentialBlock(Block, Protocol):
    def decode(self, start: int, names: Sequence[str]) -> Iterator[Piece]:
        """Decode from the piece that holds row `start` to the end of the block."""


def fingerprint(*facts: object) -> str:
    """Hash the facts for a block's identity. Their repr must be the same in every process."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def piece_bytes(usual: int, columns: int) -> int:
    """Each column of each piece has a fixed cost, so a table with over 512 columns gets larger pieces."""
    return min(max(usual, usual * columns // 512), 16 * usual)


def read(
    block: SequentialBlock, file: File, start: int, stop: int, names: Sequence[str], constants: Mapping[str, pa.Scalar]
) -> Iterator[Columns]:
    """Implement `Block.read`. `constants` are the columns that have one value in all of the file's rows."""
    stop, stored = min(stop, block.rows), [name for name in names if name not in constants]
    if start >= stop:
        return
    for piece in block.decode(0, stored) if stop - start == block.rows else _pieces(block, start, stop, stored):
        file.check_unchanged()
        first, last = max(start, piece.start) - piece.start, min(stop, piece.stop) - piece.start
        yield {
            name: pa.repeat(constants[name], last - first) if name in constants else piece.columns[name][first:last]
            for name in names
        }


def _pieces(block: SequentialBlock, start: int, stop: int, names: Sequence[str]) -> Iterator[Piece]:
    key = fingerprint("decoded", block.identity, block.size, names)  # The size decides where pieces end.
    history = _history(key)
    if history.wasted_rows > 2 * block.rows and not history.cached_starts:
        starts = []
        for piece in block.decode(0, names):
            cache.cached(f"{key} {piece.start}", functools.partial(pickle.dumps, piece, protocol=5))
            starts.append(piece.start)
        history.cached_starts = starts
    if starts := history.cached_starts:
        try:
            for first in starts[bisect.bisect_right(starts, start) - 1 : bisect.bisect_left(starts, stop)]:
                yield (piece := _load(f"{key} {first}"))
                start = piece.stop
            return
        except KeyError:  # The cache has evicted a piece.
            history.wasted_rows, history.cached_starts = 0, []
    for piece in block.decode(start, names):
        if piece.stop >= stop:
            history.wasted_rows += start + piece.stop - stop
            yield piece
            return
        yield piece


@functools.lru_cache(maxsize=2**16)
def _history(key: str) -> SimpleNamespace:
    return SimpleNamespace(wasted_rows=0, cached_starts=[])


@functools.lru_cache(maxsize=2)
def _load(key: str) -> Piece:
    if (data := cache.get(key)) is None:
        raise KeyError(key)
    return Piece(*pickle.loads(data))
