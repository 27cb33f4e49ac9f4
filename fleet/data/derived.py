"""Blocks made from other blocks: some of their rows, or what users' transforms make of them."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy

from fleet.data import batching, columns, pool, steps
from fleet.data.blocks import Block, Columns
from fleet.model.errors import DataError

_DRAWS = 16
"""How often random transforms are tried on a chunk, for rows that the filter after them accepts."""


@dataclass(frozen=True)
class Part:
    """`rows` of a block's rows: those from `first` on or, given a `mask` of one bit a row, those that it marks."""

    inner: Block
    rows: int
    first: int = 0
    mask: bytes | None = None

    @property
    def size(self) -> int:
        return self.inner.size * self.rows // self.inner.rows

    @property
    def identity(self) -> str:
        return f"{self.inner.identity} {self.first}+{self.rows} {self.mask and hashlib.sha256(self.mask).hexdigest()}"

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        if self.mask is None:
            yield from self.inner.read(self.first + start, self.first + stop, names)
            return
        mask = numpy.unpackbits(numpy.frombuffer(self.mask, numpy.uint8))
        at, last = (int(position) for position in numpy.flatnonzero(mask)[[start, stop - 1]])
        for piece in self.inner.read(at, last + 1, names):
            count = columns.length(piece)
            yield columns.take(columns.from_arrow(piece), numpy.flatnonzero(mask[at : at + count]))
            at += count


@dataclass(frozen=True)
class Joined:
    """Several blocks, end to end."""

    parts: tuple[Block, ...]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def identity(self) -> str:
        return " ".join(part.identity for part in self.parts)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        for part in self.parts:
            if start < part.rows and stop > 0:
                yield from part.read(max(0, start), min(stop, part.rows), names)
            start, stop = start - part.rows, stop - part.rows


@dataclass(frozen=True)
class Computed:
    """What transforms make of a block. They are seeded as they were when the rows were counted."""

    inner: Block
    transforms: tuple[steps.Step, ...]
    seed: tuple[int, ...]
    rows: int = 0
    size: int = 0

    @property
    def identity(self) -> str:
        return f"{self.inner.identity} {[step.function.name for step in self.transforms]} {self.rows}"

    def chunks(self) -> Iterator[Columns]:
        for number, chunk in enumerate(self.inputs(self.inner)):
            yield self.run(chunk, number)

    def inputs(self, block: Block) -> Iterator[Columns]:
        pieces = map(columns.from_arrow, block.read(0, block.rows, None))
        return batching.rebatch(pieces, steps.chunk_rows(self.transforms))

    def run(self, chunk: Columns, *key: int) -> Columns:
        pool.seed(self.transforms, *self.seed, *key)
        return steps.run(self.transforms, chunk, counted=False)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        at = 0
        for chunk in self.chunks():
            count = columns.length(chunk)
            if count and at < stop and at + count > start:
                yield columns.select(columns.cut(chunk, max(0, start - at), stop - at), names)
            at += count
            if stop <= at and stop < self.rows:
                return
        if at != self.rows:
            raise DataError(
                f"{self.transforms[-1].function.name} gave {self.rows} rows for a block when they were counted, "
                f"and {at} now; call materialize() after it, so that it runs only once"
            )


@dataclass(frozen=True)
class Redrawn(Computed):
    """A computed block whose transforms are random. They draw anew in each epoch, and the count of rows stays.

    A draw is used where it gives as many rows as were counted, and where the filter still accepts those that it kept.
    """

    counts: tuple[int, ...] = ()
    """The rows that each chunk gave."""
    predicate: steps.Step | None = None
    kept: bytes = b""
    """The predicate's answers, one bit a row."""
    in_place: bool = True
    """Each position holds the same sample in every draw, so rows from several draws can be put together."""
    draw: tuple[int, ...] = ()
    """The epoch's seed. Without one, the block gives the rows that were counted."""

    def chunks(self) -> Iterator[Columns]:
        if not self.draw:
            yield from super().chunks()
            return
        kept = numpy.unpackbits(numpy.frombuffer(self.kept, numpy.uint8)).astype(bool)
        counted_inputs, at = enumerate(self.inputs(self.inner)), 0
        for number, given in enumerate(self.inputs(drawn(self.inner, self.draw))):
            count = self.counts[number]
            made, refused = self._redraw(given, number, kept[at : at + count])
            if made is None or len(refused):
                counted = self.run(next(chunk for position, chunk in counted_inputs if position == number), number)
                if made is None or not self.in_place:
                    made = counted
                    warnings.warn(
                        f"{self.transforms[-1].function.name} gives other rows with other random numbers, but their "
                        "count must stay, so some repeat their draws in every epoch; do random work in a later map",
                        stacklevel=1,
                    )
                else:
                    made = _patched(made, counted, refused)
            yield made
            at += count

    def _redraw(self, given: Columns, number: int, kept: numpy.ndarray) -> tuple[Columns | None, numpy.ndarray]:
        """A new draw, if one has the right length, and the positions in it that the filter does not accept."""
        made, refused = None, numpy.flatnonzero(kept)
        for attempt in range(1, 1 + (_DRAWS if self.predicate and self.in_place else 1)):
            new = self.run(given, number, *self.draw, attempt)
            if columns.length(new) != len(kept):
                break
            made = new if made is None else _patched(made, new, refused)
            if not self.predicate:
                return made, refused[:0]
            rows = columns.to_rows(columns.take(new, refused))
            if not len(refused := refused[[not self.predicate.function(row) for row in rows]]):
                break
        return made, refused


