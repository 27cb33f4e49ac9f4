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


def transforms_in(block: Block) -> list[steps.Step]:
    """Those that reading this block runs."""
    if isinstance(block, Computed):
        return [*transforms_in(block.inner), *block.transforms]
    return transforms_in(block.inner) if isinstance(block, Part) else []


def origin(block: Block) -> Block:
    return origin(block.inner) if isinstance(block, Part | Computed) else block


def with_origin(block: Block, change: Callable[[Block], Block]) -> Block:
    if isinstance(block, Part | Computed):
        return replace(block, inner=with_origin(block.inner, change))
    return change(block)
