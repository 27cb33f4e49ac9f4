"""Splitting a text file into chunks of whole rows, and the block that reads those chunks again."""

import codecs
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import pyarrow as pa

from fleet.data.blocks import Block, Columns
from fleet.data.formats import compression, slices
from fleet.data.formats.columns import PATH, check_path_is_free, select
from fleet.data.formats.files import File, refuse_non_data
from fleet.model import limits
from fleet.model.errors import DataError
from fleet.system.files import text_encoding

BLOCK_BYTES = 4 * limits.MIB
ROW_BYTES = 64 * limits.MIB
_HEAD_BYTES = 256 * limits.KIB


@dataclass(frozen=True)
class Text:
    """A file's contents, decompressed and as UTF-8. All offsets count those bytes."""

    file: File
    packed: bool
    encoding: str
    fix: str
    """The advice to give about bytes that are not in the encoding."""

    @property
    def seekable(self) -> bool:
        return not self.packed and self.encoding == "utf-8"


class Chunk(NamedTuple):
    """Some whole rows, with the offset and the line at which they start."""

    data: bytes
    offset: int = 0
    line: int = 1

    def line_at(self, position: int) -> int:
        return self.line + count_lines(self.data[:position])


class Cut(NamedTuple):
    """The byte range of a chunk, and its number of samples."""

    start: int
    stop: int
    rows: int


class ChunkReader:
    """Reads a file once, from its start. If `text` has no encoding, `self.text` has the one that was found."""

    def __init__(self, text: Text, *, scanning: bool = True) -> None:
        source = compression.stream(text.file, text.packed, scanning=scanning)
        first, self.close = next(source, b""), source.close
        refuse_non_data(text.file.url, first)
        self.text = replace(text, encoding=text_encoding(first, text.encoding or None).removesuffix("-sig"))
        self._pieces = codecs.iterdecode(itertools.chain([first], source), self.text.encoding)
        self._buffer, self.offset, self.line, self._ended = b"", 0, 1, False
        while self.peek().startswith(codecs.BOM_UTF8):
            self.take(len(codecs.BOM_UTF8))

    @classmethod
    def open(cls, file: File, encoding: str | None, advice: str) -> "contextlib.closing[ChunkReader]":
        return contextlib.closing(cls(Text(file, compression.is_compressed(file.url), encoding or "", advice)))

    def peek(self) -> bytes:
        """The whole lines that come next: the rest of the file, or a few hundred KiB of it."""
        self._fill(_HEAD_BYTES)
        while not self._ended and not last_line_end(self._buffer) and len(self._buffer) < ROW_BYTES:
            self._fill(2 * len(self._buffer))
        return self._buffer if self._ended else self._buffer[: last_line_end(self._buffer) or None]

    def take(self, size: int) -> Chunk:
        self._fill(size)
        chunk, self._buffer = Chunk(self._buffer[:size], self.offset, self.line), self._buffer[size:]
        self.offset, self.line = chunk.offset + len(chunk.data), chunk.line_at(size)
        return chunk

    def skip_to(self, line: int) -> None:
        while self.line < line and (head := self.peek()):
            self.take(sum(map(len, head.splitlines(keepends=True)[: line - self.line])))

    def chunks(self, rows_end: Callable[[bytes], int], columns: int) -> Iterator[Chunk]:
        """Yield the rest of the file. `rows_end` finds the end of the last whole row in some bytes, or returns 0.

        A row that never ends is yielded too, since the caller's parser may find a better cause than its size.
        """
        size = usual = slices.piece_bytes(BLOCK_BYTES, columns)
        while self._fill(size + 1):
            end = len(self._buffer) if len(self._buffer) <= size else rows_end(self._buffer[:size])
            if not end and size < ROW_BYTES:
                size *= 2
                continue
            chunk, size = self.take(end or last_line_end(self._buffer[:size])), usual
            yield chunk
            if not end:
                limit = limits.size(ROW_BYTES)
                raise DataError(f"{self.text.file.url}, line {chunk.line}: a row is over {limit}; check the file")

    def _fill(self, size: int) -> bool:
        """Buffer `size` bytes, or all that are left, and return whether there are any."""
        parts, held = [self._buffer], len(self._buffer)
        while held < size and not self._ended:
            try:
                parts.append(next(self._pieces, "").encode())
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    parts.append(error.object[: error.start].decode(error.encoding, "replace").encode())
                raise DataError(
                    f"{self.text.file.url}, line {self.line + count_lines(b''.join(parts))}: this is not "
                    f"{self.text.encoding.upper()} text; {self.text.fix}. A compressed file needs its extension (.gz)"
                ) from None
            self._ended, held = not parts[-1], held + len(parts[-1])
        self._buffer = b"".join(parts)
        return held > 0