def _patched(rows: Columns, other: Columns, positions: numpy.ndarray) -> Columns:
    """The rows, with those at `positions` taken from `other`."""
    count = columns.length(rows)
    chosen = numpy.arange(count)
    chosen[positions] += count
    return columns.take(columns.concat([rows, other]), chosen)


def drawn(block: Block, draw: tuple[int, ...]) -> Block:
    """The block as one epoch reads it."""
    if isinstance(block, Redrawn):
        return replace(block, draw=draw)
    if isinstance(block, Joined):
        return Joined(tuple(drawn(part, draw) for part in block.parts))
    return replace(block, inner=drawn(block.inner, draw)) if isinstance(block, Part) else block


def pinned(block: Block) -> Block:
    """The block without draws that move samples about, which would carry them from one side of a split to the other."""
    if isinstance(block, Joined):
        return Joined(tuple(map(pinned, block.parts)))
    if isinstance(block, Redrawn) and not block.in_place:
        warnings.warn(
            "a random transform before train_test_split moves rows about, so it makes the same draws in every epoch, "
            "and the two sides never meet; split first to get new draws",
            stacklevel=1,
        )
        return Computed(block.inner, block.transforms, block.seed, block.rows, block.size)
    return replace(block, inner=pinned(block.inner)) if isinstance(block, Part | Redrawn) else block


def is_redrawn(block: Block) -> bool:
    return any(isinstance(each, Redrawn) for each in within(block))


def masked(block: Block, mask: numpy.ndarray) -> list[Block]:
    """The block's marked rows as a block, or as none."""
    rows = int(numpy.count_nonzero(mask))
    if rows == block.rows:
        return [block]
    return [Part(block, rows, mask=numpy.packbits(mask).tobytes())] if rows else []


def aligned(blocks: Sequence[Block], step: int) -> list[Block]:
    """The same rows in blocks that start at multiples of `step`, so that no block's edge cuts a batch short."""
    groups: list[list[Block]] = []
    at = 0
    for block in blocks:
        if borrowed := min(block.rows, -at % step):
            groups[-1].append(block if borrowed == block.rows else Part(block, borrowed))
        if borrowed < block.rows:
            groups.append([Part(block, block.rows - borrowed, borrowed) if borrowed else block])
        at += block.rows
    return [Joined(tuple(group)) if len(group) > 1 else group[0] for group in groups]


def within(block: Block) -> Iterator[Block]:
    """The block, and all that it is made from."""
    yield block
    inner = block.parts if isinstance(block, Joined) else [block.inner] if isinstance(block, Part | Computed) else []
    for each in inner:
        yield from within(each)


def with_smaller_pieces(block: Block, factor: int) -> Block:
    """For a block that understates its size, by which it would otherwise cut its rows into pieces."""
    from fleet.data.formats.parquet import RowGroup

    return with_origins(block, lambda own: replace(own, size=own.size * factor) if isinstance(own, RowGroup) else own)


def with_origins(block: Block, change: Callable[[Block], Block]) -> Block:
    if isinstance(block, Joined):
        return Joined(tuple(with_origins(part, change) for part in block.parts))
    if isinstance(block, Part | Computed):
        return replace(block, inner=with_origins(block.inner, change))
    return change(block)
