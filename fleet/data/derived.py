"""Blocks made from other blocks: some of their rows, or what users' transforms make of them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy

from fleet.data import batching, columns, pool, steps
from fleet.data.blocks import Block, Columns
from fleet.model.errors import DataError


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
        marks = numpy.unpackbits(numpy.frombuffer(self.mask, numpy.uint8))
        at, last = (int(position) for position in numpy.flatnonzero(marks)[[start, stop - 1]])
        for piece in self.inner.read(at, last + 1, names):
            count = columns.length(piece)
            yield columns.take(columns.from_arrow(piece), numpy.flatnonzero(marks[at : at + count]))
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
    """Its rows have been counted, so its transforms draw the same random numbers in every epoch."""

    inner: Block
    transforms: tuple[steps.Step, ...]
    seed: tuple[int, ...]
    rows: int = 0
    size: int = 0

    @property
    def identity(self) -> str:
        return f"{self.inner.identity} {[step.function.name for step in self.transforms]} {self.rows}"

    def chunks(self) -> Iterator[Columns]:
        pieces = map(columns.from_arrow, self.inner.read(0, self.inner.rows, None))
        for number, chunk in enumerate(batching.rebatch(pieces, steps.chunk_rows(self.transforms))):
            pool.seed(*self.seed, number)
            yield steps.run(self.transforms, chunk, counted=False)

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


def masked(block: Block, marks: numpy.ndarray) -> list[Block]:
    """The block's marked rows as a block, or as none."""
    rows = int(numpy.count_nonzero(marks))
    return [block] if rows == block.rows else [Part(block, rows, mask=numpy.packbits(marks).tobytes())] * (rows > 0)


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


def with_origins(block: Block, change: Callable[[Block], Block]) -> Block:
    if isinstance(block, Joined):
        return Joined(tuple(with_origins(part, change) for part in block.parts))
    if isinstance(block, Part | Computed):
        return replace(block, inner=with_origins(block.inner, change))
    return change(block)