class Parser(Protocol):
    """Turns a chunk into columns. Its repr is part of a block's identity, which saved positions hold."""

    @property
    def names(self) -> Sequence[str]: ...

    def parse(self, data: bytes, names: Sequence[str], rows: int) -> Columns:
        """The first `rows` rows. Any others are no samples, such as a row of totals."""


@dataclass(frozen=True)
class TextBlock:
    text: Text
    cuts: tuple[Cut, ...]
    parser: Parser
    include_paths: bool
    partitions: tuple[tuple[str, pa.Scalar], ...] = ()

    @property
    def rows(self) -> int:
        return sum(cut.rows for cut in self.cuts)

    @property
    def size(self) -> int:
        return sum(cut.stop - cut.start for cut in self.cuts)

    @property
    def identity(self) -> str:
        return slices.fingerprint(self.text.file, self.text.encoding, self.cuts, self.parser, self.include_paths)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        file, constants = self.text.file, dict(self.partitions)
        if self.include_paths:
            constants[PATH] = pa.scalar(file.url)
        names = select(names, [*self.parser.names, *constants], file.url)
        return slices.read(self, file, start, stop, names, constants)

    def decode(self, start: int, names: Sequence[str]) -> Iterator[slices.Piece]:
        ends = itertools.accumulate(cut.rows for cut in self.cuts)
        wanted = {cut: end for cut, end in zip(self.cuts, ends, strict=True) if end > start}
        for cut, data in read_cuts(self.text, wanted, scanning=False):
            columns = self.parser.parse(data, names, cut.rows)
            if any(len(values) != cut.rows for values in columns.values()):
                raise self.text.file.changed_error()
            yield slices.Piece(wanted[cut] - cut.rows, wanted[cut], columns)


def make_blocks(
    text: Text, cuts: Sequence[Cut], parser: Parser, include_paths: bool, partitions: Mapping[str, pa.Scalar]
) -> list[Block]:
    """A file that can only be read from its start is one block, or each block would decompress all before it."""
    if include_paths:
        check_path_is_free([*parser.names, *partitions], text.file.url)
    groups = [(cut,) for cut in cuts] if text.seekable else [tuple(cuts)]
    return [TextBlock(text, group, parser, include_paths, tuple(partitions.items())) for group in groups if group]


def read_cuts(text: Text, cuts: Iterable[Cut], *, scanning: bool = True) -> Iterator[tuple[Cut, bytes]]:
    if text.seekable:
        yield from ((cut, text.file.read(cut.start, cut.stop, scanning=scanning)) for cut in cuts)
        return
    with contextlib.closing(ChunkReader(text, scanning=scanning)) as reader:
        for cut in cuts:
            while reader.offset < cut.start and reader.take(min(cut.start - reader.offset, _HEAD_BYTES)).data:
                pass
            yield cut, reader.take(cut.stop - cut.start).data


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def last_line_end(data: bytes) -> int:
    """A carriage return at the very end does not count, since its line feed may follow."""
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
